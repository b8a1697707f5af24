"""The folder of a distilled draft, whose format docs/distillation.md sets out."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from speculative.errors import Error
from speculative.formats.hub import ModelFiles, damaged, read_json
from speculative.formats.huggingface import WeightFiles
from speculative.formats.tensors import Tensor, in_memory
from speculative.loading.checkpoint import Checkpoint, Weights
from speculative.loading.huggingface import HuggingFaceCheckpoint
from speculative.models.config import ModelConfig
from speculative.models.parameters import OUTPUT, OUTPUT_BIAS, OUTPUT_COLUMNS
from speculative.text import Tokenizer

FORMAT_VERSION = 1
MANIFEST, WEIGHTS, WORK_FOLDER = "draft.json", "model.safetensors", "training"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DraftManifest:
    student: Literal["sibling", "head"]
    target: str
    target_fingerprint: str
    alpha: float  # These two were measured on held-out inputs.
    tokens_per_call: float
    layers: tuple[int, ...] = ()  # The target's layers that a head was started from.
    state_layers: tuple[int, ...] = ()  # The layers whose outputs it reads, with the last state.
    vocabulary: tuple[int, ...]  # The ids that the draft proposes.

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **vars(self)}) + "\n"

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """None if `distill` did not make the folder."""
        path = Path(os.path.expanduser(folder), MANIFEST)
        if not os.path.isfile(path):
            if os.path.isfile(path.with_name("run.json")) and path.with_name(WORK_FOLDER).is_dir():
                raise Error(f"{folder} holds no draft yet; run its distill command again.")
            return None
        import pydantic

        stored = read_json(path)
        if (version := stored.get("format")) != FORMAT_VERSION:
            raise Error(
                f"{path} has draft format {version}, and this release reads format "
                f"{FORMAT_VERSION}; upgrade speculative."
            )
        try:
            found = pydantic.TypeAdapter(cls).validate_python(stored)
        except pydantic.ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise damaged(path, ValueError(f"its {field} is missing or wrong")) from error
        numbers = (*found.vocabulary, *found.layers, *found.state_layers)
        is_whole = found.vocabulary and (found.layers or found.student == "sibling")
        if not (is_whole and 0 <= min(numbers) <= max(numbers) < 2**31 and 0 <= found.alpha <= 1):
            raise damaged(path, ValueError("a value is empty or out of range"))
        return found


def output_columns(vocabulary: Sequence[int] | np.ndarray, vocab_size: int) -> np.ndarray:
    """Each id's place in the vocabulary, or one past the last place."""
    ids = np.asarray(vocabulary)
    columns = np.full(vocab_size, len(vocabulary), np.int32)
    columns[ids[ids < vocab_size]] = np.flatnonzero(ids < vocab_size)
    return columns


def shortlisted(
    tensors: Mapping[str, Tensor], vocabulary: Sequence[int] | np.ndarray
) -> dict[str, Tensor]:
    """The tensors, with output columns for only the ids in `vocabulary`."""
    outputs = {name: tensors[name].read() for name in (OUTPUT, OUTPUT_BIAS) if name in tensors}
    return {**tensors} | {
        name: in_memory(array.T.take(vocabulary, 0, mode="clip").T)
        for name, array in outputs.items()
    }


def head_config(target: ModelConfig, layers: Sequence[int], states: Sequence[int]) -> ModelConfig:
    """A head reads the target's last hidden state, and the outputs of the layers in `states`."""
    return dataclasses.replace(target.with_layers(layers), fused_states=len(states) + 1)


class _DistilledCheckpoint(Checkpoint):
    has_hub_siblings = True

    def __init__(self, name: str, manifest: DraftManifest) -> None:
        self.name = name
        self.manifest = manifest
        self.generation_config = {}

    def _shortened(self, config: ModelConfig) -> ModelConfig:
        return dataclasses.replace(config, shortlist=len(self.manifest.vocabulary))

    def _columns(self, config: ModelConfig) -> dict[str, Any]:
        columns = output_columns(self.manifest.vocabulary, config.vocab_size)
        return {OUTPUT_COLUMNS: in_memory(columns)}

    @property
    def _file(self) -> WeightFiles:
        return WeightFiles(ModelFiles(self.name), (WEIGHTS,))

    def _fingerprint(self) -> str:
        return f"{self.manifest.to_json()} {self._file.fingerprint()}"


class SiblingCheckpoint(_DistilledCheckpoint):
    """A whole model as transformers saves one. Its output matrix is shortened as it is read."""

    def __init__(self, name: str, manifest: DraftManifest) -> None:
        super().__init__(name, manifest)
        self._whole = HuggingFaceCheckpoint(name)

    @property
    def config(self) -> ModelConfig:
        return self._shortened(self._whole.config)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._whole.tokenizer

    @functools.cached_property
    def weights(self) -> Weights:
        config, tensors = self._whole.weights
        tensors = shortlisted(tensors, self.manifest.vocabulary) | self._columns(config)
        return Weights(self._shortened(config), tensors)


class HeadCheckpoint(_DistilledCheckpoint):
    """Takes its sizes and options from the target's config."""

    def __init__(self, name: str, manifest: DraftManifest, target: ModelConfig) -> None:
        super().__init__(name, manifest)
        if (deepest := max(manifest.layers + manifest.state_layers)) >= target.decoder_layers:
            raise self._misfit(f"which has no layer {deepest}")
        self._config = self._shortened(head_config(target, manifest.layers, manifest.state_layers))

    @property
    def config(self) -> ModelConfig:
        return self._config

    @property
    def tokenizer(self) -> None:
        return None

    @functools.cached_property
    def weights(self) -> Weights:
        tensors = self._file.tensors() | self._columns(self.config)
        wanted = {name: parameter.shape for name, parameter in self.config.parameters.items()}
        for name in sorted(wanted.keys() | tensors.keys()):
            if name not in tensors or tensors[name].shape != wanted.get(name):
                raise self._misfit(f"whose {name} differs")
        return Weights(self.config, tensors)

    def _misfit(self, clause: str) -> Error:
        return Error(
            f"The head {self.name} was distilled for {self.manifest.target}, and does not fit this "
            f"target, {clause}; distill one for this target."
        )
