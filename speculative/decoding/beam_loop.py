"""Speculative beam search (A.4): the draft grows a tree, the target scores it in one pass, and the
search takes steps for as long as its beams stay inside the tree.

All beams of a row share one cache. It holds the prefix, then W slots for each step taken, then the
tree. A beam is a mask over those slots, so reordering beams moves no keys or values.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree

from speculative.decoding import beams
from speculative.decoding.beams import BeamSearch, Scorer
from speculative.decoding.constraint import TokenAutomata
from speculative.decoding.processors import History
from speculative.decoding.protocols import Model, Tree, is_on_gpu
from speculative.decoding.rows import select, take
from speculative.decoding.rules import Fault, Rules
from speculative.decoding.sampling import resize_logits, top_k
from speculative.decoding.state import BatchInputs


class BeamState(struct.PyTreeNode):
    search: BeamSearch
    beam_slots: Bool[Array, "batch width slots"]  # Each live beam's slots in the KV cache.
    constraint_states: Int[Array, "batch width"]
    start: Int[Array, " batch"]
    length: Int[Array, " batch"]
    end: Int[Array, " batch"]
    live: Bool[Array, " batch"]
    cut_short: Bool[Array, " batch"]  # Whether the length limit stopped a beam that was leading.
    fault: Int[Array, " batch"]
    calls: Int[Array, " batch"]
    target: PyTree
    drafter: PyTree

    @property
    def tokens(self) -> Int[Array, "batch width capacity"]:
        return self.search.live.tokens

    @property
    def history(self) -> History:
        """The live beams' history, whose tokens have a beam axis."""
        return History(self.tokens, self.length, self.start, self.end)

    def without_caches(self) -> Self:
        """The part of the state that the host reads."""
        return self.replace(beam_slots=None, target=None, drafter=None)


class _Nodes(NamedTuple):
    """The W live beams' last tokens, then γ levels of U guesses."""

    tokens: Int[Array, "batch nodes"]
    parents: Int[Array, "batch nodes"]  # −1 for the first W.
    mask: Bool[Array, "batch nodes slots"]


class _Level(NamedTuple):
    """The deepest nodes of a growing tree, which are its nodes `first` to `end`."""

    nodes: _Nodes
    texts: Int[Array, "batch width capacity"]
    scores: Float[Array, "batch width"]
    constraint_states: Int[Array, "batch width"]
    first: Int[Array, ""]
    end: Int[Array, ""]


