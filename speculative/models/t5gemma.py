"""T5Gemma, whose stacks are Gemma 2's, and T5Gemma 2 for text, whose stacks are Gemma 3's.

T5Gemma 2 has no cross-attention of its own. Its decoder's self-attention also sees the encoder's
output, through the same matrices and under one softmax.
"""

import dataclasses
import functools
import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from speculative.kernels import Backend, KVCache, Norm, Rotation, Source, Span, Window
from speculative.models import layers, parameters
from speculative.models.config import Activations, KnownModel, LayerOutputs, ModelCache
from speculative.models.config_json import ConfigJson
from speculative.models.gemma import GEMMA3_270M_SIZES, GemmaConfig, known_sizes
from speculative.models.parameters import (
    EMBEDDING,
    OUTPUT,
    SOURCE_EMBEDDING,
    Parameter,
    Params,
    Table,
    under,
)

_END_OF_IMAGE = "token_embedder/end_of_image"
_ENCODER_PREFIXES = ("encoder.", "encoder.text_model.")  # transformers has saved both.


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5GemmaConfig(GemmaConfig):
    """The inherited fields are the decoder's."""

    encoder: GemmaConfig
    end_of_image: int | None = None  # A token of T5Gemma 2 whose embedding is stored apart.

    model_types: ClassVar = ("t5gemma", "t5gemma2")
    has_encoder: ClassVar = True
    calls_per_layer: ClassVar = 14

    @classmethod
    def from_huggingface(cls, settings: ConfigJson) -> Self:
        settings.require(is_encoder_decoder=True)
        source = settings.section("encoder")
        generation = 2
        end_of_image = None
        if settings.get("model_type", str) == "t5gemma2":
            settings.require(tie_word_embeddings=True)
            generation = 3
            end_of_image = source.size("eoi_token_index", 256000, least=0)
            text = source.get("text_config", dict)
            # An encoder is always bidirectional.
            source = ConfigJson(text | {"use_bidirectional_attention": None})
        encoder = _two_way(GemmaConfig.read_stack(source, generation))
        config = cls.read_stack(
            settings.section("decoder"),
            generation,
            encoder=encoder,
            end_of_image=end_of_image,
            tied=settings.get("tie_word_embeddings", bool, True),
        )
        if encoder.vocab_size != config.vocab_size:
            raise ValueError("its encoder and its decoder differ in vocab_size")
        positions = min(config.max_positions, encoder.max_positions)
        return dataclasses.replace(config, max_positions=positions)

    @property
    def merges_attention(self) -> bool:
        return self.generation == 3

    def siblings(self) -> list[KnownModel]:
        return [_T5GEMMA_SMALL, _T5GEMMA2_270M]

    def state_dict_name(self, parameter: Parameter) -> str:
        name = super().state_dict_name(parameter)
        return name.replace(*_ENCODER_PREFIXES, 1) if self.merges_attention else name

    def splittable_axes(self) -> dict[str, int]:
        decoder = super().splittable_axes()
        encoder = self.encoder.splittable_axes()
        return {axis: math.gcd(length, encoder[axis]) for axis, length in decoder.items()}

    def declare_parameters(self) -> Table:
        layer = _layer_table(self)
        if not self.merges_attention:
            name = "encoder_decoder_attention"
            cross = self.attention_table(name, "cross_attn", self.encoder.embed)
            layer |= parameters.with_keys_outside_step(cross)
            layer |= self.norms_table(name, "pre_cross_attn", "post_cross_attn")
        encoder = self.encoder.stack_table("encoder", "", _layer_table(self.encoder))
        output = parameters.output_matrix(self.embed, self.vocab_size, self.tied)
        return {
            **self._embeddings(),
            OUTPUT: dataclasses.replace(output, stored=("lm_head.out_proj.weight",)),
            **parameters.outside_step(parameters.nested("", _ENCODER_PREFIXES, encoder)),
            **self.stack_table("decoder", "decoder.", layer),
        }

    def _embeddings(self) -> Table:
        if not self.merges_attention:
            return {
                EMBEDDING: self.embedding("decoder.embed_tokens.weight"),
                SOURCE_EMBEDDING: self.encoder.embedding("encoder.embed_tokens.weight"),
            }
        shared = {
            EMBEDDING: self.embedding("embed_tokens.weight"),
            _END_OF_IMAGE: parameters.vector("embed_tokens.eoi_embedding", embed=self.embed),
        }
        return parameters.nested("", (*_ENCODER_PREFIXES, "decoder."), shared)

    def encode(
        self, params: Params, backend: Backend, source: Array, length: Array
    ) -> tuple[Activations, Norm]:
        table = params.get(SOURCE_EMBEDDING, params[EMBEDDING])
        x = backend.shard_batch(self._embed(params, table, source))
        encoder = self.encoder
        rotations = encoder.rotations(jnp.arange(source.shape[1])[None])
        for i, kind in enumerate(encoder.layer_kinds):
            layer = under(params, f"encoder/layers_{i}/")
            x = _encoder_layer(encoder, backend, kind.window, layer, x, length, rotations[kind])
        return x, encoder.norm(params, "encoder/final_norm")

    def cross_attention_caches(
        self, params: Params, backend: Backend, x: Activations, length: Array, norm: Norm | None
    ) -> list[KVCache]:
        caches = []
        name = "self_attention" if self.merges_attention else "encoder_decoder_attention"
        for i in range(self.decoder_layers):
            attention = under(params, f"decoder/layers_{i}/{name}/")
            keys, values = layers.project(
                backend, attention, ["key", "value"], x, length, norm, self.head_size
            )
            if self.merges_attention:
                keys = backend.normalize(keys, self.norm(attention, "key_norm"), length)
            caches.append(backend.fill_cache(keys, values, length))
        return caches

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
            source = state.cross_attention[i], state.source_length
            x, cache = _decoder_layer(
                self, backend, kind.window, layer, x, cache, source, span, rotations[kind]
            )
            yield x, cache

    @property
    def source_embed(self) -> int:
        return self.encoder.embed

    def embed_tokens(self, params: Params, tokens: Array) -> Activations:
        return self._embed(params, params[EMBEDDING], tokens)

    def _embed(self, params: Params, table: Array, tokens: Array) -> Activations:
        x = layers.embed(table, tokens, table.shape[-1] ** 0.5)
        if self.end_of_image is not None:
            x = jnp.where(tokens[..., None] == self.end_of_image, params[_END_OF_IMAGE], x)
        return x


