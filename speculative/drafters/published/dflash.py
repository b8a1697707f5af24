"""DFlash (arXiv 2602.06036), which drafts a whole block in one pass.

Each layer's cache holds keys and values of the target's fused states. The block is the newest token
followed by mask tokens. It attends to that cache and to itself, in both directions.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from speculative.cost_model.passes import ModelTiming
from speculative.decoding import rows, trees
from speculative.decoding.costs import GAMMAS, Costs, PassTime
from speculative.decoding.protocols import Context, Inputs, Proposal
from speculative.decoding.sampling import top_k
from speculative.drafters import tree
from speculative.drafters.config import costs_against
from speculative.drafters.published.network import HeadConfig
from speculative.drafters.stepwise import Chain, draft_stepwise, wants_first
from speculative.kernels import Backend, KVCache, Span, Window
from speculative.models import layers, llama
from speculative.models.config import Activations, LayerOutputs, ModelCache
from speculative.models.config_json import ConfigJson
from speculative.models.model import LoadedModel
from speculative.models.parameters import FUSION, Params, Table, under, vector

_CATCH_UP_WIDTH = 64  # A prompt's states are read in chunks of this many tokens.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashConfig(HeadConfig):
    block_size: int = 16
    mask_token: int = 0
    # Whether each row predicts the next token. If not, it predicts its own, and row 0 is idle.
    predicts_next: bool = False
    bidirectional: tuple[bool, ...] = ()  # For each layer.
    input_scale: float = 1.0
    logit_scale: float = 1.0

    def with_settings(self, settings: ConfigJson) -> Self:
        settings.require(shift_label=False, pure_draft_prefix_len=0)
        in_window = settings.get("sliding_window_non_causal", bool, False)
        usual = [window is None or in_window for window in self.windows]
        both_ways = tuple(
            not settings.get("is_causal", bool, not is_two_way) for is_two_way in usual
        )
        windows = (
            Window(window.before, window.before) if window and is_two_sided else window
            for window, is_two_sided in zip(self.windows, both_ways, strict=True)
        )
        usual_size = 8 if "speculators_model_type" in settings else self.block_size
        return dataclasses.replace(
            self,
            head_norms=True,
            windows=tuple(windows),
            bidirectional=both_ways,
            block_size=settings.size("block_size", usual_size, least=2, most=GAMMAS[-1]),
            mask_token=settings.size("mask_token_id", least=0, most=self.vocab_size - 1),
            predicts_next=settings.get("sample_from_anchor", bool, self.predicts_next),
            input_scale=settings.number("input_embedding_scale", 1),
            logit_scale=settings.number("output_multiplier", 1),
            logit_cap=settings.number("final_logit_softcapping", 0) or None,
        )

    @property
    def embedding_scale(self) -> float:
        return self.input_scale

    @property
    def first_guess(self) -> int:
        """The row of the block that gives the first drafted token."""
        return 0 if self.predicts_next else 1

    @property
    def guesses(self) -> int:
        return self.block_size - self.first_guess

    def declare_own(self, llama: Table) -> Table:
        return {"context_norm/scale": vector("hidden_norm.weight", embed=self.embed)}

    def store_context(
        self, params: Params, backend: Backend, caches: list[KVCache], joined: Array, span: Span
    ) -> list[KVCache]:
        """The caches, with keys and values for the target's `joined` states."""
        count = span.count
        rotation = self.rope.rotation(span.positions(joined.shape[1]), self.head_size)
        (fused,) = backend.linear(backend.shard_batch(joined), [params[FUSION]], count)
        norm = layers.norm(params, "context_norm", self.epsilon)

        def stored(i: int, cache: KVCache) -> KVCache:
            own = under(params, f"layers_{i}/")
            names = ["key", "value"]
            keys, values = layers.project(backend, own, names, fused, count, norm, self.head_size)
            keys = layers.normalize_heads(backend, own, "key_norm", keys, count, self.epsilon)
            return backend.write_rotated(cache, keys, values, span, rotation)

        return [stored(i, cache) for i, cache in enumerate(caches)]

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
        end = span.position + span.count
        for i, (window, cache) in enumerate(zip(self.windows, state.self_attention, strict=True)):
            own = under(params, f"layers_{i}/")
            length = end if self.bidirectional[i] else None
            x, cache = llama.layer(
                self, backend, window, own, x, cache, span, rotation, None, length
            )
            yield x, cache

    def costs(self, own: ModelTiming, target: ModelTiming) -> Costs:
        """Storing the context counts as a share of the pass, by the weights that it reads."""
        keys_and_values = 2 * self.decoder_layers * self.key_value_heads * self.head_size
        share = 1 + (self.joined_width + keys_and_values) * self.embed / self.sizes.step
        block = PassTime.of(lambda batch: share * own.decoding(batch * self.block_size))
        return costs_against(target, 0.0, block=block).replace(max_gamma=self.guesses)

    def drafter(self, model: LoadedModel, costs: Costs) -> "DFlashDrafter":
        return DFlashDrafter(model.params, self, model.backend, costs.c, costs.block_cost)