class BeamDecoder(struct.PyTreeNode):
    """Plain beam search has no draft model, and γ = 0."""

    target: Model
    draft: Model | None
    rules: Rules
    scorer: Scorer
    width: int = struct.field(pytree_node=False)  # W
    draft_width: int = struct.field(pytree_node=False)  # U
    gamma: int = struct.field(pytree_node=False)
    # Whether the draft uses the target's KV cache.
    shares_cache: bool = struct.field(pytree_node=False, default=False)
    # Whether forced tokens count in a beam's length, as T5X's prompts do.
    counts_prefix: bool = struct.field(pytree_node=False, default=False)

    is_greedy = True
    spare_slots = 0  # The cache is sized apart from the tokens.

    @property
    def nodes(self) -> int:
        return self.width + self.draft_width * self.gamma

    def cache_slots(self, capacity: int) -> int:
        return 1 + self.width * (capacity - 1) + self.nodes  # A prefix may be one token.

    def start(self, batch_inputs: BatchInputs, capacity: int) -> BeamState:
        inputs = batch_inputs.inputs
        batch, width = batch_inputs.inputs.prefix.shape
        slots = self.cache_slots(capacity)
        end = jnp.minimum(
            inputs.prefix_length + batch_inputs.max_new_tokens, self.target.max_positions
        )
        in_prefix = jnp.arange(slots) < inputs.prefix_length[:, None, None] - 1
        own_cache = None if self.shares_cache else self.draft
        tokens = jnp.pad(inputs.prefix, ((0, 0), (0, capacity - width)))
        return BeamState(
            search=BeamSearch.begin(
                tokens, self.width, (inputs.prefix_length - 1) * self.counts_prefix
            ),
            beam_slots=jnp.repeat(in_prefix, self.width, 1),
            constraint_states=jnp.zeros((batch, self.width), jnp.int32),
            start=inputs.prefix_length,
            length=inputs.prefix_length,
            end=end,
            live=inputs.prefix_length < end,
            cut_short=jnp.zeros(batch, bool),
            fault=jnp.zeros(batch, jnp.int32),
            calls=jnp.zeros(batch, jnp.int32),
            target=self.target.prefill(inputs, slots),
            drafter=None if own_cache is None else own_cache.prefill(inputs, slots),
        )

    def with_constraint(self, constraint: TokenAutomata) -> Self:
        return self.replace(rules=self.rules.replace(constraint=constraint))

    def for_start(self) -> Self:
        return self.replace(
            rules=Rules(), scorer=None, draft=None if self.shares_cache else self.draft
        )

    def step(self, state: BeamState) -> BeamState:
        """One block: between 1 and γ + 1 steps of the search, for one pass of the target."""
        base, positions = self._lay_out(state)
        with jax.named_scope("draft"):
            nodes, state = self._grow(state, base, positions)
        count = state.live * self.nodes
        tree = Tree(nodes.mask, positions)
        logits, cache = self.target.score(state.target, nodes.tokens, base, count, tree=tree)
        moved, visited = self._follow(state.replace(target=None, drafter=None), base, nodes, logits)
        draft_cache = state.drafter
        if self.draft is not None:  # Compact the cache to the nodes that became beams.
            count = jnp.maximum(moved.length - state.length - 1, 0) * self.width
            kept = base[:, None] + visited[:, self.width :], base + self.width, count
            cache = self.target.keep(cache, *kept)
            draft_cache = None if self.shares_cache else self.draft.keep(draft_cache, *kept)
        return moved.replace(target=cache, drafter=draft_cache, calls=state.calls + state.live)

    def _lay_out(self, state: BeamState) -> tuple[Array, Array]:
        """The slot at which the tree starts, and the position of every slot."""
        first = state.start[:, None] - 1
        last = state.length[:, None] - 1
        base = first + (last - first) * self.width
        slots = jnp.arange(state.beam_slots.shape[-1])
        in_history = jnp.where(slots < first, slots, first + (slots - first) // self.width)
        guess = slots - base - self.width
        return base[:, 0], jnp.where(guess < 0, in_history, last + 1 + guess // self.draft_width)

    def _processed(
        self, history: History, states: Array, log_p: Float[Array, "batch beams vocab"]
    ) -> Array:
        """As in transformers, processors act on a beam's log-probabilities."""

        def process(text: Array, log_p: Array, states: Array) -> Array:
            return self.rules.process(history._replace(tokens=text), log_p, states)

        if not self.rules.changes_logits:
            return log_p
        return jax.vmap(process, 1, 1)(history.tokens, log_p, states)

    def _states_after(self, states: Array, parents: Array, tokens: Array) -> Array:
        """The constraint's state for each new beam."""
        constraint = self.rules.constraint
        return states if constraint is None else constraint.step(take(states, parents), tokens)

    def _grow(self, state: BeamState, base: Array, positions: Array) -> tuple[_Nodes, BeamState]:
        """Runs the draft's own beam search from the target's beams, without stop tokens."""
        last = jnp.take_along_axis(state.tokens, state.length[:, None, None] - 1, 2)[..., 0]
        roots = _Nodes(last, jnp.full_like(last, -1), _with_slots(state.beam_slots, base))
        draft = self.draft
        width = self.draft_width
        vocab = self.target.vocab_size
        if draft is None:
            return roots, state

        def read(cache: PyTree, level: _Level) -> tuple[Array, PyTree]:
            count = state.live * (level.end - level.first)
            tree = Tree(level.nodes.mask, positions)
            return draft.score(cache, level.nodes.tokens, base + level.first, count, tree=tree)

        def add_level(carry: tuple[PyTree, _Level], depth: Array) -> tuple[tuple, _Nodes]:
            cache, level = carry
            logits, cache = read(cache, level)
            history = state.history._replace(tokens=level.texts, length=state.length + depth)
            log_q = jax.nn.log_softmax(resize_logits(logits, vocab))
            log_q = self._processed(history, level.constraint_states, log_q)
            log_q = jnp.where(self.rules.is_stop_token(jnp.arange(vocab)), -jnp.inf, log_q)
            scores, choices = top_k((log_q + level.scores[..., None]).reshape(len(base), -1), width)
            parents, tokens = jnp.divmod(choices, vocab)
            parents = jnp.minimum(parents, level.end - level.first - 1)
            mask = _with_slots(take(level.nodes.mask, parents), base + level.end)
            is_new = jnp.arange(level.texts.shape[-1]) == history.length[:, None, None]
            texts = jnp.where(is_new, tokens[..., None], take(level.texts, parents))
            nodes = _Nodes(tokens, level.first + parents, mask)
            states = self._states_after(level.constraint_states, parents, tokens)
            deeper = _Level(nodes, texts, scores, states, level.end, level.end + width)
            return (cache, deeper), nodes

        # The roots are padded to a level's width with copies whose score is −inf.
        spread = jnp.broadcast_to(jnp.arange(width), (len(base), width))
        scores = jnp.where(spread < self.width, take(state.search.live.scores, spread), -jnp.inf)
        padded = _Nodes(*(take(array, spread) for array in roots))
        texts = take(state.tokens, spread)
        states = take(state.constraint_states, spread)
        top = _Level(padded, texts, scores, states, jnp.int32(0), jnp.int32(self.width))
        cache = state.target if self.shares_cache else state.drafter
        (cache, deepest), levels = jax.lax.scan(add_level, (cache, top), jnp.arange(self.gamma))
        nodes = jax.tree.map(lambda first, rest: jnp.concatenate([first, *rest], 1), roots, levels)
        if self.shares_cache:
            return nodes, state.replace(target=cache)
        # Any node of the last level may become a beam, so that level is cached too. The pass runs
        # in a one-turn loop: nothing depends on it, so XLA would otherwise copy the cache to keep
        # it apart from `keep`.
        once = state.live.any().astype(jnp.int32)
        cache = jax.lax.fori_loop(0, once, lambda _, cache: read(cache, deepest)[1], cache)
        return nodes, state.replace(drafter=cache)

    def _follow(
        self, state: BeamState, base: Array, nodes: _Nodes, logits: Array
    ) -> tuple[BeamState, Int[Array, "batch visited"]]:
        """Searches on the target's scores alone. Also gives the W nodes that began each step."""

        def advance(carry: tuple) -> tuple:
            depth, state, inside, at, visited = carry
            slots = _with_slots(state.beam_slots, base + depth * self.width)
            stepped, parents, tokens = self._extend(state, take(logits, at).astype(jnp.float32))
            state = select(inside, stepped.replace(beam_slots=take(slots, parents)), state)
            is_child = nodes.parents[:, None] == take(at, parents)[..., None]
            found = is_child & (nodes.tokens[:, None] == tokens[..., None])
            inside &= state.live & found.any(-1).all(-1)
            return depth + 1, state, inside, found.argmax(-1), visited.at[:, depth].set(at)

        roots = jnp.broadcast_to(jnp.arange(self.width), (len(base), self.width))
        first = (0, state, state.live, roots, jnp.repeat(roots[:, None], self.gamma + 1, 1))
        if is_on_gpu(self.target):  # A loop of unknown length would wait for the host.
            last = jax.lax.fori_loop(0, self.gamma + 1, lambda _, carry: advance(carry), first)
        else:
            last = jax.lax.while_loop(lambda carry: carry[2].any(), advance, first)
        _, state, *_, visited = last
        return state, visited.reshape(len(base), -1)

    def _extend(self, state: BeamState, logits: Array) -> tuple[BeamState, Array, Array]:
        """One step of the search. Also gives each new live beam's parent and token."""
        raw = jax.nn.log_softmax(logits)
        log_p = self._processed(state.history, state.constraint_states, raw)
        search, parents, tokens = beams.extend(
            state.search, log_p, state.history, self.rules, self.scorer
        )
        fault = self.rules.fault(raw.reshape(len(raw), -1), log_p.reshape(len(raw), -1))
        # With nothing left to extend, the finished beams are the answer.
        fault *= ~((fault == Fault.ALL_BANNED) & search.finished.lengths.any(-1))
        first = 1 if self.counts_prefix else state.start
        generated = state.length + 1 - first
        limit = state.end - first
        goes_on = ~self.scorer.is_settled(search, generated, limit) & (fault == Fault.NONE)
        stepped = state.replace(
            search=search,
            constraint_states=self._states_after(state.constraint_states, parents, tokens),
            length=state.length + 1,
            live=goes_on & (generated < limit),
            cut_short=goes_on & (generated == limit) & self.scorer.live_beam_leads(search, limit),
            fault=fault,
        )
        return stepped, parents, tokens


def _with_slots(mask: Array, first: Array) -> Array:
    """Adds slot `first + i` to each row's mask i."""
    slots = first[:, None] + jnp.arange(mask.shape[1])
    return mask | (jnp.arange(mask.shape[2]) == slots[..., None])
