"""T5 and its relatives: T5 1.1, Flan-T5, mT5, umT5, ByT5, UL2 and CodeT5. Names are T5X's."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float

from speculative.formats.tensors import Tensor, are_copies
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
from speculative.models.parameters import (
    EMBEDDING,
    OUTPUT,
    Params,
    Table,
    matrix,
    nested,
    under,
    vector,
)

Bias: TypeAlias = Float[Array, "heads distances"]

POSITION_BIAS = "relpos_bias/rel_embedding"
_EMBEDDING_COPIES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_MAX_DISTANCE = 2**20  # Position biases are laid out for every distance up to `max_distance`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Config(ModelConfig):
    encoder_layers: int
    activation: Activation
    gated: bool
    tied: bool
    scale_output: bool  # By 1/√embed, for an output matrix that was trained tied to the embedding.
    buckets: int = 32
    max_distance: int = 128
    positions_in_each_layer: bool = False  # As in umT5; otherwise a stack shares one table.
    max_positions: int = 2**31 - 1
    epsilon: float = 1e-6
    special: SpecialTokens = SpecialTokens(stop=(1,), start=0)

    model_types: ClassVar = ("t5", "mt5", "umt5")
    has_encoder: ClassVar = True
    sorts_ids_by_frequency: ClassVar = True
    scales_attention: ClassVar = False
    calls_per_layer: ClassVar = 9
    base_model_prefix: ClassVar = ""

    @classmethod
    def from_huggingface(cls, settings: ConfigJson) -> Self:
        model_type = settings.get("model_type", str)
        mlp = settings.get("feed_forward_proj", str, "relu" if model_type == "t5" else "gated-gelu")
        activation = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
        tied = settings.get("tie_word_embeddings", bool, True)
        heads = settings.size("num_heads")
        depth = settings.depth("num_layers")
        buckets = settings.size("relative_attention_num_buckets", cls.buckets, least=4)
        max_distance = settings.size(
            "relative_attention_max_distance", cls.max_distance, buckets // 2 + 1, _MAX_DISTANCE
        )
        return cls(
            vocab_size=settings.size("vocab_size"),
            embed=settings.size("d_model"),
            heads=heads,
            key_value_heads=heads,
            head_size=settings.size("d_kv"),
            mlp=settings.size("d_ff"),
            encoder_layers=depth,
            decoder_layers=settings.depth("num_decoder_layers", depth),
            # These two overrule feed_forward_proj, from which early Flan configs differ.
            activation=settings.activation("dense_act_fn", activation),
            gated=settings.get("is_gated_act", bool, mlp.startswith("gated-")),
            tied=tied,
            scale_output=model_type != "mt5" and settings.get("scale_decoder_outputs", bool, tied),
            buckets=buckets,
            max_distance=max_distance,
            positions_in_each_layer=model_type == "umt5",
            epsilon=settings.number("layer_norm_epsilon", cls.epsilon),
        )

    def to_huggingface(self) -> dict[str, Any]:
        is_umt5 = self.positions_in_each_layer
        return {
            "model_type": "umt5" if is_umt5 else "t5",
            "architectures": [f"{'UMT5' if is_umt5 else 'T5'}ForConditionalGeneration"],
            "vocab_size": self.vocab_size,
            "d_model": self.embed,
            "num_heads": self.heads,
            "d_kv": self.head_size,
            "d_ff": self.mlp,
            "num_layers": self.encoder_layers,
            "num_decoder_layers": self.decoder_layers,
            "feed_forward_proj": "gated-" * self.gated + self.activation,
            "dense_act_fn": "gelu_new" if self.activation == "gelu" else self.activation,
            "tie_word_embeddings": self.tied,
            "relative_attention_num_buckets": self.buckets,
            "decoder_start_token_id": self.special.start,
        }

    def corrected_by_weights(self, settings: ConfigJson, tensors: Mapping[str, Tensor]) -> Self:
        """Some configs claim a tie although the file has a separate, unscaled output matrix."""
        if not self.scale_output or "scale_decoder_outputs" in settings:
            return self
        output = tensors[OUTPUT]
        embedding = tensors[EMBEDDING]
        is_tied = output is embedding or are_copies(output, embedding)
        return dataclasses.replace(self, scale_output=is_tied)

    def siblings(self) -> list[KnownModel]:
        """mT5, umT5 and ByT5 have none: their small models were never taught a task."""
        if self.special.stop[:1] == _CODET5_SMALL.config.special.stop:
            return [_CODET5_SMALL]
        t5x_name = "flan_t5_small" if self.gated else "t5_small"
        hub_name = "google/flan-t5-small" if self.gated else "google-t5/t5-small"
        config = T5X_CHECKPOINTS[t5x_name].config
        alpha = _SMALL_ALPHA[t5x_name]
        return [KnownModel(name, config, alpha) for name in (hub_name, t5x_name)]

    def declare_parameters(self) -> Table:
        encoder = {
            **self._attention("pre_attention", "attention", "0", "SelfAttention"),
            **self._mlp("1"),
        }
        cross = self._attention(
            "pre_cross_attention", "encoder_decoder_attention", "1", "EncDecAttention"
        )
        decoder = {
            **self._attention("pre_self_attention", "self_attention", "0", "SelfAttention"),
            **parameters.with_keys_outside_step(cross),
            **self._mlp("2"),
        }
        vocab = self.vocab_size
        embed = self.embed
        return {
            EMBEDDING: parameters.embedding(*_EMBEDDING_COPIES, vocab=vocab, embed=embed),
            OUTPUT: parameters.output_matrix(embed, vocab, self.tied),
            **parameters.outside_step(self._stack("encoder", self.encoder_layers, encoder)),
            **self._stack("decoder", self.decoder_layers, decoder),
        }

    def _attention(self, norm: str, name: str, sublayer: str, stored: str) -> Table:
        embed = self.embed
        joined = self.heads * self.head_size
        matrices = {
            "query/kernel": matrix("q.weight", embed=embed, joined_kv=joined),
            "key/kernel": matrix("k.weight", embed=embed, joined_kv=joined),
            "value/kernel": matrix("v.weight", embed=embed, joined_kv=joined),
            "out/kernel": matrix("o.weight", joined_kv=joined, embed=embed),
        }
        return {
            f"{norm}_layer_norm/scale": vector(f"layer.{sublayer}.layer_norm.weight", embed=embed),
            **nested(f"{name}/", f"layer.{sublayer}.{stored}.", matrices),
        }

    def _mlp(self, sublayer: str) -> Table:
        embed = self.embed
        mlp = self.mlp
        inward = ["wi_0", "wi_1"] if self.gated else ["wi"]
        matrices = {f"{n}/kernel": matrix(f"{n}.weight", embed=embed, mlp=mlp) for n in inward}
        matrices["wo/kernel"] = matrix("wo.weight", mlp=mlp, embed=embed)
        return {
            "pre_mlp_layer_norm/scale": vector(f"layer.{sublayer}.layer_norm.weight", embed=embed),
            **nested("mlp/", f"layer.{sublayer}.DenseReluDense.", matrices),
        }

    def _stack(self, name: str, depth: int, layer: Table) -> Table:
        stored = "layer.0.SelfAttention.relative_attention_bias.weight"
        table = vector(stored, transposed=True, heads=self.heads, relpos_buckets=self.buckets)
        stack = {f"{name}_norm/scale": vector("final_layer_norm.weight", embed=self.embed)}
        if self.positions_in_each_layer:
            layer = layer | {POSITION_BIAS: table}
        else:
            stack |= nested("", "block.0.", {POSITION_BIAS: table})
        return nested(
            f"{name}/", f"{name}.", stack | parameters.stacked("", "block.", depth, layer)
        )

    def encode(
        self, params: Params, backend: Backend, source: Array, length: Array
    ) -> tuple[Activations, Norm]:
        x = backend.shard_batch(layers.embed(params[EMBEDDING], source))
        for i, bias in enumerate(self._position_biases(params, "encoder", self.encoder_layers)):
            x = _encoder_layer(
                self, backend, under(params, f"encoder/layers_{i}/"), x, length, bias
            )
        return x, Norm(params["encoder/encoder_norm/scale"], self.epsilon)

    def decode(
        self,
        params: Params,
        backend: Backend,
        state: ModelCache,
        tokens: Array,
        x: Activations,
        span: Span,
    ) -> LayerOutputs:
        for i, bias in enumerate(self._position_biases(params, "decoder", self.decoder_layers)):
            layer = under(params, f"decoder/layers_{i}/")
            source = state.cross_attention[i]
            x, cache = _decoder_layer(
                self,
                backend,
                layer,
                x,
                state.self_attention[i],
                source,
                state.source_length,
                span,
                bias,
            )
            yield x, cache

    def final_norm(self, params: Params) -> Norm:
        scale = params["decoder/decoder_norm/scale"]
        return Norm(scale * self.embed**-0.5 if self.scale_output else scale, self.epsilon)

    def _position_biases(self, params: Params, stack: str, depth: int) -> list[Bias]:
        buckets = distance_buckets(self.buckets, self.max_distance, two_way=stack == "encoder")
        if self.positions_in_each_layer:
            return [params[f"{stack}/layers_{i}/{POSITION_BIAS}"][:, buckets] for i in range(depth)]
        return [params[f"{stack}/{POSITION_BIAS}"][:, buckets]] * depth


@functools.cache
def distance_buckets(buckets: int, max_distance: int, two_way: bool) -> np.ndarray:
    """The bucket of each key position minus query position, from −max_distance to max_distance.

    Half of a direction's buckets hold one distance each, and the rest widen logarithmically.
    """
    offset = np.arange(-max_distance, max_distance + 1)
    per_side = buckets // 2 if two_way else buckets
    distance = np.abs(offset) if two_way else np.maximum(-offset, 0)
    exact = per_side // 2
    # Some distances lie on a bucket's edge; the nudge keeps rounding from putting them below it.
    growth = np.log(np.maximum(distance, 1) / exact) / np.log(max_distance / exact) + 1e-9
    widened = np.minimum(exact + (growth * (per_side - exact)).astype(int), per_side - 1)
    return np.where(distance < exact, distance, widened) + per_side * (two_way & (offset > 0))


# Under `jit`, each of the next two is traced once for all layers.


@functools.partial(jax.jit, static_argnums=(0, 1))
def _encoder_layer(
    config: T5Config, backend: Backend, params: Params, x: Activations, length: Array, bias: Bias
) -> Activations:
    norm = functools.partial(layers.norm, params, epsilon=config.epsilon)
    x = layers.add_encoder_attention(
        backend, under(params, "attention/"), x, length, norm("pre_attention_layer_norm"),
        config.head_size, bias,
    )  # fmt: skip
    mlp = under(params, "mlp/")
    return layers.add_mlp(backend, mlp, x, length, norm("pre_mlp_layer_norm"), config.activation)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _decoder_layer(
    config: T5Config,
    backend: Backend,
    params: Params,
    x: Activations,
    cache: KVCache,
    cross_cache: KVCache,
    source_length: Array,
    span: Span,
    bias: Bias,
) -> tuple[Activations, KVCache]:
    norm = functools.partial(layers.norm, params, epsilon=config.epsilon)
    x, cache = layers.add_self_attention(
        backend, under(params, "self_attention/"), x, span, norm("pre_self_attention_layer_norm"),
        cache, config.head_size, bias,
    )  # fmt: skip
    x = layers.add_cross_attention(
        backend, under(params, "encoder_decoder_attention/"), x, span,
        norm("pre_cross_attention_layer_norm"), cross_cache, source_length, config.head_size,
    )  # fmt: skip
    mlp = under(params, "mlp/")
    x = layers.add_mlp(backend, mlp, x, span.count, norm("pre_mlp_layer_norm"), config.activation)
    return x, cache


class PublishedCheckpoint(NamedTuple):
    location: str
    vocabulary: str | None  # None for bytes.
    config: T5Config


def _sized(vocab_size: int, original: bool, *sizes: int, **changes: Any) -> T5Config:
    """`original` is T5 1.0's design, with ReLU and a tied output matrix."""
    embed, heads, head_size, mlp, encoder_layers, decoder_layers = sizes
    config = T5Config(
        vocab_size=vocab_size, embed=embed, heads=heads, key_value_heads=heads,
        head_size=head_size, mlp=mlp, encoder_layers=encoder_layers, decoder_layers=decoder_layers,
        activation="relu" if original else "gelu", gated=not original, tied=original,
        scale_output=original,
    )  # fmt: skip
    return dataclasses.replace(config, **changes)


