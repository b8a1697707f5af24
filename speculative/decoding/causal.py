"""Any causal language model as a `Model`, at the price of reading its whole text in each pass."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PyTree

from speculative.decoding import checks, rows
from speculative.decoding.protocols import Inputs, Tree


class CausalModel(struct.PyTreeNode):
    """`apply(params, tokens[batch, n])` gives logits[batch, n, vocab], each from the tokens up to
    its own. It is never given more than `max_positions` tokens."""

    apply: Callable[[PyTree, Array], Array] = struct.field(pytree_node=False)
    params: PyTree
    vocab_size: int = struct.field(pytree_node=False)
    max_positions: int = struct.field(pytree_node=False, default=2**31 - 1)

    def prefill(self, inputs: Inputs, capacity: int) -> Int[Array, "batch capacity"]:
        """Its cache is just the tokens."""
        return jnp.pad(inputs.prefix, ((0, 0), (0, capacity - inputs.prefix.shape[1])))

    def score(
        self,
        cache: Array,
        tokens: Int[Array, "batch n"],
        position: Array,
        count: Array,
        last_only: bool = False,
        tree: Tree | None = None,
    ) -> tuple[Float[Array, "batch n vocab"], Array]:
        batch, n = tokens.shape
        cache = rows.write(cache, position, tokens, count)
        slots = position[:, None] + jnp.arange(n)
        if tree is None:
            logits = rows.take(self._logits(cache), slots)
        else:  # Each node's own text is a row of one large batch.
            in_order = jnp.argsort(~tree.mask, axis=-1, stable=True)
            texts = rows.take(cache, in_order).reshape(batch * n, -1)
            lasts = rows.take(tree.positions, slots).reshape(-1)
            logits = rows.take(self._logits(texts), lasts).reshape(batch, n, -1)
        return rows.take(logits, count[:, None] - 1) if last_only else logits, cache

    def keep(self, cache: Array, slots: Array, position: Array, count: Array) -> Array:
        return rows.write(cache, position, rows.take(cache, slots), count)

    def _logits(self, texts: Array) -> Array:
        texts = texts[:, : self.max_positions]
        logits = self.apply(self.params, texts)
        checks.require_shape(
            "CausalModel's apply", "logits", logits, (*texts.shape, self.vocab_size)
        )
        return logits
