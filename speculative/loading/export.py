"""Writes a model's weights as transformers stores them."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from speculative.loading.checkpoint import Checkpoint


def to_safetensors(arrays: Mapping[str, np.ndarray]) -> bytes:
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, {"format": "pt"})  # transformers looks for this.


def transformers_weights(checkpoint: Checkpoint, changed: Mapping[str, np.ndarray]) -> bytes:
    """The checkpoint's model.safetensors, in float32, with the `changed` parameters."""
    config, tensors = checkpoint.weights
    stored = {}
    for name, stored_name in checkpoint.stored_names().items():
        parameter = config.parameters[name]
        array = changed.get(name)
        array = np.asarray(tensors[name].read() if array is None else array, np.float32)
        stored[stored_name] = (array.T if parameter.transposed else array) - parameter.offset
    return to_safetensors(stored)
