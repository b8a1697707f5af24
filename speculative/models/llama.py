"""Llama, SmolLM2, Mistral, Qwen2 and Qwen3: rotary positions, grouped queries and a gated MLP."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar, Self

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
from speculative.models.parameters import EMBEDDING, OUTPUT, Params, Table, matrix, under, vector
from speculative.models.rope import Rope, read_rope

_MLP = ["wi_0", "wi_1", "wo"]
_QWEN3_HEAD_SIZE = 128
_QWEN_FULL_LAYERS = 28  # transformers' default for max_window_layers.
_WINDOW = 4096  # transformers' default for sliding_window.
_QWENS = ("qwen2", "qwen3")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    rope: Rope = Rope()
    windows: tuple[Window | None, ...] = ()  # For each layer.
    activation: Activation = "silu"
    biased: tuple[str, ...] = ()  # The matrices that have a bias.
    head_norms: bool = False  # On each head's queries and keys, as in Qwen3.
    tied: bool = False
    epsilon: float = 1e-6
    special: SpecialTokens = SpecialTokens(stop=(2,), start=1)

    model_types: ClassVar = ("llama", "mistral", "ministral", *_QWENS)
    calls_per_layer: ClassVar = 7

    @classmethod
    def from_huggingface(cls, settings: ConfigJson) -> Self:
        model_type = settings.get("model_type", str)
        usual_head_size = _QWEN3_HEAD_SIZE if model_type == "qwen3" else None
        heads, key_value_heads, head_size = settings.rotary_heads(usual_head_size)
        rope = read_rope(settings)
        return cls(
            vocab_size=settings.size("vocab_size"),
            embed=settings.size("hidden_size"),
            heads=heads,
            key_value_heads=key_value_heads,
            head_size=head_size,
            mlp=settings.size("intermediate_size"),
            decoder_layers=settings.depth("num_hidden_layers"),
            max_positions=max(settings.size("max_position_embeddings"), rope.context),
            epsilon=settings.number("rms_norm_eps", cls.epsilon),
            rope=rope,
            windows=_read_windows(settings),
            activation=settings.activation("hidden_act", "silu"),
            biased=_biased_matrices(settings),
            head_norms=model_type == "qwen3",
            tied=settings.get("tie_word_embeddings", bool, False),
            special=SpecialTokens(stop=(), start=0) if model_type in _QWENS else cls.special,
        )

    def siblings(self) -> list[KnownModel]:
        return [_QWEN3] if self.head_norms else [_SMOLLM2, _LLAMA3, _QWEN2]

    def declare_parameters(self) -> Table:
        embed = self.embed
        mlp = self.mlp
        size = self.head_size
        joined = self.heads * size
        shared = self.key_value_heads * size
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

    def with_layers(self, layers: Sequence[int]) -> Self:
        windows = tuple(self.windows[i] for i in layers)
        return dataclasses.replace(self, decoder_layers=len(layers), windows=windows)

    def decode(
        self,
        params: Params,
        backend: Backend,
        state: ModelCache,
        tokens: Array,
        x: Activations,
        span: Span,
    ) -> LayerOutputs:
        rotation = self.rope.rotation(span.positions(tokens.shape[1]), self.head_size)
        for i, (window, cache) in enumerate(zip(self.windows, state.self_attention, strict=True)):
            own = under(params, f"layers_{i}/")
            x, cache = layer(self, backend, window, own, x, cache, span, rotation)
            yield x, cache

    def final_norm(self, params: Params) -> Norm:
        return layers.norm(params, "decoder_norm", self.epsilon)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # Traced once for each kind of layer.
def layer(
    config: LlamaConfig,
    backend: Backend,
    window: Window | None,
    params: Params,
    x: Activations,
    cache: KVCache,
    span: Span,
    rotation: Rotation,
    attention_input: Array | None = None,
    length: Array | None = None,
) -> tuple[Activations, KVCache]:
    """The last two are for draft heads: what attention reads in place of norm(x), and the `length`
    of `Backend.self_attend`."""
    norm = functools.partial(layers.norm, params, epsilon=config.epsilon)
    input_norm = norm("pre_self_attention_layer_norm") if attention_input is None else None
    source = x if attention_input is None else attention_input
    projected = layers.project(
        backend, params, layers.QKV, source, span.count, input_norm, config.head_size
    )
    heads = layers.with_head_norms(backend, params, projected, span.count, config.epsilon)
    scale = config.head_size**-0.5
    attended, cache = backend.self_attend(
        *heads, cache, span, rotation=rotation, scale=scale, window=window, length=length
    )
    x = layers.product(backend, params, "out", attended, span.count, residual=x)
    x = layers.add_mlp(
        backend, params, x, span.count, norm("pre_mlp_layer_norm"), config.activation
    )
    return x, cache


def _biased_matrices(settings: ConfigJson) -> tuple[str, ...]:
    model_type = settings.get("model_type", str)
    if model_type == "qwen2":
        return tuple(layers.QKV)
    if model_type in ("mistral", "ministral"):
        return ()
    in_attention = [*layers.QKV, "out"] if settings.get("attention_bias", bool, False) else []
    in_mlp = _MLP if model_type == "llama" and settings.get("mlp_bias", bool, False) else []
    return (*in_attention, *in_mlp)


def _read_windows(settings: ConfigJson) -> tuple[Window | None, ...]:
    """Qwen's configs give a window's size even when no layer has one."""
    model_type = settings.get("model_type", str)
    depth = settings.depth("num_hidden_layers")
    if model_type == "llama":
        settings.require(sliding_window=None)
        return settings.windows([False] * depth)
    settings = settings.with_defaults({"sliding_window": _WINDOW})
    full_layers = 0
    is_used = "sliding_window" in settings
    if model_type in _QWENS:
        is_used &= settings.get("use_sliding_window", bool, False)
        full_layers = settings.get("max_window_layers", int, _QWEN_FULL_LAYERS)
    if not is_used and "sliding_attention" in settings.get("layer_types", list, []):
        raise ValueError("its layer_types has sliding_attention, but its sliding_window is off")
    return settings.windows([is_used and i >= full_layers for i in range(depth)])


def _known_model(name: str, *sizes: int) -> KnownModel:
    """Only its sizes are given, which is enough to estimate its cost."""
    vocab_size, embed, heads, key_value_heads, head_size, mlp, depth, positions = sizes
    config = LlamaConfig(
        vocab_size=vocab_size, embed=embed, heads=heads, key_value_heads=key_value_heads,
        head_size=head_size, mlp=mlp, decoder_layers=depth, max_positions=positions,
    )  # fmt: skip
    return KnownModel(name, config)


_SMOLLM2 = _known_model("HuggingFaceTB/SmolLM2-135M-Instruct", 49152, 576, 9, 3, 64, 1536, 30, 8192)
_LLAMA3 = _known_model(
    "meta-llama/Llama-3.2-1B-Instruct", 128256, 2048, 32, 8, 64, 8192, 16, 131072
)
_QWEN2 = _known_model("Qwen/Qwen2.5-0.5B-Instruct", 151936, 896, 14, 2, 64, 4864, 24, 32768)
_QWEN3 = _known_model("Qwen/Qwen3-0.6B", 151936, 1024, 16, 8, 128, 3072, 28, 40960)