# Embedding, heads, head size, MLP, encoder layers, decoder layers.
_T5_1_0 = {
    "small": (512, 8, 64, 2048, 6, 6),
    "base": (768, 12, 64, 3072, 12, 12),
    "large": (1024, 16, 64, 4096, 24, 24),
    "3B": (1024, 32, 128, 16384, 24, 24),
    "11B": (1024, 128, 128, 65536, 24, 24),
}
_T5_1_1 = {
    "small": (512, 6, 64, 1024, 8, 8),
    "base": (768, 12, 64, 2048, 12, 12),
    "large": (1024, 16, 64, 2816, 24, 24),
    "xl": (2048, 32, 64, 5120, 24, 24),
    "xxl": (4096, 64, 64, 10240, 24, 24),
}
_BYT5 = {
    "small": (1472, 6, 64, 3584, 12, 4),
    "base": (1536, 12, 64, 3968, 18, 6),
    "large": (1536, 16, 64, 3840, 36, 12),
    "xl": (2560, 32, 64, 6720, 36, 12),
    "xxl": (4672, 64, 64, 12352, 36, 12),
}
_UMT5 = {size: sizes for size, sizes in _T5_1_1.items() if size != "large"}
UL2 = _sized(32128, False, 4096, 16, 256, 16384, 32, 32, activation="silu")

