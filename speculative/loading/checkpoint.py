"""A model that has been opened, and whose weights have not been read."""

import abc
import functools
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import xxhash

from speculative.formats.hub import Json
from speculative.formats.tensors import Tensor
from speculative.kernels import Backend
from speculative.kernels.native.packing import is_bfloat16
from speculative.loading import params, quantized_cache
from speculative.models.config import ModelConfig
from speculative.models.model import LoadedModel
from speculative.models.parameters import OUTPUT
from speculative.text import Tokenizer

_SIBLING_SHARE = 0.5  # A draft that costs more of the target's step than this gains nothing.
_VOCABULARY_SLACK = 0.01  # Padding and added tokens change a vocabulary's size by less than this.


class Weights(NamedTuple):
    config: ModelConfig  # With the fields that only the tensors determine.
    tensors: dict[str, Tensor]  # With the names and shapes of `config.parameters`.


class Checkpoint(abc.ABC):
    """Opening fetches only small files, so a mismatched draft is refused before any weights."""

    name: str
    generation_config: Json  # The model's defaults for decoding, by transformers' names.
    revision: str | None = None  # The commit on the Hugging Face hub.
    beam_search: ClassVar[str] = "transformers"  # The search of the library that it comes from.
    has_hub_siblings: ClassVar[bool]  # Otherwise its default draft comes from T5X's bucket.
    # Some configs claim a tie that the weights do not have. It is known once they are opened.
    has_own_output = False

    @property
    @abc.abstractmethod
    def config(self) -> ModelConfig: ...

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @functools.cached_property
    @abc.abstractmethod
    def weights(self) -> Weights: ...

    @property
    def ties_output(self) -> bool:
        """Whether the output matrix is the embedding."""
        return self.config.parameters[OUTPUT].tied and not self.has_own_output

    def corrected_config(self, tensors: Mapping[str, Tensor]) -> ModelConfig:
        """The config, corrected by the embedding and the output matrix in transformers' layout."""
        return self.config

    @functools.cached_property
    def sibling(self) -> str | None:
        """A much smaller public model whose shapes suggest the same vocabulary."""
        config = self.config
        for known in config.siblings():
            same_source = ("/" in known.name) == self.has_hub_siblings
            alike = abs(config.vocab_size / known.config.vocab_size - 1) < _VOCABULARY_SLACK
            is_small = known.config.sizes.step <= _SIBLING_SHARE * config.sizes.step
            if same_source and alike and is_small:
                return known.name
        return None

    def shared_ids(self, target: Tokenizer | None) -> int | None:
        """The first id that the target added and this draft lacks. None if there is none."""
        if target is None or self.tokenizer is None:
            return None
        own = dict(enumerate(piece.lstrip("▁") for piece in self.tokenizer.pieces))
        return min(
            (i for i in target.added if own.get(i) != target.pieces[i].lstrip("▁")), default=None
        )

    def fetch(self) -> None:
        """Downloads the weights of a hub model, and checks the tensors' names and shapes."""
        _ = self.weights

    def fingerprint(self) -> str:
        """Changes when the weights or the config do. A remote model's weights are not read."""
        return xxhash.xxh3_128_hexdigest(self._fingerprint().encode())

    def fingerprints(self, tokenizer: Tokenizer | None) -> dict[str, str | None]:
        """Digests of the model. A run records them, and refuses to resume if they change."""
        vocabulary = tokenizer.fingerprint if tokenizer else None
        return {"revision": self.revision, "weights": self.fingerprint(), "tokenizer": vocabulary}

    def stored_bits(self) -> int:
        """16 if bfloat16 holds the weights exactly, else 32. Judged from one layer's matrices."""
        config, tensors = self.weights
        sampled = (
            tensors[name]
            for name, parameter in config.parameters.items()
            if parameter.is_step_matrix and "layers_0/" in name
        )
        corner = slice(0, config.head_size), slice(0, config.head_size)
        return 16 if all(is_bfloat16(t.read(corner)) for t in (*sampled, tensors[OUTPUT])) else 32

    def load(self, backend: Backend, bits: int | None = None) -> LoadedModel:
        """Matrices are quantized to `bits` (8 or 4), or else take the back end's dtype."""
        config, tensors = self.weights
        read = functools.partial(params.read_params, self.name, config, tensors, backend, bits)
        # A local model's float weights are not cached, since a training run saves new ones all the
        # time.
        if backend.caches_quantized_weights and (bits or backend.integer_bits or self.revision):
            identity = f"{self.fingerprint()} {self._stamp()} {config} {backend.dtype} {bits}"
            read = functools.partial(
                quantized_cache.load_or_read, identity, config.parameters, read
            )
        del self.weights  # Open tensors may hold memory.
        return LoadedModel(read(), config, backend, beam_search=self.beam_search)

    def abstract(self, backend: Backend, bits: int | None = None) -> LoadedModel:
        """What `load` would give on XLA, with shapes in place of the weights."""
        return LoadedModel(params.abstract_params(self.config, backend, bits), self.config, backend)

    def transformers_files(self) -> dict[str, bytes]:
        """The config and the tokenizer of a copy that transformers can open."""
        raise NotImplementedError

    def stored_names(self) -> dict[str, str]:
        """transformers' name for each parameter that such a copy holds."""
        raise NotImplementedError

    def _stamp(self) -> str:
        """Tells apart local copies of the weights that `fingerprint` takes to be the same."""
        return ""

    @abc.abstractmethod
    def _fingerprint(self) -> str: ...
