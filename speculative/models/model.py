"""A model with its weights, as the loop sees it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from speculative import kernels
from speculative.decoding import rows
from speculative.decoding.protocols import Drafter, Inputs, Tree, needs_states, state_layers
from speculative.errors import Error
from speculative.kernels import Backend, KVCache, Matrix, Norm, PackedMatrix, Span, XlaBackend
from speculative.models import parameters
from speculative.models.config import ModelCache, ModelConfig, SpecialTokens
from speculative.models.layers import as_float32
from speculative.models.parameters import EMBEDDING, OUTPUT, OUTPUT_COLUMNS, Params, quantized_bits
from speculative.options.validation import is_whole, require

PREFILL_CHUNK = 256  # Prompt tokens in one pass, unless there is memory for a long one.
# Reading a draft's output matrix would be most of its step with mT5's 250,000 tokens. Their ids
# are in order of frequency, so the first ones cover most of any text.
_LARGE_VOCABULARY, _SHORTLIST = 200_000, 65_536


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LoadedModel:
    """Meets `decoding.protocols.Model`. For compiling alone, its weights may be shapes."""

    params: Params
    config: ModelConfig = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})
    keeps_states: bool = dataclasses.field(default=False, metadata={"static": True})
    kept_layers: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    # The search that `decode` takes by default, which is that of its checkpoint's library.
    beam_search: str = dataclasses.field(default="t5x", metadata={"static": True})

    @property
    def vocab_size(self) -> int:
        """The number of logits. After `truncate_vocab` the embedding has more ids than that."""
        if OUTPUT_COLUMNS in self.params:
            return self.config.vocab_size
        return kernels.matrix_shape(self.params[OUTPUT])[1]

    @property
    def max_positions(self) -> int:
        return self.config.max_positions

    @property
    def special(self) -> SpecialTokens:
        return self.config.special

    @property
    def has_encoder(self) -> bool:
        return self.config.has_encoder

    @property
    def platform(self) -> str:
        return self.backend.platform

    def prefill(self, inputs: Inputs, capacity: int) -> ModelCache:
        return self.read_prefix(self.begin(inputs, capacity), inputs)

    def begin(self, inputs: Inputs, capacity: int, encoded: Array | None = None) -> ModelCache:
        """The first half of `prefill`: empty caches, and the encoder's work unless `encoded`."""
        config = self.config
        batch = len(inputs.prefix)
        cache = ModelCache(config.empty_caches(self.backend, batch, capacity), [], None)
        if self.keeps_states:
            zeros = jnp.zeros((batch, capacity, config.embed))
            cache = cache._replace(
                hidden=zeros, layer_states=dict.fromkeys(self.kept_layers, zeros)
            )
        if not config.has_encoder:
            return cache
        cache = cache._replace(source_length=inputs.source_length)
        if encoded is not None:
            return self.attending_to(cache, encoded)
        backend = self.backend.for_prefill()
        x, norm = config.encode(self.params, backend, inputs.source, inputs.source_length)
        if self.keeps_states:
            cache = cache._replace(encoded=kernels.normalize(x, norm) if norm else x)
        return self.attending_to(cache, x, norm)

    def attending_to(self, cache: ModelCache, x: Array, norm: Norm | None = None) -> ModelCache:
        """With cross-attention's keys and values for an encoder's output, norm(x)."""
        assert cache.source_length is not None
        caches = self.config.cross_attention_caches(
            self.params, self.backend.for_prefill(), x, cache.source_length, norm
        )
        return cache._replace(cross_attention=caches)

    def read_prefix(
        self, cache: ModelCache, inputs: Inputs, num_cached: Int[Array, " #batch"] | None = None
    ) -> ModelCache:
        """The second half of `prefill`: reads each row's prefix in chunks, from `num_cached` on.

        Without `num_cached` the prefix is read from its start, in passes as long as the memory
        allows.
        """
        width = min(inputs.prefix.shape[1], PREFILL_CHUNK)
        is_first = False
        if num_cached is None:
            width = self.longest_pass(*inputs.prefix.shape)
            is_first = width == inputs.prefix.shape[1]
            num_cached = jnp.zeros(1, jnp.int32)
        if width == 1:
            return cache
        unread = inputs.prefix_length - 1 - num_cached  # The first block reads the last token.
        backend = self.backend.for_prefill()

        def read_chunk(i: Array | int, cache: ModelCache) -> ModelCache:
            position = num_cached + i * width
            tokens = rows.read(inputs.prefix, jnp.broadcast_to(position, unread.shape), width)
            # The limit keeps the capacity, which depends on the draft, from changing any sum.
            count = jnp.clip(unread - i * width, 0, width)
            span = Span(position, count, slot_limit=inputs.prefix.shape[1], is_first=is_first)
            layers = self._decode(backend, cache, tokens, self.embed(tokens), span)
            return self._updated(cache, span, *layers)

        if width == inputs.prefix.shape[1]:
            return read_chunk(0, cache)
        return jax.lax.fori_loop(0, -(-unread.max() // width), read_chunk, cache)

    def longest_pass(self, batch: int, width: int) -> int:
        """How many tokens of each row one pass reads, when the prompts are padded to `width`."""
        rows = batch / self.backend.replicas
        most = min(width, self.backend.long_pass_bytes / (rows * self.activation_bytes))
        return min(width, max(PREFILL_CHUNK, 2 ** int(math.log2(max(most, 1)))))

    @property
    def activation_bytes(self) -> int:
        """The approximate peak bytes for one token of a pass, besides attention's scores."""
        return 4 * (3 * self.config.mlp + 8 * self.config.embed)

    def score(
        self,
        cache: ModelCache,
        tokens: Int[Array, "batch n"],
        position: Int[Array, " batch"],
        count: Int[Array, " batch"],
        last_only: bool = False,
        tree: Tree | None = None,
        embeddings: Float[Array, "batch n embed"] | None = None,
    ) -> tuple[Float[Array, "batch n vocab"], ModelCache]:
        """`embeddings` take the place of the tokens' own."""
        x = self.embed(tokens) if embeddings is None else embeddings
        span = Span(position, count, tree)
        backend = self.backend

        def decoder_pass() -> tuple[Array, list[Array], list[KVCache]]:
            outputs, caches = self._decode(backend, cache, tokens, x, span)
            last = outputs[-1]
            used = count
            if last_only and tokens.shape[1] > 1:
                last = backend.last_token(last, count)
                used = jnp.minimum(count, 1)
            norm = self.config.final_norm(self.params)
            return self.config.logits(self.params, backend, last, used, norm), outputs, caches

        logits, outputs, caches = backend.run_pass(decoder_pass)
        return self.for_all_ids(logits), self._updated(cache, span, outputs, caches)

    def forward(self, inputs: Inputs) -> tuple[Float[Array, "batch prefix vocab"], ModelCache]:
        """The logits after every token of the prefix, from one pass: teacher forcing."""
        cache = self.begin(inputs, inputs.prefix.shape[1])
        reader = self.on(self.backend.for_prefill())
        return reader.score(cache, inputs.prefix, jnp.zeros(1, jnp.int32), inputs.prefix_length)

    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... embed"]:
        return self.config.embed_tokens(self.params, jnp.asarray(tokens))

    def logits(self, hidden: Float[Array, "batch ... embed"]) -> Float[Array, "batch ... vocab"]:
        """The output head, on vectors such as `hidden_states` gives."""
        x = hidden.reshape(len(hidden), -1, hidden.shape[-1]).astype(jnp.float32)
        count = jnp.full(len(x), x.shape[1], jnp.int32)
        backend = self.backend.for_batch(math.prod(x.shape[:2]))
        logits = self.for_all_ids(self.config.logits(self.params, backend, x, count, None))
        return logits.reshape(*hidden.shape[:-1], -1)

    def keep(self, cache: ModelCache, slots: Array, position: Array, count: Array) -> ModelCache:
        def move(states: Array) -> Array:
            return rows.write(states, position, rows.take(states, slots), count)

        return cache._replace(
            self_attention=self.backend.keep(cache.self_attention, slots, Span(position, count)),
            hidden=jax.tree.map(move, cache.hidden),
            layer_states=jax.tree.map(move, cache.layer_states),
        )

    def _decode(
        self, backend: Backend, cache: ModelCache, tokens: Array, x: Array, span: Span
    ) -> tuple[list[Array], list[KVCache]]:
        """Each layer's output, and its self-attention cache."""
        layers = self.config.decode(
            self.params, backend, cache, tokens, backend.shard_batch(x), span
        )
        outputs, caches = zip(*layers, strict=True)
        return list(outputs), list(caches)

    def _updated(
        self, cache: ModelCache, span: Span, outputs: list[Array], caches: list[KVCache]
    ) -> ModelCache:
        """The model's cache after `_decode`."""

        def write(states: Any, new: Array) -> Array:
            return rows.write(states, span.position, new, span.count)

        if self.keeps_states:
            cache = cache._replace(
                hidden=write(cache.hidden, self.config.hidden_states(self.params, outputs[-1])),
                layer_states={
                    i: write(old, outputs[i]) for i, old in (cache.layer_states or {}).items()
                },
            )
        return cache._replace(self_attention=caches)

    def for_all_ids(self, logits: Array) -> Array:
        """The output matrix's columns, in the order of the vocabulary and on every device."""
        if OUTPUT_COLUMNS in self.params:  # An id that has no column points past the last.
            columns = self.params[OUTPUT_COLUMNS].astype(jnp.int32)
            logits = jnp.take(logits, columns, -1, mode="fill", fill_value=-jnp.inf)
        # Split first and gathered after, or the compiler gathers the output matrix instead.
        return self.backend.shard_batch(self.backend.shard_batch(logits, "tokens", "vocab"))

    def on(self, backend: Backend) -> Self:
        """The same weights on a variant of this back end, such as `for_batch` returns."""
        return self if backend is self.backend else dataclasses.replace(self, backend=backend)

    def keeping_states(self, layers: Iterable[int] = ()) -> Self:
        """The same model, whose cache also has `hidden_states`, `encoder_output` and the
        `layer_states` of these decoder layers."""
        depth = self.config.decoder_layers
        layers = list(layers)
        for layer in layers:
            wanted = f"one of the target's {depth} layers, from {-depth} to {depth - 1}"
            require("One of state_layers", layer, is_whole(layer, -depth, depth - 1), wanted)
        kept = tuple(sorted({int(layer) % depth for layer in layers}))
        return dataclasses.replace(self, keeps_states=True, kept_layers=kept)

    def keeping_states_for(self, drafters: Iterable[Drafter | None]) -> Self:
        readers = list(filter(needs_states, drafters))
        layers = (layer for drafter in readers for layer in state_layers(drafter))
        return self.keeping_states(layers) if readers else self

    def layer_states(
        self, cache: ModelCache, layers: Sequence[int]
    ) -> tuple[Float[Array, "batch capacity embed"], ...]:
        """The outputs of these layers at each position that has been read."""
        kept = cache.layer_states or {}
        depth = self.config.decoder_layers
        if missing := [layer for layer in layers if layer % depth not in kept]:
            raise Error(f"Layer {missing[0]} was not kept; name it in keeping_states.")
        return tuple(kept[layer % depth] for layer in layers)

    @staticmethod
    def hidden_states(cache: ModelCache) -> Float[Array, "batch capacity embed"] | None:
        """What the output matrix was given at each position that has been read."""
        return cache.hidden

    @staticmethod
    def encoder_output(cache: ModelCache) -> Float[Array, "batch source embed"] | None:
        return cache.encoded

    def trainable_params(self) -> dict[str, Array]:
        """The weights in float32, for `with_params`. A tied output matrix is left out."""
        if not isinstance(self.backend, XlaBackend) or self.backend.integer_bits:
            raise Error('Gradients need float weights on XLA; load with kernels="xla", not int8.')
        params = {
            name: as_float32(kernels.float_array(weights)) for name, weights in self.params.items()
        }
        is_tied = self.config.parameters[OUTPUT].tied
        if is_tied and jnp.array_equal(params[OUTPUT], params[EMBEDDING].T):
            del params[OUTPUT]
        return params

    def with_params(self, params: Params) -> Self:
        """This model with other float32 weights, which gradients reach.

        Without an output matrix, the embedding is used for both.
        """
        parameters.require_like(self.config.parameters, params)
        return self.with_unchecked_params(params)

    def with_unchecked_params(self, params: Params) -> Self:
        """`with_params` for a student, whose output matrix has columns for only some ids."""
        backend = XlaBackend.for_training(self.backend)
        table = self.config.parameters
        if OUTPUT not in params:
            params = {**params, OUTPUT: params[EMBEDDING].T}
        narrowed = {
            name: array.astype(backend.dtype) if table[name].kind == "matrix" else array
            for name, array in params.items()
        }
        return dataclasses.replace(self, params=narrowed, backend=backend)

    def quantize(self, bits: int) -> Self:
        """A draft that can work on this model's cache: the matrices that a step reads are
        quantized to 8 or 4 bits, and all else is shared."""
        matrices = {
            name: kernels.quantize(matrix, quantized_bits(name, bits, self.backend))
            for name, matrix in self._step_matrices().items()
        }
        return dataclasses.replace(self, params={**self.params, **matrices})

    def truncate_vocab(self, count: int | None = None) -> Self:
        """A draft that proposes only the first `count` ids, and fewer of a very large vocabulary.

        It can still read the others.
        """
        if self.config.shortlist:
            return self
        count = min(count or self.vocab_size, self.vocab_size)
        if count > _LARGE_VOCABULARY and self.config.sorts_ids_by_frequency:
            count = _SHORTLIST
        if (partitioner := self.backend.partitioner) and "vocab" in partitioner.split:
            count -= count % partitioner.mesh.shape["model"]
        output = kernels.first_columns(self.params[OUTPUT], count)
        return dataclasses.replace(self, params={**self.params, OUTPUT: output})

    @property
    def bits(self) -> int:
        """The bits of a weight in the decoder's layers."""
        layers = (matrix for name, matrix in self._step_matrices().items() if name != OUTPUT)
        return kernels.matrix_bits(next(layers))

    def step_bytes(self) -> int:
        """The bytes of weights that every decoder step reads, on one device."""
        return sum(
            kernels.matrix_bytes(matrix)
            if isinstance(matrix, PackedMatrix)
            else device_bytes(matrix)
            for matrix in self._step_matrices().values()
        )

    def _step_matrices(self) -> dict[str, Matrix]:
        table = self.config.parameters.items()
        return {name: self.params[name] for name, p in table if p.is_step_matrix}


def device_bytes(tree: PyTree) -> int:
    """What one device holds of these arrays, or of arrays with these shapes."""

    def bits(array: Array) -> int:
        sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
        shape = sharding.shard_shape(array.shape) if sharding else array.shape
        return math.prod(shape) * jax.dtypes.itemsize_bits(array.dtype)

    return sum(map(bits, jax.tree.leaves(tree))) // 8