def _layer_table(stack: GemmaConfig) -> Table:
    return {
        **stack.attention_table("self_attention", "self_attn", stack.embed),
        **stack.norms_table("self_attention", "pre_self_attn", "post_self_attn"),
        **stack.mlp_table(),
    }


def _two_way(encoder: GemmaConfig) -> GemmaConfig:
    """`sliding_window` is T5Gemma's reach to each side, but T5Gemma 2's whole width."""

    def widened(causal: Window) -> Window:
        size = causal.before + 1
        return Window(size, size) if encoder.generation == 2 else Window((size - 1) // 2, size // 2)

    kinds = (
        kind._replace(window=kind.window and widened(kind.window)) for kind in encoder.layer_kinds
    )
    return dataclasses.replace(encoder, layer_kinds=tuple(kinds))


# Under `jit`, each of the next two is traced once for each kind of layer.


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _encoder_layer(
    config: GemmaConfig,
    backend: Backend,
    window: Window | None,
    params: Params,
    x: Activations,
    length: Array,
    rotation: Rotation,
) -> Activations:
    own = under(params, "self_attention/")
    queries, keys, values = layers.project_with_head_norms(
        backend, own, x, length, config.norm(own, "pre_norm"), config.head_size
    )
    queries = backend.rotate(queries, *rotation)
    cache = backend.fill_cache(backend.rotate(keys, *rotation), values, length)
    attended = layers.attend_to_all(
        backend, queries, cache, length, window=window, **config.scoring
    )
    x = config.add_attended(backend, own, attended, length, x)
    return config.add_mlp(backend, params, x, length)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _decoder_layer(
    config: T5GemmaConfig,
    backend: Backend,
    window: Window | None,
    params: Params,
    x: Activations,
    cache: KVCache,
    source: Source,
    span: Span,
    rotation: Rotation,
) -> tuple[Activations, KVCache]:
    merged = source if config.merges_attention else None
    x, cache = config.add_self_attention(
        backend, params, x, cache, span, rotation, window=window, source=merged
    )
    if not config.merges_attention:
        cross = under(params, "encoder_decoder_attention/")
        cross_cache, length = source
        norm = config.norm(cross, "pre_norm")
        (queries,) = layers.project(
            backend, cross, ["query"], x, span.count, norm, config.head_size
        )
        attended = backend.attend(queries, cross_cache, span, length=length, **config.scoring)
        x = config.add_attended(backend, cross, attended, span.count, x)
    return config.add_mlp(backend, params, x, span.count), cache


def _known_model(name: str, sizes: dict) -> KnownModel:
    return KnownModel(name, T5GemmaConfig(encoder=GemmaConfig(**sizes), **sizes))


_T5GEMMA_SMALL = _known_model(
    "google/t5gemma-s-s-ul2-it", known_sizes(2, 256000, 512, 8, 8, 64, 1024, 8)
)
_T5GEMMA2_270M = _known_model("google/t5gemma-2-270m-270m", GEMMA3_270M_SIZES)
