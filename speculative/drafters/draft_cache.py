"""Keeps a draft model's KV cache in step with a text that the target may roll back."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from speculative.decoding import rows
from speculative.decoding.protocols import Context, Inputs, Model

_CATCH_UP_WIDTH = 16


class DraftCache(NamedTuple):
    cache: PyTree
    text: Int[Array, "batch capacity"]
    num_cached: Int[Array, " batch"]  # How much of the text is in the cache.

    @classmethod
    def begin(cls, model: Model, inputs: Inputs, capacity: int) -> Self:
        text = jnp.pad(inputs.prefix, ((0, 0), (0, capacity - inputs.prefix.shape[1])))
        return cls(model.prefill(inputs, capacity), text, inputs.prefix_length - 1)

    def resume(self, model: Model, context: Context, wanted: Array, lag: int) -> "DraftCache":
        """Rolls back rejected tokens, and catches up until at most `lag` tokens are uncached."""
        still_right = jnp.minimum(self.num_cached, rows.leading(self.text == context.tokens))
        cached = DraftCache(
            self.cache, context.tokens, jnp.minimum(still_right, context.length - 1)
        )

        def is_behind(cached: DraftCache) -> Array:
            return (wanted & (context.length - cached.num_cached > lag)).any()

        def catch_up(cached: DraftCache) -> DraftCache:
            end = jnp.minimum(context.length - 1, cached.num_cached + _CATCH_UP_WIDTH)
            return cached.forward(model, end, wanted, _CATCH_UP_WIDTH, last_only=True)[1]

        with jax.named_scope("catch_up"):  # The compiler's cost estimates look for this name.
            return jax.lax.while_loop(is_behind, catch_up, cached)

    def with_tokens(self, position: Array, tokens: Array, count: Array) -> Self:
        return self._replace(text=rows.write(self.text, position, tokens, count))

    def forward(
        self, model: Model, end: Array, active: Bool[Array, " batch"], width: int, last_only: bool
    ) -> tuple[Array, Self]:
        """The logits after each uncached token before `end`, of which there are at most `width`."""
        count = jnp.where(active, end - self.num_cached, 0)
        tokens = rows.read(self.text, self.num_cached, width)
        logits, cache = model.score(self.cache, tokens, self.num_cached, count, last_only=last_only)
        return logits, self._replace(cache=cache, num_cached=self.num_cached + count)
