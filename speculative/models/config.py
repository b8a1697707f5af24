"""What a model family provides: a subclass of `Config`, listed in `registry.FAMILIES`."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self, TypeAlias

from jaxtyping import Array, Float, Int

from speculative import kernels
from speculative.checkpoints.tensors import Tensor
from speculative.kernels import Backend, Cache, Norm, Span
from speculative.models import layers
from speculative.models.config_json import ConfigJson
from speculative.models.parameters import OUTPUT, Params, Table

Activations: TypeAlias = Float[Array, "batch n embed"]


class SpecialTokens(NamedTuple):
    stop: tuple[int, ...]  # Any of these ends the output.
    start: int  # The decoder's first token. Without an encoder, it stands in for an empty prompt.
    forced_first: int | None = None  # At position 1 of the decoder's sequence, after `start`.
    forced_last: int | None = None  # The last token of an output that reaches the length limit.

    @property
    def eos(self) -> int:
        """The first stop token, or an id that no token has."""
        return self.stop[0] if self.stop else -1


class ModelCache(NamedTuple):
    """A model's state for a batch."""

    self_attention: list[Cache]  # A KV cache for each layer.
    cross_attention: list[Cache]  # Computed once, in the prefill. Empty without an encoder.
    source_length: Int[Array, " batch"] | None
    # These two are kept only on request.
    hidden: Float[Array, "batch capacity embed"] | None = None
    encoded: Float[Array, "batch source embed"] | None = None


class Sizes(NamedTuple):
    """Numbers of weights, but for `step_calls`."""

    step: int  # In the matrices that each decoder step reads, the output matrix included.
    output: int
    prefill: int  # In the matrices that each token of an input passes through.
    total: int  # In memory, where a tied model holds its embedding twice.
    step_calls: int  # Kernel calls in a step.


class KnownModel(NamedTuple):
    """A published model, whose shapes are known without a connection."""

    name: str
    config: "Config"
    alpha: float | None = None  # As the draft of a larger relative, where that has been measured.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(abc.ABC):
    """A model's sizes and options. Its methods are pure functions of the weights."""

    vocab_size: int
    embed: int
    heads: int
    key_value_heads: int
    head_size: int
    mlp: int
    decoder_layers: int
    max_positions: int
    epsilon: float
    special: SpecialTokens

    model_types: ClassVar[tuple[str, ...]]  # As config.json names them.
    has_encoder: ClassVar[bool] = False
    splits_heads: ClassVar[bool] = True  # Whether attention can be shared between devices.
    calls_per_layer: ClassVar[int]  # Of kernels, in the decoder.

    @classmethod
    @abc.abstractmethod
    def from_huggingface(cls, settings: ConfigJson) -> Self:
        """Raises ValueError for a config.json that cannot be followed."""

    def revised(self, settings: ConfigJson, tensors: Mapping[str, Tensor]) -> Self:
        """With what only the base model's tensors can tell, by our names and as they are stored."""
        return self

    def siblings(self) -> list[KnownModel]:
        """Small public models that would share this one's vocabulary, to judge by its shapes."""
        return []

    @abc.abstractmethod
    def declare_parameters(self) -> Table:
        """They include `EMBEDDING` and `OUTPUT`."""

    def encode(
        self, params: Params, backend: Backend, source: Int[Array, "batch n"], length: Array
    ) -> tuple[Activations, Norm, list[Cache]]:
        """The encoder's output, its final norm (not yet applied), and cross-attention's caches."""
        raise NotImplementedError

    @abc.abstractmethod
    def decode(
        self, params: Params, backend: Backend, state: ModelCache, tokens: Array, span: Span
    ) -> tuple[Activations, list[Cache]]:
        """The last layer's output, and the self-attention caches with these tokens' entries."""

    @abc.abstractmethod
    def final_norm(self, params: Params) -> Norm:
        """What lies between the last layer and the output matrix."""

    def empty_caches(self, backend: Backend, batch: int, capacity: int) -> list[Cache]:
        """For self-attention. By default every layer has one of the same shape."""
        heads, size = self.key_value_heads, self.head_size
        return backend.empty_caches(self.decoder_layers, batch, capacity, heads, size)

    def logits(self, params: Params, x: Activations, count: Array) -> Float[Array, "batch n vocab"]:
        """The head, on the first `count` of the last layer's outputs in each row."""
        return kernels.linear(x, [params[OUTPUT]], count, norm=self.final_norm(params))[0]

    def hidden_states(self, params: Params, x: Activations) -> Activations:
        """What a drafter is offered of the last layer's output: the head's input."""
        return layers.normalize(x, self.final_norm(params))

    @property
    def sizes(self) -> Sizes:
        table = self.parameters
        matrices = [parameter for parameter in table.values() if parameter.kind == "matrix"]
        step = sum(matrix.size for matrix in matrices if matrix.in_step)
        of_source = sum(matrix.size for matrix in matrices if not matrix.in_step)
        return Sizes(
            step=step,
            output=table[OUTPUT].size,
            prefill=of_source if self.has_encoder else step - table[OUTPUT].size,
            total=sum(parameter.size for parameter in table.values()),
            step_calls=self.calls_per_layer * self.decoder_layers + 1,
        )

    @property
    def parameters(self) -> Table:
        return _declared(self)


@functools.cache
def _declared(config: Config) -> Table:
    return config.declare_parameters()
