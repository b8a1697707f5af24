"""A model with its weights, as the loop sees it."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from speculative import kernels
from speculative.decoding.protocols import Inputs, Tree
from speculative.kernels import Backend, Matrix, Span
from speculative.models import layers
from speculative.models.config import Config, ModelCache, SpecialTokens
from speculative.models.parameters import OUTPUT, Params, quantized_bits

PREFILL_CHUNK = 256  # Tokens of a prompt that are read at once, which bounds the memory needed.
# Reading a draft's output matrix would be most of its step with mT5's 250,000 tokens. Their ids
# are in order of frequency, so the first ones cover most of any text.
_LARGE_VOCABULARY, _SHORTLIST = 200_000, 65_536


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LoadedModel:
    """Meets `decoding.protocols.Model`. Its weights may be mere shapes, to compile for."""

    params: Params
    config: Config = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})
    keeps_states: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def vocab_size(self) -> int:
        """Of its logits. After `truncate_vocab` it can read more ids than that."""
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

    def prefill(self, inputs: Inputs, capacity: int) -> ModelCache:
        config, batch = self.config, len(inputs.prefix)
        state = ModelCache(config.empty_caches(self.backend, batch, capacity), [], None)
        if self.keeps_states:
            state = state._replace(hidden=jnp.zeros((batch, capacity, config.embed)))
        if config.has_encoder:
            length = inputs.source_length
            x, norm, source = config.encode(self.params, self.backend, inputs.source, length)
            encoded = layers.normalize(x, norm) if self.keeps_states else None
            state = state._replace(cross_attention=source, source_length=length, encoded=encoded)
        return self._read_prefix(state, inputs.prefix, inputs.prefix_length - 1)

    def score(
        self,
        state: ModelCache,
        tokens: Int[Array, "batch n"],
        position: Int[Array, " batch"],
        count: Int[Array, " batch"],
        last_only: bool = False,
        tree: Tree | None = None,
    ) -> tuple[Float[Array, "batch n vocab"], ModelCache]:
        x, state = self._decode(state, tokens, Span(position, count, tree))
        if last_only and tokens.shape[1] > 1:
            last = jnp.maximum(count - 1, 0)[:, None, None]
            x, count = jnp.take_along_axis(x, last, 1, mode="clip"), jnp.minimum(count, 1)
        logits = self.config.logits(self.params, x, count)
        # Split first and gathered after, or the compiler gathers the output matrix instead.
        return self.backend.by_rows(self.backend.by_rows(logits, "tokens", "vocab")), state

    def keep(self, state: ModelCache, slots: Array, position: Array, count: Array) -> ModelCache:
        span = Span(position, count)
        state = state._replace(
            self_attention=[kernels.keep(cache, slots, span) for cache in state.self_attention]
        )
        if state.hidden is None:
            return state
        moved = jnp.take_along_axis(state.hidden, slots[..., None], 1, mode="clip")
        return state._replace(hidden=_write_rows(state.hidden, moved, span))

    def _decode(self, state: ModelCache, tokens: Array, span: Span) -> tuple[Array, ModelCache]:
        x, caches = self.config.decode(self.params, self.backend, state, tokens, span)
        if state.hidden is not None:
            hidden = self.config.hidden_states(self.params, x)
            state = state._replace(hidden=_write_rows(state.hidden, hidden, span))
        return x, state._replace(self_attention=caches)

    def _read_prefix(self, state: ModelCache, prefix: Array, count: Array) -> ModelCache:
        """Reads each row's first `count` tokens, a piece at a time."""
        width = prefix.shape[1]
        if width == 1:  # The last token is never among them.
            return state
        if width <= PREFILL_CHUNK:
            return self._decode(state, prefix, Span(jnp.zeros(1, jnp.int32), count))[1]
        prefix = jnp.pad(prefix, ((0, 0), (0, -width % PREFILL_CHUNK)))

        def read_piece(i: Array, state: ModelCache) -> ModelCache:
            start = i * PREFILL_CHUNK
            tokens = jax.lax.dynamic_slice_in_dim(prefix, start, PREFILL_CHUNK, axis=1)
            span = Span(start[None], jnp.clip(count - start, 0, PREFILL_CHUNK))
            return self._decode(state, tokens, span)[1]

        return jax.lax.fori_loop(0, -(-count.max() // PREFILL_CHUNK), read_piece, state)

    def keeping_states(self) -> Self:
        """The same model, with a state that also has `hidden_states` and `encoder_output`."""
        return dataclasses.replace(self, keeps_states=True)

    @staticmethod
    def hidden_states(state: ModelCache) -> Float[Array, "batch capacity embed"] | None:
        """What the output matrix was given at each position that has been read."""
        return state.hidden

    @staticmethod
    def encoder_output(state: ModelCache) -> Float[Array, "batch source embed"] | None:
        return state.encoded

    def quantize(self, bits: int) -> Self:
        """A draft that can work on this model's state: the matrices that a step reads are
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
        count = min(count or self.vocab_size, self.vocab_size)
        count = _SHORTLIST if count > _LARGE_VOCABULARY else count
        if (layout := self.backend.layout) and "vocab" in layout.split:
            count -= count % layout.mesh.shape["model"]
        output = kernels.first_columns(self.params[OUTPUT], count)
        return dataclasses.replace(self, params={**self.params, OUTPUT: output})

    @property
    def bits(self) -> int:
        """Of a weight in its layers."""
        layers = (matrix for name, matrix in self._step_matrices().items() if name != OUTPUT)
        return kernels.matrix_bits(next(layers))

    def step_bytes(self) -> int:
        """Of the matrices that every decoder step reads, on one device."""
        return device_bytes(self._step_matrices())

    def _step_matrices(self) -> dict[str, Matrix]:
        table = self.config.parameters.items()
        return {name: self.params[name] for name, p in table if p.is_step_matrix}


def _write_rows(stored: Array, rows: Array, span: Span) -> Array:
    """Rows that are not in use go past the end, where a scatter drops them."""
    offsets = jnp.arange(rows.shape[1])
    in_use = offsets < span.count[:, None]
    slots = jnp.where(in_use, span.position[:, None] + offsets, stored.shape[1])
    return stored.at[jnp.arange(len(rows))[:, None], slots].set(rows, mode="drop")


def device_bytes(tree: PyTree) -> int:
    """What one device holds of these arrays, or of arrays with these shapes."""

    def bits(array: Array) -> int:
        sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
        shape = sharding.shard_shape(array.shape) if sharding else array.shape
        return math.prod(shape) * jax.dtypes.itemsize_bits(array.dtype)

    return sum(map(bits, jax.tree.leaves(tree))) // 8
