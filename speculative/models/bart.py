"""BART and its relatives: mBART, Marian, M2M100 with NLLB, and Pegasus."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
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
from speculative.models.parameters import (
    EMBEDDING,
    OUTPUT,
    OUTPUT_BIAS,
    SOURCE_EMBEDDING,
    Parameter,
    Params,
    Table,
    matrix,
    nested,
    under,
    vector,
)

_POSITIONS = "position_embedder/embedding"
_UNUSED_POSITIONS = 2  # Rows at the start of a learned table.


class Variant(NamedTuple):
    """What a `model_type` fixes."""

    pre_norm: bool  # Otherwise each norm follows its sublayer's residual sum.
    # Learned positions come with a norm on the embeddings. fairseq's are sinusoids too, but of
    # other frequencies, and counted from after the id of padding.
    positions: Literal["learned", "sinusoidal", "fairseq"]
    special: SpecialTokens


_VARIANTS = {
    "bart": Variant(False, "learned", SpecialTokens(stop=(2,), start=2)),
    "mbart": Variant(True, "learned", SpecialTokens(stop=(2,), start=0)),
    "marian": Variant(False, "sinusoidal", SpecialTokens(stop=(0,), start=58100)),
    "pegasus": Variant(True, "sinusoidal", SpecialTokens(stop=(1,), start=0)),
    "m2m_100": Variant(True, "fairseq", SpecialTokens(stop=(2,), start=2)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartConfig(ModelConfig):
    variant: Variant
    encoder_layers: int
    encoder_heads: int
    encoder_mlp: int
    activation: Activation = "relu"
    scale_embedding: bool = True  # By √embed.
    tied: bool = True
    shares_embedding: bool = True  # Between the encoder and the decoder.
    pad: int = 1
    epsilon: float = 1e-5

    model_types: ClassVar = tuple(_VARIANTS)
    has_encoder: ClassVar = True
    calls_per_layer: ClassVar = 10

    @classmethod
    def from_huggingface(cls, settings: ConfigJson) -> Self:
        variant = settings.choice("model_type", _VARIANTS)
        embed = settings.size("d_model")
        is_fairseq = variant.positions == "fairseq"
        if any(str(name).endswith("CausalLM") for name in settings.get("architectures", list, [])):
            raise ValueError(f"{settings.invalid('architectures')}, a decoder without its encoder")
        for key in ("encoder_attention_heads", "decoder_attention_heads"):
            if embed % settings.size(key):
                raise settings.invalid(key)
        if embed % 2 and variant.positions != "learned":
            raise settings.invalid("d_model")
        heads = settings.size("decoder_attention_heads")
        vocab_size = settings.size("vocab_size")
        tied = settings.get("tie_word_embeddings", bool, True)
        if not (shared := settings.get("share_encoder_decoder_embeddings", bool, True)):
            settings.require(decoder_vocab_size=vocab_size)
        return cls(
            variant=variant,
            vocab_size=vocab_size,
            embed=embed,
            heads=heads,
            key_value_heads=heads,
            head_size=embed // heads,
            mlp=settings.size("decoder_ffn_dim"),
            decoder_layers=settings.depth("decoder_layers"),
            encoder_layers=settings.depth("encoder_layers"),
            encoder_heads=settings.size("encoder_attention_heads"),
            encoder_mlp=settings.size("encoder_ffn_dim"),
            max_positions=settings.size("max_position_embeddings", 1024),
            activation=settings.activation("activation_function", "relu" if is_fairseq else "gelu"),
            scale_embedding=settings.get("scale_embedding", bool, is_fairseq),
            tied=tied,
            shares_embedding=shared and tied,
            pad=settings.size("pad_token_id", cls.pad, least=0),
            special=variant.special,
        )

    def siblings(self) -> list[KnownModel]:
        """The others' small models serve one task or one language pair."""
        return [_NLLB_600M, _M2M100_418M] if self.variant.positions == "fairseq" else []

    def splittable_axes(self) -> dict[str, int]:
        heads = dict.fromkeys(("heads", "joined_kv"), math.gcd(self.heads, self.encoder_heads))
        return heads | {"mlp": math.gcd(self.mlp, self.encoder_mlp), "vocab": self.vocab_size}

    def declare_parameters(self) -> Table:
        embed = self.embed
        vocab = self.vocab_size
        cross = self._attention("encoder_decoder_attention", "encoder_attn")
        encoder = self._attention("attention", "self_attn") | self._mlp(self.encoder_mlp)
        decoder = {
            **self._attention("self_attention", "self_attn"),
            **parameters.with_keys_outside_step(cross),
            **self._mlp(self.mlp),
        }
        table = {
            **self._embeddings(),
            OUTPUT: parameters.output_matrix(embed, vocab, self.tied),
            **parameters.outside_step(self._stack("encoder", self.encoder_layers, encoder)),
            **self._stack("decoder", self.decoder_layers, decoder),
        }
        if self.variant.positions != "fairseq":
            bias = vector("final_logits_bias", one=1, vocab=vocab)
            table[OUTPUT_BIAS] = dataclasses.replace(bias, default=_zeros)
        return table

    def _embeddings(self) -> Table:
        embedding = functools.partial(parameters.embedding, vocab=self.vocab_size, embed=self.embed)
        source = "encoder.embed_tokens.weight"
        target = "decoder.embed_tokens.weight"
        if self.shares_embedding:
            return {EMBEDDING: embedding("shared.weight", source, target)}
        return {EMBEDDING: embedding(target), SOURCE_EMBEDDING: embedding(source)}

    def _attention(self, name: str, stored: str) -> Table:
        embed = self.embed
        table = {
            "query/kernel": matrix(".q_proj.weight", embed=embed, joined_kv=embed),
            "key/kernel": matrix(".k_proj.weight", embed=embed, joined_kv=embed),
            "value/kernel": matrix(".v_proj.weight", embed=embed, joined_kv=embed),
            "out/kernel": matrix(".out_proj.weight", joined_kv=embed, embed=embed),
            "layer_norm/scale": vector("_layer_norm.weight", embed=embed),
        }
        return nested(f"{name}/", stored, table | parameters.biases(table, *table))

    def _mlp(self, mlp: int) -> Table:
        table = {
            "mlp/wi/kernel": matrix("fc1.weight", embed=self.embed, mlp=mlp),
            "mlp/wo/kernel": matrix("fc2.weight", mlp=mlp, embed=self.embed),
            "mlp/layer_norm/scale": vector("final_layer_norm.weight", embed=self.embed),
        }
        return table | parameters.biases(table, *table)

    def _stack(self, name: str, depth: int, layer: Table) -> Table:
        norms = {}
        if self.variant.positions == "learned":
            norms["embedding_norm/scale"] = vector("layernorm_embedding.weight", embed=self.embed)
        if self.variant.pre_norm:
            norms["final_norm/scale"] = vector("layer_norm.weight", embed=self.embed)
        stack = {_POSITIONS: self._positions(), **norms, **parameters.biases(norms, *norms)}
        stack |= parameters.stacked("", "layers.", depth, layer)
        return nested(f"{name}/", f"{name}.", stack)

    def _positions(self) -> Parameter:
        """Some files hold their sinusoids, rounded, and transformers then uses those."""
        rows = self.max_positions + self._first_position
        kind = self.variant.positions
        stored = [] if kind == "fairseq" else ["embed_positions.weight"]
        table = parameters.embedding(*stored, positions=rows, embed=self.embed)
        default = {"sinusoidal": _sinusoids, "fairseq": _fairseq_sinusoids}.get(kind)
        return dataclasses.replace(table, default=default)

    @property
    def _first_position(self) -> int:
        offsets = {"learned": _UNUSED_POSITIONS, "sinusoidal": 0, "fairseq": self.pad + 1}
        return offsets[self.variant.positions]

    @property
    def embedding_scale(self) -> float:
        return self.embed**0.5 if self.scale_embedding else 1

    def encode(
        self, params: Params, backend: Backend, source: Array, length: Array
    ) -> tuple[Activations, Norm | None]:
        encoder = under(params, "encoder/")
        positions = jnp.arange(source.shape[1])[None]
        if self.variant.positions == "fairseq":  # Padding in the source is not counted.
            positions = (source != self.pad).cumsum(-1) - 1
        table = params.get(SOURCE_EMBEDDING, params[EMBEDDING])
        x = layers.embed(table, source, self.embedding_scale)
        x = self._add_positions(encoder, backend, x, source, positions, length)
        for i in range(self.encoder_layers):
            x = _encoder_layer(self, backend, under(encoder, f"layers_{i}/"), x, length)
        return x, self._final_norm(encoder)

    def decode(
        self,
        params: Params,
        backend: Backend,
        state: ModelCache,
        tokens: Array,
        x: Activations,
        span: Span,
    ) -> LayerOutputs:
        decoder = under(params, "decoder/")
        positions = span.positions(tokens.shape[1])
        x = self._add_positions(decoder, backend, x, tokens, positions, span.count)
        for i, cache in enumerate(state.self_attention):
            layer = under(decoder, f"layers_{i}/")
            source = state.cross_attention[i]
            x, cache = _decoder_layer(
                self, backend, layer, x, cache, source, state.source_length, span
            )
            yield x, cache

    def final_norm(self, params: Params) -> Norm | None:
        return self._final_norm(under(params, "decoder/"))

    def _final_norm(self, stack: Params) -> Norm | None:
        return layers.norm(stack, "final_norm", self.epsilon) if self.variant.pre_norm else None

    def _add_positions(
        self,
        stack: Params,
        backend: Backend,
        x: Activations,
        tokens: Array,
        positions: Array,
        count: Array,
    ) -> Activations:
        places = layers.embed(stack[_POSITIONS], positions + self._first_position)
        if self.variant.positions == "fairseq":
            places = jnp.where(tokens[..., None] == self.pad, 0, places)
        x = backend.shard_batch(x + places)
        if self.variant.positions != "learned":
            return x
        return backend.normalize(x, layers.norm(stack, "embedding_norm", self.epsilon), count)


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.float32)