class ContextCache(NamedTuple):
    layers: list[KVCache]
    num_cached: Int[Array, " batch"]  # The slots that hold the target's states.


class Block(NamedTuple):
    """The rows that give the drafted tokens."""

    logits: Float[Array, "batch guesses columns"]  # For the output matrix's columns.
    hidden: Float[Array, "batch guesses embed"]  # Before the last norm.


class DFlashDrafter(struct.PyTreeNode):
    # The decoder is held in parts, since the engine would prefill a `LoadedModel` from the prompt.
    params: Params
    config: DFlashConfig = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    cost: float = struct.field(pytree_node=False)
    block_cost: float = struct.field(pytree_node=False)

    needs_states = True

    @property
    def state_layers(self) -> tuple[int, ...]:
        return self.config.state_layers

    @property
    def decoder(self) -> LoadedModel:
        return LoadedModel(self.params, self.config, self.backend)

    def init(self, inputs: Inputs, capacity: int) -> ContextCache:
        """Empty caches, with room for a whole block after the last token."""
        slots = capacity + self.config.block_size
        caches = self.config.empty_caches(self.backend, len(inputs.prefix), slots)
        return ContextCache(caches, jnp.zeros_like(inputs.prefix_length))

    def propose(self, state: ContextCache, context: Context) -> tuple[Proposal, ContextCache]:
        # Kernels that skip nothing take the time of the pass even if no row wants it.
        active = wants_first(context) if self.backend.skips_unused else context.limit > 0
        pays = context.pays
        context = dataclasses.replace(
            context,
            limit=active * jnp.minimum(context.limit, self.config.guesses),
            pays=lambda i, *chances: (i == 0) | pays(i, *chances),
        )
        block, state = self._fill_block(state, context, active)
        if context.nodes:
            return self._tree(block, context), state
        always_drafting = dataclasses.replace(context, pays=lambda *_: active)
        return _paying(*self._chain(block, always_drafting), context), state

    def _fill_block(
        self, state: ContextCache, context: Context, active: Bool[Array, " batch"]
    ) -> tuple[Block, ContextCache]:
        config = self.config
        params = self.params
        backend = self.backend
        anchor = context.length - 1
        lag = context.gamma + 1  # The most tokens that the last block has committed.

        def unread(state: ContextCache) -> Array:
            return active * (anchor - state.num_cached)

        def read_states(backend: Backend, state: ContextCache, width: int) -> ContextCache:
            span = Span(state.num_cached, jnp.minimum(unread(state), width))
            joined = config.tapped(context, span.positions(width))
            caches = config.store_context(params, backend, state.layers, joined, span)
            return ContextCache(caches, state.num_cached + span.count)

        with jax.named_scope("catch_up"):  # The compiler's cost estimates look for this name.
            state = jax.lax.while_loop(
                lambda state: (unread(state) > lag).any(),
                lambda state: read_states(backend.for_prefill(), state, _CATCH_UP_WIDTH),
                state._replace(num_cached=jnp.minimum(state.num_cached, anchor)),
            )
        tokens = jnp.full((len(anchor), config.block_size), config.mask_token)
        tokens = tokens.at[:, 0].set(rows.take(context.tokens, anchor))
        x = backend.shard_batch(self.decoder.embed(tokens))
        span = Span(anchor, active * config.block_size)
        num_logits = active * (config.first_guess + context.limit)
        norm = config.final_norm(params)
        norm = norm._replace(scale=norm.scale * config.logit_scale)

        def one_pass() -> tuple[Block, ContextCache]:
            read = read_states(backend, state, lag)
            cache = ModelCache(read.layers, [], None)
            layers = config.decode(params, backend, cache, tokens, x, span)
            outputs, caches = zip(*layers, strict=True)
            logits = config.logits(params, backend, outputs[-1], num_logits, norm)
            return Block(logits, outputs[-1]), read._replace(layers=list(caches))

        block, state = backend.run_pass(one_pass)
        return Block(*(array[:, config.first_guess :] for array in block)), state

    def _chain(self, block: Block, context: Context) -> tuple[Proposal, Bool[Array, "batch n"]]:
        """All the tokens, and whether each one's confidence is free of its draw's randomness."""
        logits = self._by_depth(block, context)

        def predict(state: None, chain: Chain, active: Array) -> tuple[Array, None]:
            return rows.take(logits, chain.count), None

        if context.has_processors:
            draft, _ = draft_stepwise(context, predict, None, is_cheap=True)
        else:
            drawn = jax.vmap(context.draw, (1, 0), 1)(logits, jnp.arange(context.gamma))
            draft = Proposal(drawn.token, context.limit, drawn.q, drawn.confidence)
        assert draft.q is not None
        return draft, draft.q.max(-1) == 1

    def _tree(self, block: Block, context: Context) -> Proposal:
        logits = self._by_depth(block, context)

        def by_path(depth: Array, above: tree.Frontier, _: None) -> tuple[tree.Children, None]:
            own = jnp.broadcast_to(logits[:, depth, None], (*above.parents.shape, logits.shape[-1]))
            return tree.children(context, own, depth, above.paths), None

        if context.has_processors:
            return tree.grow(context, tree.of_root(context, logits[:, :1]), by_path, None)[0]

        # All nodes of a depth have the same children, so the likeliest are found once.
        def likeliest(logits: Array, depth: Array) -> tree.Children:
            assert context.scores is not None
            log_chances = jax.nn.log_softmax(context.scores(logits, depth))
            count = min(trees.frontier(context.nodes, context.gamma), context.vocab_size)
            log_chances, tokens = top_k(log_chances, count)
            return tree.Children(log_chances[:, None], tokens)

        found = jax.vmap(likeliest, (1, 0))(logits, jnp.arange(context.gamma))

        def at(depth: Array | int) -> tree.Children:
            return jax.tree.map(lambda array: array[depth], found)

        return tree.grow(context, at(0), lambda i, *_: (at(i), None), None, is_cheap=True)[0]

    def _by_depth(self, block: Block, context: Context) -> Float[Array, "batch gamma vocab"]:
        """Depths past the block's end get zeros, and lie past the limit."""
        logits = block.logits[:, : context.gamma]
        logits = jnp.pad(logits, ((0, 0), (0, context.gamma - logits.shape[1]), (0, 0)))
        return self.decoder.for_all_ids(logits)


def _paying(
    draft: Proposal, is_deterministic: Bool[Array, "batch n"], context: Context
) -> Proposal:
    """Cuts the chain where the rest would not pay to verify.

    A token's own confidence counts only where it `is_deterministic`. Otherwise a random draw would
    decide whether it is proposed, which would bias the output.
    """
    confidence = draft.confidence
    assert confidence is not None
    cumulative = rows.exclusive_cumprod(confidence)
    depths = jnp.arange(context.gamma)
    with_own = jax.vmap(context.pays, (0, 1, 1), 1)(depths, cumulative, confidence)
    without = jax.vmap(context.pays, (0, 1), 1)(depths, cumulative)
    count = rows.leading(jnp.where(is_deterministic, with_own, without))
    return draft.replace(count=jnp.minimum(draft.count, count))
