"""Llama, SmolLM2, Qwen2 and Qwen3: rotary positions, grouped queries and a gated MLP."""

import dataclasses
import functools
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from speculative import kernels
from speculative.kernels import Activation, Backend, Cache, Norm, Span
from speculative.models import layers, parameters
from speculative.models.config import Activations, Config, KnownModel, ModelCache, SpecialTokens
from speculative.models.config_json import ConfigJson
from speculative.models.parameters import EMBEDDING, OUTPUT, Params, Table, matrix, under, vector

_QKV = ["query", "key", "value"]
_MLP = ["wi_0", "wi_1", "wo"]
_QWEN3_HEAD_SIZE = 128
_QWEN_FULL_LAYERS = 28  # transformers' default for max_window_layers.


class RopeConfig(NamedTuple):
    """How fast each pair of a head's entries turns with the position."""

    base: float = 10_000.0
    factor: float = 1.0  # Stretches the context.
    # Llama 3 scales only the pairs that turned fewer than `low_freq_factor` times in its original
    # context. It leaves those above `high_freq_factor` alone, and blends the ones between.
    original_max_position_embeddings: int | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def frequencies(self, head_size: int) -> np.ndarray:
        """In float32 throughout, as in transformers: a far position magnifies the last bit."""
        plain = 1 / np.float32(self.base) ** (
            np.arange(0, head_size, 2, dtype=np.float32) / head_size
        )
        if self.original_max_position_embeddings is None:
            return plain / self.factor
        turns = self.original_max_position_embeddings * plain / (2 * np.pi)
        kept = np.clip(
            (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1
        )
        return kept * plain + (1 - kept) * plain / self.factor


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    rotary: RopeConfig = RopeConfig()
    activation: Activation = "silu"
    biased: tuple[str, ...] = ()  # The matrices that have a bias.
    head_norms: bool = False  # On each head's queries and keys, as in Qwen3.
    tied: bool = False
    epsilon: float = 1e-6
    special: SpecialTokens = SpecialTokens(stop=(2,), start=1)

    model_types: ClassVar = ("llama", "qwen2", "qwen3")
    calls_per_layer: ClassVar = 7

    @classmethod
    def from_huggingface(cls, settings: ConfigJson) -> Self:
        model_type = settings.get("model_type", str)
        embed, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        key_value_heads = settings.size("num_key_value_heads", heads)
        if heads % key_value_heads:
            raise settings.invalid("num_key_value_heads")
        usual_head_size = _QWEN3_HEAD_SIZE if model_type == "qwen3" else embed // heads
        if (head_size := settings.size("head_dim", usual_head_size)) % 2:
            raise ValueError(f"its heads have the odd size {head_size}")
        _refuse_sliding_window(settings)
        return cls(
            vocab_size=settings.size("vocab_size"),
            embed=embed,
            heads=heads,
            key_value_heads=key_value_heads,
            head_size=head_size,
            mlp=settings.size("intermediate_size"),
            decoder_layers=settings.depth("num_hidden_layers"),
            max_positions=settings.size("max_position_embeddings"),
            epsilon=settings.number("rms_norm_eps", cls.epsilon),
            rotary=_read_rotary(settings),
            activation=settings.activation("hidden_act", "silu"),
            biased=_biased_matrices(settings),
            head_norms=model_type == "qwen3",
            tied=settings.get("tie_word_embeddings", bool, False),
            special=cls.special if model_type == "llama" else SpecialTokens(stop=(), start=0),
        )

    def siblings(self) -> list[KnownModel]:
        return [_QWEN3] if self.head_norms else [_SMOLLM2, _LLAMA3, _QWEN2]

    def declare_parameters(self) -> Table:
        embed, mlp, size = self.embed, self.mlp, self.head_size
        joined, shared = self.heads * size, self.key_value_heads * size
        layer = {
            "pre_self_attention_layer_norm/scale": vector("input_layernorm.weight", embed=embed),
            "query/kernel": matrix("self_attn.q_proj.weight", embed=embed, joined_kv=joined),
            "key/kernel": matrix("self_attn.k_proj.weight", embed=embed, joined_kv=shared),
            "value/kernel": matrix("self_attn.v_proj.weight", embed=embed, joined_kv=shared),
            "out/kernel": matrix("self_attn.o_proj.weight", joined_kv=joined, embed=embed),
            "pre_mlp_layer_norm/scale": vector("post_attention_layernorm.weight", embed=embed),
            "wi_0/kernel": matrix("mlp.gate_proj.weight", embed=embed, mlp=mlp),
            "wi_1/kernel": matrix("mlp.up_proj.weight", embed=embed, mlp=mlp),
            "wo/kernel": matrix("mlp.down_proj.weight", mlp=mlp, embed=embed),
        }
        layer |= parameters.biases(layer, *(f"{name}/kernel" for name in self.biased))
        if self.head_norms:
            layer["query_norm/scale"] = vector("self_attn.q_norm.weight", head=size)
            layer["key_norm/scale"] = vector("self_attn.k_norm.weight", head=size)
        return {
            EMBEDDING: parameters.embedding(
                "embed_tokens.weight", vocab=self.vocab_size, embed=embed
            ),
            OUTPUT: parameters.output_matrix(embed, self.vocab_size, self.tied),
            "decoder_norm/scale": vector("norm.weight", embed=embed),
            **parameters.stacked("", "layers.", self.decoder_layers, layer),
        }

    def decode(
        self, params: Params, backend: Backend, state: ModelCache, tokens: Array, span: Span
    ) -> tuple[Activations, list[Cache]]:
        x = backend.by_rows(layers.look_up(params[EMBEDDING], tokens))
        positions = span.positions(tokens.shape[1]).astype(jnp.float32)
        angles = positions[..., None] * self.rotary.frequencies(self.head_size)
        turn = jnp.cos(angles), jnp.sin(angles)
        caches = []
        for i, cache in enumerate(state.self_attention):
            x, cache = _layer(self, under(params, f"layers_{i}/"), x, cache, span, turn)
            caches.append(cache)
        return x, caches

    def final_norm(self, params: Params) -> Norm:
        return layers.norm(params, "decoder_norm", self.epsilon)


@functools.partial(jax.jit, static_argnums=0)  # So that it is traced once for all layers.
def _layer(
    config: LlamaConfig,
    params: Params,
    x: Activations,
    cache: Cache,
    span: Span,
    turn: tuple[Array, Array],
) -> tuple[Activations, Cache]:
    norm = functools.partial(layers.norm, params, epsilon=config.epsilon)
    queries, keys, values = layers.project(
        params, _QKV, x, span.count, norm("pre_self_attention_layer_norm"), config.head_size
    )
    if config.head_norms:
        queries = layers.normalize(queries, norm("query_norm"))
        keys = layers.normalize(keys, norm("key_norm"))
    queries, keys = (kernels.rotate(x, *turn, cache) for x in (queries, keys))
    cache = kernels.write(cache, keys, values, span)
    attended = kernels.attend(queries, cache, span, scale=config.head_size**-0.5)
    x = layers.add_product(params, "out", attended, span.count, residual=x)
    x = layers.add_mlp(params, x, span.count, norm("pre_mlp_layer_norm"), config.activation)
    return x, cache


def _biased_matrices(settings: ConfigJson) -> tuple[str, ...]:
    model_type = settings.get("model_type", str)
    if model_type == "qwen2":
        return tuple(_QKV)
    in_attention = [*_QKV, "out"] if settings.get("attention_bias", bool, False) else []
    in_mlp = _MLP if model_type == "llama" and settings.get("mlp_bias", bool, False) else []
    return (*in_attention, *in_mlp)


def _read_rotary(settings: ConfigJson) -> RopeConfig:
    """transformers 5 gathers in `rope_parameters` what were `rope_scaling` and `rope_theta`."""
    given = settings.get("rope_scaling", dict, {}) or settings.get("rope_parameters", dict, {})
    rope = ConfigJson({"rope_type": given.get("type")} | given)
    for source in (settings, rope):
        source.require(partial_rotary_factor=1)
    plain = RopeConfig(rope.number("rope_theta", settings.number("rope_theta", RopeConfig().base)))
    kind = rope.choice("rope_type", {k: k for k in ("default", "linear", "llama3")}, "default")
    if kind == "default":
        return plain
    slowed = plain._replace(factor=rope.number("factor"))
    if kind == "linear":
        return slowed
    context = settings.size("max_position_embeddings")
    return slowed._replace(
        original_max_position_embeddings=rope.size("original_max_position_embeddings", context),
        low_freq_factor=rope.number("low_freq_factor"),
        high_freq_factor=rope.number("high_freq_factor"),
    )


def _refuse_sliding_window(settings: ConfigJson) -> None:
    """Qwen's configs give a window's size even when no layer has one."""
    if settings.get("model_type", str) == "llama":
        settings.require(sliding_window=None)
    elif "layer_types" not in settings:
        full_layers = settings.get("max_window_layers", int, _QWEN_FULL_LAYERS)
        if full_layers < settings.depth("num_hidden_layers"):
            settings.require(use_sliding_window=False)
    for kind in settings.get("layer_types", list, []):
        ConfigJson({"layer_types": kind}).require(layer_types="full_attention")


def _public(name: str, *sizes: int) -> KnownModel:
    """Only its sizes are given, which is enough to estimate its cost."""
    vocab_size, embed, heads, key_value_heads, head_size, mlp, depth, positions = sizes
    config = LlamaConfig(
        vocab_size=vocab_size, embed=embed, heads=heads, key_value_heads=key_value_heads,
        head_size=head_size, mlp=mlp, decoder_layers=depth, max_positions=positions,
    )  # fmt: skip
    return KnownModel(name, config)


_SMOLLM2 = _public("HuggingFaceTB/SmolLM2-135M-Instruct", 49152, 576, 9, 3, 64, 1536, 30, 8192)
_LLAMA3 = _public("meta-llama/Llama-3.2-1B-Instruct", 128256, 2048, 32, 8, 64, 8192, 16, 131072)
_QWEN2 = _public("Qwen/Qwen2.5-0.5B-Instruct", 151936, 896, 14, 2, 64, 4864, 24, 32768)
_QWEN3 = _public("Qwen/Qwen3-0.6B", 151936, 1024, 16, 8, 128, 3072, 28, 40960)