def _sinusoids(rows: int, embed: int) -> np.ndarray:
    angles = np.arange(rows)[:, None] / 10_000 ** (np.arange(0, embed, 2) / embed)
    return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)


def _fairseq_sinusoids(rows: int, embed: int) -> np.ndarray:
    """In float32 throughout, as in transformers."""
    half = embed // 2
    frequencies = np.exp(np.arange(half, dtype=np.float32) * -(math.log(10_000) / (half - 1)))
    angles = np.arange(rows, dtype=np.float32)[:, None] * frequencies
    return np.hstack([np.sin(angles), np.cos(angles)])


def _norms(
    config: BartConfig, backend: Backend, sublayer: Params, count: Array
) -> tuple[Norm | None, Callable[[Activations], Activations]]:
    """The norm on a sublayer's input, and the function that follows its residual sum."""
    norm = layers.norm(sublayer, "layer_norm", config.epsilon)
    if config.variant.pre_norm:
        return norm, lambda x: x
    return None, lambda x: backend.normalize(x, norm, count)


def _add_mlp(
    config: BartConfig, backend: Backend, params: Params, x: Activations, count: Array
) -> Activations:
    before, after = _norms(config, backend, mlp := under(params, "mlp/"), count)
    return after(layers.add_mlp(backend, mlp, x, count, before, config.activation))


