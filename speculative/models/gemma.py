"""Gemma 2, and Gemma 3 for text: norms on both sides of each sublayer, windows and soft caps."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jaxtyping import Array

from speculative.kernels import Activation, Backend, KVCache, Norm, Rotation, Span, Window
from speculative.models import layers, parameters
from speculative.models.config import (
    Activations,
    KnownModel,
    LayerOutputs,
    ModelCache,
    ModelConfig,
    SpecialTokens,
)
from speculative.models.config_json import ConfigJson
from speculative.models.parameters import EMBEDDING, OUTPUT, Parameter, Params, Table, matrix, under
from speculative.models.rope import Rope, parse_rope, read_rope

# transformers' defaults, by generation. The configs of Gemma 3's larger models rely on them.
_SHARED_DEFAULTS = {
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
    "query_pre_attn_scalar": 256, "eos_token_id": 1, "bos_token_id": 2,
}  # fmt: skip
_DEFAULTS: dict[int, dict[str, Any]] = {
    2: {"vocab_size": 256000, "max_position_embeddings": 8192, "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0},
    3: {"vocab_size": 262208, "max_position_embeddings": 131072},
}  # fmt: skip


class LayerKind(NamedTuple):
    """Layers either see the whole sequence, or a window of it."""

    rope: Rope
    window: Window | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaConfig(ModelConfig):
    """Also describes each stack of a T5Gemma."""

    generation: int  # 2, or 3 with norms on each head's queries and keys.
    layer_kinds: tuple[LayerKind, ...] = ()
    query_scale: float = 1.0
    attention_cap: float | None = None
    activation: Activation = "gelu"
    attention_bias: bool = False
    tied: bool = True
    reads_images: bool = False  # If so, transformers gives the text model's weights longer names.
    epsilon: float = 1e-6
    special: SpecialTokens = SpecialTokens(stop=(1,), start=2)

    model_types: ClassVar[tuple[str, ...]] = ("gemma2", "gemma3_text", "gemma3")
    calls_per_layer: ClassVar[int] = 10

    @classmethod
    def from_huggingface(cls, settings: ConfigJson) -> Self:
        model_type = settings.get("model_type", str)
        tied = settings.get("tie_word_embeddings", bool, True)
        if model_type != "gemma3":
            return cls.read_stack(settings, 2 if model_type == "gemma2" else 3, tied=tied)
        # The class that also reads images never caps its logits.
        config = cls.read_stack(settings.section("text_config"), 3, tied=tied)
        return dataclasses.replace(config, logit_cap=None, reads_images=True)

    def state_dict_name(self, parameter: Parameter) -> str:
        name = super().state_dict_name(parameter)
        return name.replace("model.", "model.language_model.", 1) if self.reads_images else name

    @classmethod
    def read_stack(cls, settings: ConfigJson, generation: int, **fields: Any) -> Self:
        """From the settings of one stack of layers, and the other `fields`."""
        settings = settings.with_defaults(_SHARED_DEFAULTS | _DEFAULTS[generation])
        settings.require(use_bidirectional_attention=False)
        heads, key_value_heads, head_size = settings.rotary_heads()
        kinds = _read_layer_kinds(settings, generation)
        contexts = (kind.rope.context for kind in kinds)
        # transformers reads Gemma 3's cap on attention, and does not apply it.
        attention_cap = settings.number("attn_logit_softcapping", 0) if generation == 2 else 0
        start = (*settings.token_ids("bos_token_id"), cls.special.start)[0]
        return cls(
            generation=generation,
            vocab_size=settings.size("vocab_size"),
            embed=settings.size("hidden_size"),
            heads=heads,
            key_value_heads=key_value_heads,
            head_size=head_size,
            mlp=settings.size("intermediate_size"),
            decoder_layers=len(kinds),
            layer_kinds=kinds,
            max_positions=max(settings.size("max_position_embeddings"), *contexts),
            epsilon=settings.number("rms_norm_eps", cls.epsilon),
            query_scale=settings.number("query_pre_attn_scalar", above=0) ** -0.5,
            attention_cap=attention_cap or None,
            logit_cap=settings.number("final_logit_softcapping", 0) or None,
            activation=settings.activation("hidden_activation", "gelu_pytorch_tanh"),
            attention_bias=settings.get("attention_bias", bool, False),
            special=SpecialTokens(settings.token_ids("eos_token_id"), start),
            **fields,
        )

    def siblings(self) -> list[KnownModel]:
        return [_GEMMA2_2B, _GEMMA3_270M]

    def declare_parameters(self) -> Table:
        layer = {
            **self.attention_table("self_attention", "self_attn", self.embed),
            **self.norms_table("self_attention", "input", "post_attention"),
            **self.mlp_table(),
        }
        return {
            EMBEDDING: self.embedding("embed_tokens.weight"),
            OUTPUT: parameters.output_matrix(self.embed, self.vocab_size, self.tied),
            **self.stack_table("decoder", "", layer),
        }

    def embedding(self, *stored: str) -> Parameter:
        return parameters.embedding(*stored, vocab=self.vocab_size, embed=self.embed)

    def attention_table(self, name: str, stored: str, key_input: int) -> Table:
        embed = self.embed
        size = self.head_size
        joined = self.heads * size
        shared = self.key_value_heads * size
        table = {
            "query/kernel": matrix("q_proj.weight", embed=embed, joined_kv=joined),
            "key/kernel": matrix("k_proj.weight", embed=key_input, joined_kv=shared),
            "value/kernel": matrix("v_proj.weight", embed=key_input, joined_kv=shared),
            "out/kernel": matrix("o_proj.weight", joined_kv=joined, embed=embed),
        }
        if self.attention_bias:
            table |= parameters.biases(table, *table)
        if self.generation == 3:
            table["query_norm/scale"] = _norm_scale("q_norm.weight", head=size)
            table["key_norm/scale"] = _norm_scale("k_norm.weight", head=size)
        return parameters.nested(f"{name}/", f"{stored}.", table)

    def norms_table(self, sublayer: str, before: str, after: str) -> Table:
        return {
            f"{sublayer}/{name}_norm/scale": _norm_scale(f"{s}_layernorm.weight", embed=self.embed)
            for name, s in (("pre", before), ("post", after))
        }

    def mlp_table(self) -> Table:
        embed = self.embed
        mlp = self.mlp
        return {
            "mlp/wi_0/kernel": matrix("mlp.gate_proj.weight", embed=embed, mlp=mlp),
            "mlp/wi_1/kernel": matrix("mlp.up_proj.weight", embed=embed, mlp=mlp),
            "mlp/wo/kernel": matrix("mlp.down_proj.weight", mlp=mlp, embed=embed),
            **self.norms_table("mlp", "pre_feedforward", "post_feedforward"),
        }

    def stack_table(self, name: str, stored_prefix: str, layer: Table) -> Table:
        stack = parameters.stacked("", "layers.", self.decoder_layers, layer)
        stack["final_norm/scale"] = _norm_scale("norm.weight", embed=self.embed)
        return parameters.nested(f"{name}/", stored_prefix, stack)

    def with_layers(self, layers: Sequence[int]) -> Self:
        kinds = tuple(self.layer_kinds[i] for i in layers)
        return dataclasses.replace(self, decoder_layers=len(layers), layer_kinds=kinds)

    @property
    def embedding_scale(self) -> float:
        return self.embed**0.5

    def decode(
        self,
        params: Params,
        backend: Backend,
        state: ModelCache,
        tokens: Array,
        x: Activations,
        span: Span,
    ) -> LayerOutputs:
        rotations = self.rotations(span.positions(tokens.shape[1]))
        for i, (kind, cache) in enumerate(zip(self.layer_kinds, state.self_attention, strict=True)):
            layer = under(params, f"decoder/layers_{i}/")
            x, cache = _layer(self, backend, kind.window, layer, x, cache, span, rotations[kind])
            yield x, cache

    def final_norm(self, params: Params) -> Norm:
        return self.norm(params, "decoder/final_norm")

    # The parts of a layer, which T5Gemma puts together in other ways.

    def norm(self, params: Params, name: str) -> Norm:
        return layers.norm(params, name, self.epsilon)

    def rotations(self, positions: Array) -> dict[LayerKind, Rotation]:
        kinds = dict.fromkeys(self.layer_kinds)
        return {kind: kind.rope.rotation(positions, self.head_size) for kind in kinds}

    @property
    def scoring(self) -> dict[str, Any]:
        """Keywords for `Backend.attend`."""
        return {"scale": self.query_scale, "soft_cap": self.attention_cap}

    def add_self_attention(
        self,
        backend: Backend,
        layer: Params,
        x: Activations,
        cache: KVCache,
        span: Span,
        rotation: Rotation,
        **options: Any,
    ) -> tuple[Activations, KVCache]:
        """`options` are for `Backend.self_attend`."""
        params = under(layer, "self_attention/")
        queries, keys, values = layers.project_with_head_norms(
            backend, params, x, span.count, self.norm(params, "pre_norm"), self.head_size
        )
        attended, cache = backend.self_attend(
            queries, keys, values, cache, span, rotation=rotation, **self.scoring, **options
        )
        return self.add_attended(backend, params, attended, span.count, x), cache

    def add_attended(
        self, backend: Backend, params: Params, attended: Array, count: Array, x: Activations
    ) -> Activations:
        output = layers.product(backend, params, "out", attended, count)
        return backend.normalize(output, self.norm(params, "post_norm"), count, residual=x)

    def add_mlp(self, backend: Backend, layer: Params, x: Activations, count: Array) -> Activations:
        params = under(layer, "mlp/")
        output = layers.mlp(
            backend, params, x, count, self.norm(params, "pre_norm"), self.activation
        )
        return backend.normalize(output, self.norm(params, "post_norm"), count, residual=x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # Traced once for each kind of layer.
def _layer(
    config: GemmaConfig,
    backend: Backend,
    window: Window | None,
    params: Params,
    x: Activations,
    cache: KVCache,
    span: Span,
    rotation: Rotation,
) -> tuple[Activations, KVCache]:
    x, cache = config.add_self_attention(backend, params, x, cache, span, rotation, window=window)
    return config.add_mlp(backend, params, x, span.count), cache


def _norm_scale(stored: str, **size: Any) -> Parameter:
    """Gemma stores a norm's scale less one."""
    return dataclasses.replace(parameters.vector(stored, **size), offset=1.0)


