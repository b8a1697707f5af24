"""Decoding over T5X's parameters, which are tracers inside its program."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Float, Int, PyTree

from speculative.decoding import rows
from speculative.decoding.protocols import Inputs
from speculative.decoding.sampling import Sampling
from speculative.decoding.state import DRAFT, BatchInputs
from speculative.drafters.config import DraftConfig
from speculative.engine.embedded import run_to_the_end
from speculative.engine.rules_builder import RulesBuilder
from speculative.errors import Error
from speculative.kernels import Backend, XlaBackend
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.sharding import bytes_per_device
from speculative.loading.t5x import from_t5x_params
from speculative.models.model import LoadedModel
from speculative.options import Options
from speculative.policy.policy import Policy
from speculative.policy.strategies import Workload

_MAX_CONSTANT_BYTES = 1.9e9  # A program is serialised as one message of under 2 GiB.


class Counts(NamedTuple):
    """As in a `Result`. A beam search counts steps, and its beams share the counts."""

    generated: Int[Array, "batch decodes"]  # With EOS, and without forced tokens.
    target_calls: Int[Array, "batch decodes"]
    drafted: Int[Array, "batch decodes"]
    accepted: Int[Array, "batch decodes"]


class Decodes(NamedTuple):
    tokens: Int[Array, "batch decodes length"]
    scores: Float[Array, "batch decodes"]
    counts: Counts


class T5xDecoding:
    """Outputs are as T5X's: `length` tokens with no start token, padded with 0, the best last.

    `prefix` is T5X's decoder input: the start token, any forced tokens, then zeros.
    """

    def __init__(
        self,
        params: PyTree,
        dtype: str,
        eos: int,
        drafts: Sequence[DraftConfig],
        draft_is_default: bool = False,
        replicas: int = 1,
    ) -> None:
        flat = traverse_util.flatten_dict(params, sep="/")
        target = from_t5x_params(flat, XlaBackend(dtype=dtype), eos)
        self._policy = Policy(target, drafts, draft_is_default, _read_behind_barrier)
        self._replicas = replicas
        self._rules_builder = RulesBuilder(target.special, target.vocab_size)

    def beam_search(self, source: Array, prefix: Array, length: int, options: Options) -> Decodes:
        rules = self._rules_builder.rules(options)
        batch = self._own_rows(len(source))
        tree = self._policy.planner.first_beam_tree(options, Workload(batch, batch))
        decoder = self._policy.beam_search(tree, options, rules).replace(counts_prefix=True)
        batch_inputs = _as_batch(source, prefix, length, length, seed=jnp.uint32(0))
        final = run_to_the_end(decoder, batch_inputs, length)
        best = final.search.best()
        steps = final.length - final.start
        tokens = best.tokens[..., 1 : length + 1] * (best.lengths[..., None] > 0)
        counts = steps, final.calls, final.calls * decoder.gamma, steps - final.calls
        for_each_beam = (jnp.broadcast_to(count[:, None], best.scores.shape) for count in counts)
        return Decodes(tokens, best.scores, Counts(*for_each_beam))

    def sample(
        self,
        source: Array,
        prefix: Array,
        length: int,
        options: Options,
        seed: Array | int,
        rescale: bool,
    ) -> Decodes:
        """With `rescale`, a score is a log-probability after the temperature, top-k and top-p."""
        is_certain = rescale and options.temperature == 0
        logprobs = None if is_certain else "sampled" if rescale else "raw"
        rules = self._rules_builder.rules(options).replace(logprobs=logprobs)
        batch = self._own_rows(len(source) * options.samples)
        decoder: Any = self._policy.guessed_decoder(options, rules, batch)
        if options.temperature:
            decoder = decoder.with_sampling(Sampling(*options.sampling))
        batch_inputs = _as_batch(
            source, prefix, length, options.max_new_tokens or length, jnp.uint32(seed)
        )
        final = run_to_the_end(decoder, batch_inputs, length)
        scores = jnp.zeros(len(final.tokens)) if is_certain else final.token_stats.sum(-1)
        width = final.tokens.shape[1]
        is_output = rows.first(final.length, width) & ~rows.first(final.start, width)
        accepted = (is_output & (final.origin == DRAFT)).sum(-1)
        counts = Counts(final.length - final.start, final.calls, final.drafted, accepted)
        order = scores.reshape(len(source), -1).argsort(-1)
        return jax.tree.map(
            lambda array: rows.take(array.reshape(*order.shape, *array.shape[1:]), order),
            Decodes(final.tokens[:, 1 : length + 1], scores, counts),
        )

    def _own_rows(self, batch: int) -> int:
        """The rows that each replica of the model gets."""
        return -(-batch // self._replicas)


def _read_behind_barrier(*arguments: Any) -> Any:
    """The barrier keeps XLA from folding a draft that is a constant."""
    return jax.lax.optimization_barrier(_read_constants(*arguments))


@functools.lru_cache(maxsize=2)
def _read_constants(checkpoint: Checkpoint, backend: Backend, bits: int | None) -> LoadedModel:
    """A draft's weights, to be built into a program that has no argument for them."""
    if (size := bytes_per_device(checkpoint.config, backend, bits)) > _MAX_CONSTANT_BYTES:
        raise Error(
            f"The draft {checkpoint.name} takes {size / 1e9:.1f} GB, and T5X's program can hold "
            f"{_MAX_CONSTANT_BYTES / 1e9} GB; use a smaller draft, or `speculative evaluate`."
        )
    # In another thread, because the current thread is tracing.
    with ThreadPoolExecutor(1) as pool:
        return jax.device_get(pool.submit(checkpoint.load, backend, bits).result())


def _as_batch(
    source: Array, prefix: Array, length: int, new_tokens: int, seed: Array
) -> BatchInputs:
    """T5X pads with 0, and fills a batch with empty rows."""
    source_length = jnp.where(source > 0, jnp.arange(1, source.shape[1] + 1), 0).max(-1)
    forced = rows.leading(prefix[:, 1:] > 0)
    prefix = jnp.where(rows.first(forced + 1, prefix.shape[1]), prefix, 0)
    limits = jnp.where(source_length > 0, jnp.minimum(new_tokens, length - forced), 0)
    inputs = Inputs(source, source_length, prefix, forced + 1)
    return BatchInputs(inputs, limits, seed, jnp.arange(len(source)))