# Under `jit`, each of the next two is traced once for all layers.


@functools.partial(jax.jit, static_argnums=(0, 1))
def _encoder_layer(
    config: BartConfig, backend: Backend, params: Params, x: Activations, length: Array
) -> Activations:
    attention = under(params, "attention/")
    size = config.embed // config.encoder_heads
    before, after = _norms(config, backend, attention, length)
    x = layers.add_encoder_attention(backend, attention, x, length, before, size, scale=size**-0.5)
    return _add_mlp(config, backend, params, after(x), length)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _decoder_layer(
    config: BartConfig,
    backend: Backend,
    params: Params,
    x: Activations,
    cache: KVCache,
    cross_cache: KVCache,
    source_length: Array,
    span: Span,
) -> tuple[Activations, KVCache]:
    own = under(params, "self_attention/")
    cross = under(params, "encoder_decoder_attention/")
    size = config.head_size
    scale = config.head_size**-0.5
    before, after = _norms(config, backend, own, span.count)
    x, cache = layers.add_self_attention(backend, own, x, span, before, cache, size, scale=scale)
    x = after(x)
    before, after = _norms(config, backend, cross, span.count)
    x = layers.add_cross_attention(
        backend, cross, x, span, before, cross_cache, source_length, size, scale
    )
    return _add_mlp(config, backend, params, after(x), span.count), cache


def _known_m2m100(name: str, vocab_size: int) -> KnownModel:
    variant = _VARIANTS["m2m_100"]
    config = BartConfig(
        variant=variant, special=variant.special, vocab_size=vocab_size, embed=1024, heads=16,
        key_value_heads=16, head_size=64, mlp=4096, decoder_layers=12, encoder_layers=12,
        encoder_heads=16, encoder_mlp=4096, max_positions=1024,
    )  # fmt: skip
    return KnownModel(name, config)


_NLLB_600M = _known_m2m100("facebook/nllb-200-distilled-600M", 256206)
_M2M100_418M = _known_m2m100("facebook/m2m100_418M", 128112)
