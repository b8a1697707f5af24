"""A draft head in the style of EAGLE (arXiv 2401.15077, 2503.01840).

It is a decoder of one or two layers. Each token's embedding is joined with the target's states at
the position before. A drafted token has no such states, so there the head's own output stands in.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from speculative import kernels
from speculative.decoding import rows
from speculative.decoding.protocols import Context, Inputs, Proposal, Tree
from speculative.drafters.draft_cache import DraftCache
from speculative.drafters.model import ModelDrafter
from speculative.drafters.stepwise import wants_first
from speculative.errors import Error
from speculative.kernels import Backend, Norm
from speculative.models.config import ModelCache, ModelConfig
from speculative.models.model import LoadedModel
from speculative.models.parameters import FUSION, FUSION_NORM, Params

_LAG = 8  # A block's accepted tokens are read again, with the target's true states.


class Head(NamedTuple):
    """The head beside its target's states, which makes it a `Model`. Training runs it too."""

    decoder: LoadedModel  # It keeps its own hidden states.
    embed: Callable[[Array], Array]
    states: Sequence[Float[Array, "batch capacity embed"]]  # The last hidden state comes last.
    num_known: Int[Array, " #batch"]  # How many slots have the target's states.

    @property
    def max_positions(self) -> int:
        return self.decoder.max_positions

    def score(
        self,
        cache: ModelCache,
        tokens: Int[Array, "batch n"],
        position: Array,
        count: Array,
        last_only: bool = False,
        tree: Tree | None = None,
    ) -> tuple[Float[Array, "batch n vocab"], ModelCache]:
        parents = parent_slots(position[:, None] + jnp.arange(tokens.shape[1]), tree)
        features = self._features(cache, jnp.broadcast_to(parents, tokens.shape))
        matrix = self.decoder.params[FUSION]
        backend = self.decoder.backend
        (x,) = backend.linear(features, [matrix], count, residual=self.embed(tokens))
        return self.decoder.score(cache, tokens, position, count, last_only, tree, embeddings=x)

    def _features(self, cache: ModelCache, slots: Int[Array, "batch n"]) -> Array:
        """The normalized states at those slots, side by side."""
        assert cache.hidden is not None
        known = jnp.stack([rows.take(states, slots) for states in self.states], 2)
        own = jnp.zeros_like(known).at[:, :, -1].set(rows.take(cache.hidden, slots))
        slots = slots[..., None, None]
        x = jnp.where(slots < self.num_known[:, None, None, None], known, own)
        norm = Norm(self.decoder.params[FUSION_NORM], self.decoder.config.epsilon)
        x = kernels.normalize(jnp.where(slots < 0, 0, x), norm, in_fixed_order=False)
        return x.reshape(*x.shape[:2], -1)


def parent_slots(slots: Int[Array, "batch n"], tree: Tree | None) -> Int[Array, "batch n"]:
    """In a tree, a token follows the last of the earlier slots that it sees."""
    if tree is None:
        return slots - 1
    all_slots = jnp.arange(tree.mask.shape[-1])
    return jnp.where(tree.mask & (all_slots < slots[..., None]), all_slots, -1).max(-1)


def propose_with(head: Any, state: DraftCache, context: Context) -> tuple[Proposal, DraftCache]:
    """A chain or a tree, from a head that has a `Model`'s `score` and `max_positions`."""
    draft, cached = ModelDrafter(head, max_lag=_LAG).propose(state, context)
    assert cached is not None
    # Drafted tokens were read with the head's own states, so their entries are not kept.
    return draft, cached._replace(num_cached=jnp.minimum(cached.num_cached, context.length))


class HeadDrafter(struct.PyTreeNode):
    # The decoder is held in parts, since the engine would prefill a `LoadedModel` from the prompt.
    params: Params
    config: ModelConfig = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    state_layers: tuple[int, ...] = struct.field(pytree_node=False)
    cost: float = struct.field(pytree_node=False)

    needs_states = True

    @property
    def decoder(self) -> LoadedModel:
        return LoadedModel(self.params, self.config, self.backend).keeping_states()

    def init(self, inputs: Inputs, capacity: int) -> DraftCache:
        """Empty caches: the target's states come only with the first block."""
        encoded = jnp.zeros((*inputs.source.shape, self.config.source_embed))
        shapes = jax.eval_shape(lambda: self.decoder.begin(inputs, capacity, encoded))
        cache = jax.tree.map(jnp.zeros_like, shapes)
        if self.config.has_encoder:
            cache = cache._replace(source_length=inputs.source_length)
        text = jnp.zeros((len(inputs.prefix), capacity), jnp.int32)
        return DraftCache(cache, text, jnp.zeros_like(inputs.prefix_length))

    def propose(self, state: DraftCache, context: Context) -> tuple[Proposal, DraftCache]:
        assert context.hidden_states is not None and context.embed is not None
        if (width := context.hidden_states.shape[-1]) != self.config.embed:
            raise Error(
                f"This head reads states of {self.config.embed} numbers, and the target's have "
                f"{width}; use it with the target that it was distilled for."
            )
        if self.config.has_encoder:
            state = self._with_source(state, context)
        states = *context.layer_states, context.hidden_states
        head = Head(self.decoder, context.embed, states, context.length - 1)
        return propose_with(head, state, context)

    def _with_source(self, state: DraftCache, context: Context) -> DraftCache:
        """Computes cross-attention's keys and values when a row drafts for the first time."""
        cache = state.cache
        encoded = context.encoder_output
        assert encoded is not None
        cross_attention = jax.lax.cond(
            (wants_first(context) & (state.num_cached == 0)).any(),
            lambda: self.decoder.attending_to(cache, encoded).cross_attention,
            lambda: cache.cross_attention,
        )
        return state._replace(cache=cache._replace(cross_attention=cross_attention))