def _read_layer_kinds(settings: ConfigJson, generation: int) -> tuple[LayerKind, ...]:
    if generation == 2:
        period = 2
        full = read_rope(settings)
        sliding = full
    else:
        period = settings.size("sliding_window_pattern", 6)
        given = settings.section("rope_parameters", {})
        scaled = given.get("full_attention", dict, {}) | settings.get("rope_scaling", dict, {})
        full = parse_rope(scaled, settings, settings.number("rope_theta", 1e6))
        local_theta = settings.number("rope_local_base_freq", 1e4)
        sliding = parse_rope(given.get("sliding_attention", dict, {}), settings, local_theta)
    usual = [(i + 1) % period > 0 for i in range(settings.depth("num_hidden_layers"))]
    return tuple(
        LayerKind(sliding if window else full, window) for window in settings.windows(usual)
    )


def known_sizes(generation: int, *sizes: int) -> dict[str, Any]:
    """The fields of a `KnownModel`'s config. Sizes are enough to estimate its cost."""
    names = "vocab_size", "embed", "heads", "key_value_heads", "head_size", "mlp", "decoder_layers"
    positions = _DEFAULTS[generation]["max_position_embeddings"]
    return dict(zip(names, sizes, strict=True), generation=generation, max_positions=positions)


GEMMA3_270M_SIZES = known_sizes(3, 262144, 640, 4, 1, 256, 2048, 18)
_GEMMA3_270M = KnownModel("google/gemma-3-270m-it", GemmaConfig(**GEMMA3_270M_SIZES))
_GEMMA2_2B = KnownModel(
    "google/gemma-2-2b-it", GemmaConfig(**known_sizes(2, 256000, 2304, 8, 4, 256, 9216, 26))
)