# α was measured against the large model of the same series, on translation. Summaries give less.
_SMALL_ALPHA = {"t5_small": 0.87, "flan_t5_small": 0.6}
_DEFAULT_STEP = 1000000
_STEPS = {
    "t5_base": 999900, "t5_large": 1000700, "flan_t5_small": 1198000, "flan_t5_base": 1184000,
    "flan_t5_large": 1164000, "flan_t5_xl": 1138000, "flan_t5_xxl": 1114000,
}  # fmt: skip
T5_VOCABULARY = "gs://t5-data/vocabs/cc_all.32000.100extra/sentencepiece.model"
_MT5_VOCABULARY = "gs://t5-data/vocabs/mc4.250000.100extra/sentencepiece.model"
_UMT5_VOCABULARY = "gs://t5-data/vocabs/umt5.256000/sentencepiece.model"


def _published(
    series: str, vocabulary: str | None, vocab_size: int, sizes: Mapping[str, tuple], **changes: Any
) -> dict[str, PublishedCheckpoint]:
    checkpoints = {}
    for size, row in sizes.items():
        name = f"{series}_{size}"
        step = _STEPS.get(name, _DEFAULT_STEP)
        folder = f"{series}/{size}" if series == "umt5" else name
        location = f"gs://t5-data/pretrained_models/t5x/{folder}/checkpoint_{step}"
        config = _sized(vocab_size, series == "t5", *row, **changes)
        checkpoints[name] = PublishedCheckpoint(location, vocabulary, config)
    return checkpoints


T5X_CHECKPOINTS = {
    **_published("t5", T5_VOCABULARY, 32128, _T5_1_0),
    **_published("t5_1_1", T5_VOCABULARY, 32128, _T5_1_1),
    **_published("flan_t5", T5_VOCABULARY, 32128, _T5_1_1),
    **_published("mt5", _MT5_VOCABULARY, 250112, _T5_1_1),
    **_published("umt5", _UMT5_VOCABULARY, 256384, _UMT5, positions_in_each_layer=True),
    **_published("byt5", None, 384, _BYT5),
    "ul2": PublishedCheckpoint(
        "gs://scenic-bucket/ul2/ul220b/checkpoint_2650000", T5_VOCABULARY, UL2
    ),
    "flan_ul2": PublishedCheckpoint("gs://scenic-bucket/ul2/flan-ul220b-v3", T5_VOCABULARY, UL2),
}
_CODET5_SMALL = KnownModel(
    "Salesforce/codet5-small",
    _sized(32100, True, *_T5_1_0["small"], special=SpecialTokens(stop=(2,), start=0)),
)
