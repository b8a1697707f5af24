"""Decoding over T5X's parameters, which are tracers inside its program."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Float, Int, PyTree

from speculative.decoding import rows
from speculative.decoding.beam_loop import BeamDecoder
from speculative.decoding.protocols import Inputs
from speculative.decoding.sampling import Sampling
from speculative.decoding.state import BatchInputs
from speculative.drafters.config import DraftConfig
from speculative.engine.controls import Controls
from speculative.engine.embedded import read_constants, run_to_the_end
from speculative.kernels import Backend
from speculative.loading.t5x import from_t5x_params
from speculative.options import Options
from speculative.policy import Policy

Decodes = tuple[Int[Array, "batch decodes length"], Float[Array, "batch decodes"]]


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
        target = from_t5x_params(flat, Backend(dtype=dtype), eos)
        self._policy = Policy(target, drafts, draft_is_default, _read_behind_barrier)
        self._replicas = replicas
        self._controls = Controls(target.special, target.vocab_size)

    def beam_search(self, source: Array, prefix: Array, length: int, options: Options) -> Decodes:
        rules, batch = self._controls.rules(options), self._own_rows(len(source))
        decoder = self._policy.choose_beams(options, rules, batch).decoder
        assert isinstance(decoder, BeamDecoder)
        decoder = decoder.replace(counts_prefix=True)
        request = _request(source, prefix, length, length, seed=jnp.uint32(0))
        best = run_to_the_end(decoder, request, length).search.best()
        return best.tokens[..., 1 : length + 1] * (best.lengths[..., None] > 0), best.scores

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
        rules = self._controls.rules(options).replace(logprobs=logprobs)
        batch = self._own_rows(len(source) * options.samples)
        decoder: Any = self._policy.choose(options, rules, batch).decoder
        if options.temperature:
            decoder = decoder.with_sampling(Sampling(*options.sampling))
        request = _request(
            source, prefix, length, options.max_new_tokens or length, jnp.uint32(seed)
        )
        final = run_to_the_end(decoder, request, length)
        scores = jnp.zeros(len(final.tokens)) if is_certain else final.measures.sum(-1)
        scores = scores.reshape(len(source), -1)
        tokens = final.tokens[:, 1 : length + 1].reshape(*scores.shape, length)
        return rows.take(tokens, scores.argsort(-1)), jnp.sort(scores, -1)

    def _own_rows(self, batch: int) -> int:
        """Those that one copy of the model gets."""
        return -(-batch // self._replicas)


def _read_behind_barrier(*arguments: Any) -> Any:
    """The barrier keeps XLA from folding a draft that is a constant."""
    return jax.lax.optimization_barrier(read_constants(*arguments))


def _request(
    source: Array, prefix: Array, length: int, new_tokens: int, seed: Array
) -> BatchInputs:
    """T5X pads with 0, and fills a batch with empty rows."""
    source_length = jnp.where(source > 0, jnp.arange(1, source.shape[1] + 1), 0).max(-1)
    forced = rows.leading(prefix[:, 1:] > 0)
    prefix = jnp.where(rows.first(forced + 1, prefix.shape[1]), prefix, 0)
    limits = jnp.where(source_length > 0, jnp.minimum(new_tokens, length - forced), 0)
    inputs = Inputs(source, source_length, prefix, forced + 1)
    return BatchInputs(inputs, limits, seed, jnp.arange(len(source)))
