"""A model that has been opened, and whose weights have not been read."""

import abc
import functools
from typing import NamedTuple

import xxhash

from speculative.checkpoints.hub import Json
from speculative.checkpoints.tensors import Tensor, is_bfloat16
from speculative.kernels import Backend
from speculative.loading import params, quantized_cache
from speculative.models.config import Config, KnownModel, SpecialTokens
from speculative.models.model import LoadedModel
from speculative.models.parameters import OUTPUT
from speculative.text import Tokenizer

_SIBLING_SHARE = 0.5  # Of the target's step, at most. A larger draft cannot pay.
_VOCABULARY_SLACK = 0.01  # Padding and added tokens change a vocabulary's size by less than this.


class Weights(NamedTuple):
    config: Config  # Final only now that the tensors have been seen.
    tensors: dict[str, Tensor]  # By the family's names, and in its shapes.


class Checkpoint(abc.ABC):
    """Opening one fetches only small files, so that a wrong pair is refused before the weights."""

    name: str
    revision: str | None = None  # Its commit on the Hugging Face hub.

    @property
    @abc.abstractmethod
    def config(self) -> Config: ...

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def generation_config(self) -> Json:
        """Its own defaults for decoding, by transformers' names."""
        return {}

    @property
    def special(self) -> SpecialTokens:
        return self.config.special

    @property
    def has_encoder(self) -> bool:
        return self.config.has_encoder

    @property
    def sibling(self) -> str | None:
        """The name of a much smaller public model that seems to have this vocabulary."""
        return self.known_sibling.name if self.known_sibling else None

    @functools.cached_property
    def known_sibling(self) -> KnownModel | None:
        """`sibling` with its shapes. Only its tokenizer can confirm the vocabulary."""
        config = self.config
        for public in filter(self._is_same_source, config.siblings()):
            alike = abs(config.vocab_size / public.config.vocab_size - 1) < _VOCABULARY_SLACK
            if alike and public.config.sizes.step <= _SIBLING_SHARE * config.sizes.step:
                return public
        return None

    def shared_ids(self, target: Tokenizer | None) -> int | None:
        """As a draft, how many ids come before the tokens that only its target has, if any do."""
        if target is None or self.tokenizer is None:
            return None
        own = dict(enumerate(piece.lstrip("▁") for piece in self.tokenizer.pieces))
        return min(
            (i for i in target.added if own.get(i) != target.pieces[i].lstrip("▁")), default=None
        )

    def fetch(self) -> None:
        """Downloads what can be kept on this machine, and checks the tensors' names and shapes."""
        _ = self.weights

    @functools.cached_property
    def weights(self) -> Weights:
        return self._open_weights()

    def fingerprint(self) -> str:
        """Changes when the weights or the config do. Of a remote model it reads no weights."""
        return xxhash.xxh3_128_hexdigest(self._fingerprint().encode())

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
        """`bits`, 8 or 4, rounds its matrices. Otherwise they take the back end's dtype."""
        config, tensors = self.weights
        read = functools.partial(params.read_params, self.name, config, tensors, backend, bits)
        if backend.native and (bits or backend.integer_bits):
            identity = f"{self.fingerprint()} {self._stamp()} {config} {backend.dtype} {bits}"
            read = functools.partial(
                quantized_cache.load_or_read, identity, config.parameters, read
            )
        del self.weights  # Open tensors may hold memory.
        return LoadedModel(read(), config, backend)

    def abstract(self, backend: Backend, bits: int | None = None) -> LoadedModel:
        """What `load` would give on XLA, with shapes in place of the weights."""
        return LoadedModel(params.abstract_params(self.config, backend, bits), self.config, backend)

    def _stamp(self) -> str:
        """Tells apart local copies of the weights that `fingerprint` takes to be the same."""
        return ""

    @abc.abstractmethod
    def _open_weights(self) -> Weights: ...

    @abc.abstractmethod
    def _fingerprint(self) -> str: ...

    @abc.abstractmethod
    def _is_same_source(self, public: KnownModel) -> bool:
        """Whoever can reach this model can reach those: the hub's, or T5X's bucket's."""
