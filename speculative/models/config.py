"""What a model family provides: a subclass of `ModelConfig`, listed in `registry.FAMILIES`."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self, TypeAlias

from jaxtyping import Array, Float, Int

from speculative import kernels
from speculative.formats.tensors import Tensor
from speculative.kernels import Backend, KVCache, Norm, Span
from speculative.models import layers, parameters
from speculative.models.config_json import ConfigJson
from speculative.models.parameters import EMBEDDING, OUTPUT, OUTPUT_BIAS, Parameter, Params, Table
from speculative.text.languages import Languages

Activations: TypeAlias = Float[Array, "batch n embed"]
# Each decoder layer's output, and its self-attention cache with these tokens' entries.
LayerOutputs: TypeAlias = Iterator[tuple[Activations, KVCache]]


class SpecialTokens(NamedTuple):
    stop: tuple[int, ...]  # Any of these ends the output.
    start: int  # The decoder's first token. Without an encoder, it stands in for an empty prompt.
    forced_first: int | None = None  # At position 1 of the decoder's sequence, after `start`.
    forced_last: int | None = None  # The last token of an output that reaches the length limit.

    @property
    def eos(self) -> int:
        """The first stop token, or an id that no token has."""
        return self.stop[0] if self.stop else -1

    def in_language(self, languages: Languages, target_lang: str | None) -> Self:
        """The special tokens with the target language's token, if the decoder reads one."""
        if target_lang is None:
            return self
        token = languages.id_of("target_lang", target_lang)
        if languages.target_place == "start":
            return self._replace(start=token)
        return self._replace(forced_first=token) if languages.target_place == "output" else self


class ModelCache(NamedTuple):
    """A model's state for a batch."""

    self_attention: list[KVCache]  # A KV cache for each layer.
    cross_attention: list[KVCache]  # Computed once, in the prefill. Empty without an encoder.
    source_length: Int[Array, " batch"] | None
    # Kept only for a drafter that needs the target's states.
    hidden: Float[Array, "batch capacity embed"] | None = None
    encoded: Float[Array, "batch source embed"] | None = None
    layer_states: dict[int, Float[Array, "batch capacity embed"]] | None = None  # By the layer.


class Sizes(NamedTuple):
    """Numbers of weights, and of kernel calls."""

    step: int  # In the matrices that each decoder step reads, the output matrix included.
    output: int
    prefill: int  # In the matrices that each token of an input passes through.
    total: int  # In memory, where a tied model holds its embedding twice.
    step_calls: int  # Kernel calls in a step.


