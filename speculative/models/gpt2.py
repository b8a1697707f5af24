"""GPT-2: learned positions, layer norms, and a bias on every product."""

import dataclasses
import functools
from typing import ClassVar, Self

import jax
from jaxtyping import Array

from speculative.kernels import Activation, Backend, KVCache, Norm, Span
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
from speculative.models.parameters import EMBEDDING, OUTPUT, Params, Table, under, vector

_END_OF_TEXT = 50256
_POSITIONS = "position_embedder/embedding"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpt2Config(ModelConfig):
    activation: Activation = "gelu"
    tied: bool = True
    epsilon: float = 1e-5
    special: SpecialTokens = SpecialTokens(stop=(_END_OF_TEXT,), start=_END_OF_TEXT)

    model_types: ClassVar = ("gpt2",)
    calls_per_layer: ClassVar = 6
    base_model_prefix: ClassVar = "transformer."

    @classmethod
    def from_huggingface(cls, settings: ConfigJson) -> Self:
        settings.require(
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
            add_cross_attention=False,
        )
        embed = settings.size("n_embd")
        heads = settings.size("n_head")
        if embed % heads:
            raise settings.invalid("n_head")
        return cls(
            vocab_size=settings.size("vocab_size"),
            embed=embed,
            heads=heads,
            key_value_heads=heads,
            head_size=embed // heads,
            mlp=settings.size("n_inner", 4 * embed),
            decoder_layers=settings.depth("n_layer"),
            max_positions=settings.size("n_positions"),
            epsilon=settings.number("layer_norm_epsilon", cls.epsilon),
            activation=settings.activation("activation_function", "gelu_new"),
            tied=settings.get("tie_word_embeddings", bool, True),
        )

    def siblings(self) -> list[KnownModel]:
        return [_DISTILGPT2]

    def splittable_axes(self) -> dict[str, int]:
        """Queries, keys and values share a matrix, which is not laid out by head."""
        return {"mlp": self.mlp, "vocab": self.vocab_size}

    def declare_parameters(self) -> Table:
        embed = self.embed
        mlp = self.mlp
        matrix = functools.partial(parameters.matrix, transposed=False)
        layer = {
            "pre_self_attention_layer_norm/scale": vector("ln_1.weight", embed=embed),
            "qkv/kernel": matrix("attn.c_attn.weight", embed=embed, qkv=3 * embed),
            "out/kernel": matrix("attn.c_proj.weight", joined_kv=embed, embed=embed),
            "pre_mlp_layer_norm/scale": vector("ln_2.weight", embed=embed),
            "wi/kernel": matrix("mlp.c_fc.weight", embed=embed, mlp=mlp),
            "wo/kernel": matrix("mlp.c_proj.weight", mlp=mlp, embed=embed),
        }
        layer |= parameters.biases(layer, *layer)
        return {
            EMBEDDING: parameters.embedding("wte.weight", vocab=self.vocab_size, embed=embed),
            OUTPUT: parameters.output_matrix(embed, self.vocab_size, self.tied),
            _POSITIONS: parameters.embedding(
                "wpe.weight", positions=self.max_positions, embed=embed
            ),
            "decoder_norm/scale": vector("ln_f.weight", embed=embed),
            "decoder_norm/bias": vector("ln_f.bias", embed=embed),
            **parameters.stacked("", "h.", self.decoder_layers, layer),
        }

    def decode(
        self,
        params: Params,
        backend: Backend,
        state: ModelCache,
        tokens: Array,
        x: Activations,
        span: Span,
    ) -> LayerOutputs:
        x = backend.shard_batch(
            x + layers.embed(params[_POSITIONS], span.positions(tokens.shape[1]))
        )
        for i, cache in enumerate(state.self_attention):
            x, cache = _layer(self, backend, under(params, f"layers_{i}/"), x, cache, span)
            yield x, cache

    def final_norm(self, params: Params) -> Norm:
        return layers.norm(params, "decoder_norm", self.epsilon)


@functools.partial(jax.jit, static_argnums=(0, 1))  # So that it is traced once for all layers.
def _layer(
    config: Gpt2Config, backend: Backend, params: Params, x: Activations, cache: KVCache, span: Span
) -> tuple[Activations, KVCache]:
    norm = layers.norm(params, "pre_self_attention_layer_norm", config.epsilon)
    (qkv,) = layers.project(backend, params, ["qkv"], x, span.count, norm, config.head_size)
    queries, keys, values = backend.split_heads(qkv, 3)
    attended, cache = backend.self_attend(
        queries, keys, values, cache, span, scale=config.head_size**-0.5
    )
    x = layers.product(backend, params, "out", attended, span.count, residual=x)
    norm = layers.norm(params, "pre_mlp_layer_norm", config.epsilon)
    return layers.add_mlp(backend, params, x, span.count, norm, config.activation), cache


_DISTILGPT2 = KnownModel(
    "distilbert/distilgpt2",
    Gpt2Config(
        vocab_size=50257, embed=768, heads=12, key_value_heads=12, head_size=64, mlp=3072,
        decoder_layers=6, max_positions=1024,
    ),
)  # fmt: skip
