"""A table of logits as a model, and the true distribution over its outputs."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from scipy import stats

from speculative.cost_model.passes import roofline
from speculative.decoding import loop, state, verifiers
from speculative.decoding.costs import Costs, PassTime
from speculative.decoding.protocols import Inputs
from speculative.decoding.rules import Rules
from speculative.decoding.sampling import Sampling
from speculative.drafters.model import ModelDrafter


class Table(struct.PyTreeNode):
    """logits[position, token before last, last token], read through a cache as a real model is."""

    logits: jax.Array
    max_positions: int = struct.field(pytree_node=False, default=1000)

    @property
    def vocab_size(self):
        return self.logits.shape[-1]

    def prefill(self, inputs, capacity):
        return jnp.zeros((len(inputs.prefix), capacity), jnp.int32)

    def score(self, cache, tokens, position, count, last_only=False, tree=None):
        rows, offsets = jnp.arange(len(cache))[:, None], jnp.arange(tokens.shape[1])
        slots = position[:, None] + offsets
        written = jnp.where(offsets < count[:, None], slots, cache.shape[1])
        cache = cache.at[rows, written].set(tokens, mode="drop")
        if last_only:
            slots = (position + count - 1)[:, None]
        at, before = slots, cache[rows, jnp.maximum(slots - 1, 0)]
        if tree is not None:
            at = tree.positions[rows, slots]
            is_parent = tree.mask & (tree.positions[:, None] == jnp.maximum(at - 1, 0)[..., None])
            before = (cache[:, None] * is_parent).sum(-1)
        return self.logits[at % len(self.logits), before, cache[rows, slots]], cache

    def keep(self, cache, slots, position, count):
        return self.score(cache, jnp.take_along_axis(cache, slots, 1), position, count)[1]


def random_table(seed, vocab=4, positions=5):
    logits = np.random.default_rng(seed).normal(size=(positions, vocab, vocab, vocab))
    return Table(jnp.asarray(logits, jnp.float32))


def constant(probabilities):
    size = len(probabilities)
    return Table(jnp.broadcast_to(jnp.log(jnp.array(probabilities)), (1, size, size, size)))


def scripted(tokens, vocab=8):
    """Says these tokens, whatever came before."""
    logits = 9.0 * jax.nn.one_hot(jnp.array(tokens), vocab)
    return Table(jnp.broadcast_to(logits[:, None, None], (len(tokens), vocab, vocab, vocab)))


def decode(
    target, drafter=None, *, length, rows=1, gamma=3, eos=1, verifier="token", costs=None, seed=0,
    index=None, source=(0, 2, 3, 0, 2, 2, 1), nodes=0, processors=(), wrap=None, blocks=1000,
    lenience=None, **sampling,
):  # fmt: skip
    """Runs the real loop, in buffers with no room to spare. A table as `drafter` is a model."""
    if isinstance(drafter, Table):
        drafter = ModelDrafter(drafter, cost=0.1)
    rules = Rules(
        Sampling(**{name: jnp.float32(value) for name, value in sampling.items()}),
        processors,
        lenience=lenience,
        stop_tokens=(eos,) if isinstance(eos, int) else eos,
        verifier=verifiers.BY_NAME[verifier] if sampling else None,
    )
    decoder = loop.Decoder(target, drafter, rules, 0 if drafter is None else gamma, nodes, costs)
    decoder = wrap(decoder) if wrap else decoder
    index = np.arange(rows) if index is None else np.array(index)
    ones = np.ones(len(index), np.int32)
    sources = np.tile(np.int32(source), (len(index), 1))
    inputs = Inputs(sources, ones * len(source), np.zeros((len(index), 1), np.int32), ones)
    request = state.BatchInputs(inputs, ones * length, np.uint32(seed), index)

    def whole(decoder):
        first = decoder.start(request, length + 1 + decoder.spare_slots)
        return loop.run(decoder, first, blocks)[1]

    return jax.jit(whole)(decoder)


def costs(c, free_rows, skips_unused=True):
    """Of a target whose arithmetic takes as long as reading its weights at `free_rows` tokens."""
    time = PassTime.of(lambda tokens: roofline(1, tokens / free_rows))
    return Costs(time, PassTime(c * time.seconds), 0.0 if skips_unused else None)


def outputs(final):
    tokens, lengths = np.asarray(final.tokens).tolist(), np.asarray(final.length)
    return [tuple(row[1:length]) for row, length in zip(tokens, lengths, strict=True)]


def accepted(final):
    origin = np.asarray(final.origin)[:, 1:]
    generated = np.arange(origin.shape[1]) < np.asarray(final.length)[:, None] - 1
    return ((origin == state.DRAFT) & generated).sum(-1)


def standardise(logits, temperature=1.0, top_k=None, top_p=None):
    """The textbook way, by sorting, in float64."""
    logits = np.asarray(logits, float)
    p = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-p)
    if top_k:
        p[order[top_k:]] = 0
    p /= p.sum()
    if top_p:
        p[order[np.cumsum(p[order]) - p[order] >= top_p]] = 0
    return p / p.sum()


def enumerate_outputs(next_logits, length, eos=1, **sampling):
    """The probability of every output; `next_logits` takes the output so far."""
    ended, growing = {}, {(): 1.0}
    for _ in range(length):
        grown = {
            (*prefix, token): mass * p
            for prefix, mass in growing.items()
            for token, p in enumerate(standardise(next_logits(prefix), **sampling))
            if p > 0
        }
        ended |= {output: mass for output, mass in grown.items() if output[-1] == eos}
        growing = {output: mass for output, mass in grown.items() if output[-1] != eos}
    return ended | growing


def table_logits(table):
    logits = np.asarray(table.logits)
    return lambda prefix: logits[(len(prefix) % len(logits), *(0, 0, *prefix)[-2:])]


def p_value(samples, truth):
    """Pearson's test, with rare outputs pooled. An impossible output gives 0."""
    counts = collections.Counter(samples)
    if not counts.keys() <= truth.keys():
        return 0.0
    observed = np.array([counts[output] for output in truth])
    expected = np.array(list(truth.values())) * len(samples)
    rare = expected < 10
    if rare.any():
        observed, expected = (np.append(a[~rare], a[rare].sum()) for a in (observed, expected))
    return stats.chisquare(observed, expected).pvalue


# Seeds are fixed. A right sampler falls below this once in 10,000 seeds; a wrong one, far below.
SIGNIFICANT = 1e-4