class KnownModel(NamedTuple):
    """A published model, whose shapes are known without a connection."""

    name: str
    config: "ModelConfig"
    alpha: float | None = None  # As the draft of a larger relative, where that has been measured.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(abc.ABC):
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
    logit_cap: float | None = None  # A logit x becomes cap * tanh(x / cap).
    # These two describe a distilled draft.
    shortlist: int | None = None  # How many ids its output matrix has columns for.
    fused_states: int = 0  # How many of its target's states a head reads. A head has no encoder.

    model_types: ClassVar[tuple[str, ...]]  # As config.json names them.
    has_encoder: ClassVar[bool] = False
    # Whether the first ids cover most of any text. A BPE vocabulary may end with its punctuation.
    sorts_ids_by_frequency: ClassVar[bool] = False
    scales_attention: ClassVar[bool] = True  # Whether its scores are divided by about √head_size.
    calls_per_layer: ClassVar[int]  # Kernel calls in a decoder layer.
    base_model_prefix: ClassVar[str] = "model."  # It starts transformers' names, except the head's.

    @classmethod
    @abc.abstractmethod
    def from_huggingface(cls, settings: ConfigJson) -> Self:
        """Raises ValueError for a config.json that cannot be followed."""

    def corrected_by_weights(self, settings: ConfigJson, tensors: Mapping[str, Tensor]) -> Self:
        """Corrects what config.json may misstate. `tensors` are the base model's, by our names."""
        return self

    def state_dict_name(self, parameter: Parameter) -> str:
        """A parameter's full name in transformers' class that generates text."""
        name = parameter.stored[0]
        is_head = name.startswith(("lm_head.", "final_logits_bias"))
        return name if is_head else self.base_model_prefix + name

    def siblings(self) -> list[KnownModel]:
        """Small public models that may share this model's vocabulary, as candidate drafts."""
        return []

    def splittable_axes(self) -> dict[str, int]:
        """The logical axes that may be split, each with a size that the device count must divide.

        Query heads stay on the device of the keys that they share.
        """
        heads = dict.fromkeys(("heads", "joined_kv"), self.key_value_heads)
        return heads | {"mlp": self.mlp, "vocab": self.vocab_size}

    @abc.abstractmethod
    def declare_parameters(self) -> Table:
        """The table must include `EMBEDDING` and `OUTPUT`."""

    def with_layers(self, layers: Sequence[int]) -> Self:
        """A decoder of only these layers, numbered from 0 again."""
        return dataclasses.replace(self, decoder_layers=len(layers))

    @property
    def embedding_scale(self) -> float:
        return 1

    @property
    def source_embed(self) -> int:
        """The width of the encoder's output."""
        return self.embed

    def embed_tokens(self, params: Params, tokens: Int[Array, "batch n"]) -> Activations:
        """The tokens' embeddings, without positions."""
        return layers.embed(params[EMBEDDING], tokens, self.embedding_scale)

    def encode(
        self, params: Params, backend: Backend, source: Int[Array, "batch n"], length: Array
    ) -> tuple[Activations, Norm | None]:
        """The encoder's output, and its final norm, which is not yet applied."""
        raise NotImplementedError

    def cross_attention_caches(
        self, params: Params, backend: Backend, x: Activations, length: Array, norm: Norm | None
    ) -> list[KVCache]:
        """Each decoder layer's keys and values for the encoder's output, norm(x)."""
        prefixes = (
            f"decoder/layers_{i}/encoder_decoder_attention/" for i in range(self.decoder_layers)
        )
        return [
            layers.cross_attention_cache(
                backend, parameters.under(params, prefix), x, length, norm, self.head_size
            )
            for prefix in prefixes
        ]

    @abc.abstractmethod
    def decode(
        self,
        params: Params,
        backend: Backend,
        state: ModelCache,
        tokens: Array,
        x: Activations,
        span: Span,
    ) -> LayerOutputs:
        """Runs the layers on `x`, the embeddings of the tokens."""

    @abc.abstractmethod
    def final_norm(self, params: Params) -> Norm | None:
        """What lies between the last layer and the output matrix."""

    def empty_caches(self, backend: Backend, batch: int, capacity: int) -> list[KVCache]:
        """The KV caches for self-attention. By default every layer's has the same shape."""
        heads = self.key_value_heads
        size = self.head_size
        return backend.empty_caches(self.decoder_layers, batch, capacity, heads, size)

    def logits(
        self, params: Params, backend: Backend, x: Activations, count: Array, norm: Norm | None
    ) -> Float[Array, "batch n vocab"]:
        """The output head, on the first `count` of norm(x) in each row."""
        output = params[OUTPUT]
        bias = params.get(OUTPUT_BIAS)
        if bias is not None:  # A draft's output matrix may have been cut.
            bias = bias[0, : kernels.matrix_shape(output)[1]]
        return backend.logits(x, output, count, norm, bias, self.logit_cap)

    def hidden_states(self, params: Params, x: Activations) -> Activations:
        """The last hidden state that a drafter gets, which is the output head's input."""
        norm = self.final_norm(params)
        return kernels.normalize(x, norm) if norm else x

    def unsupported_by(self, backend: Backend) -> str | None:
        """Why that back end cannot run this decoder, if so."""
        depths = (each.shape[0] for each in self.parameters.values() if each.is_step_matrix)
        return backend.unsupported(depths, self.head_size)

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
def _declared(config: ModelConfig) -> Table:
    table = config.declare_parameters()
    if config.fused_states:
        table = parameters.of_draft_head(table, config.fused_states)
    return parameters.with_shortlist(table, config.shortlist) if config.shortlist else table
