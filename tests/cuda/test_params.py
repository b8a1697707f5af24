"""Weights from memory, on the CUDA kernels."""

import jax
import numpy as np
import pytest

import speculative
from speculative.kernels import float_array
from speculative.loading import kernel_check, memory
from speculative.loading.state_dict import GivenArray
from speculative.models.layers import as_float32
from tests.cuda import families
from tests.cuda.test_decoding import outputs


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_new_weights_from_the_host_or_the_card(card, saved, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(kernel_check, "require_working", lambda config, backend: None)
    old, new = (families.write(saved, tmp_path, "gemma2", noise=noise) for noise in (0.0, 0.1))
    generator = speculative.load(old, "self", kernels="cuda", dtype=dtype)
    params = speculative.load(new, None, kernels="xla", dtype="float32").params
    settings = {"gamma": 2, "logprobs": True}
    before = outputs(generator, **settings)
    expected = outputs(speculative.load(new, "self", kernels="cuda", dtype=dtype), **settings)
    programs = generator.programs.count
    generator.update_params(jax.device_get(params))
    assert outputs(generator, **settings) == expected != before
    assert generator.programs.count == programs

    from_host = generator.target.params
    with monkeypatch.context() as patch:  # The emulated card's arrays are a CPU's.
        patch.setattr(type(generator.target.backend), "platform", "gpu")
        patch.setattr(GivenArray, "read", None)
        from_card = memory.updated(generator.target, params, ties_output=True).params
    for name, weights in from_host.items():
        arrays = (as_float32(float_array(each)) for each in (weights, from_card[name]))
        np.testing.assert_array_equal(*arrays)
