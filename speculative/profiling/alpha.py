"""Measures the acceptance rate α: the mean of Σ min(p, q) along the target's own output."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from speculative.decoding import loop
from speculative.decoding.acceptance import OverlapDecoder
from speculative.decoding.rules import Rules
from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.io import progress
from speculative.options import Options
from speculative.policy.controller import Controller
from speculative.profiling import intervals
from speculative.profiling.measures import single_sequence

ALPHA_TOKENS = 10_000  # As in the paper.
_BATCH_SIZE = 16
_LONG_PROMPT = 256  # Tokens. Longer prompts halve the batch size.
_LENGTH_MARGIN = 2  # A new sample may be longer than every earlier one.

# For one prompt: Σ min(p, q) summed over its output, by drafter and lenience, and the number of
# positions in each sum.
Overlap = tuple[list[list[float]], int]


def measure_overlaps(
    generators: Sequence[Generator],
    prompts: Sequence[Prompt],
    options: Options,
    leniences: Sequence[float],
) -> Iterator[list[Overlap]]:
    """Scores every generator's drafter along one decode of their shared target, batch by batch.

    Batches keep the prompts' order, so that stopping early does not favour long prompts.
    """
    drafters = tuple(each.drafter for each in generators if each.drafter is not None)
    target = generators[0].target.keeping_states_for(drafters)

    def control(options: Options, rules: Rules, work: object) -> Controller:
        plain = loop.Decoder(target, None, rules, gamma=0)
        return Controller(OverlapDecoder(plain, drafters, np.float32(leniences)))  # type: ignore[arg-type]

    size = _BATCH_SIZE // (2 if any(len(each.tokens) > _LONG_PROMPT for each in prompts) else 1)
    options = single_sequence(options, batch_size=size, lenience=1.0, verifier=None, logprobs=False)
    for first in range(0, len(prompts), size):
        requests = generators[0].scheduler(control).run(prompts[first : first + size], options)
        # The last token before the length limit is never drafted.
        rows = [r.completions[0].token_stats[: r.limit - 1] for r in requests]  # type: ignore[index]
        yield [(row.sum(0).tolist(), len(row)) for row in rows]


def estimate_alpha(
    generator: Generator, prompts: Sequence[Prompt], options: Options, longest_output: int
) -> tuple[intervals.Estimate, int]:
    """α, and the number of target tokens that it was measured on."""
    (rows,) = alpha_rows([generator], prompts, options, longest_output)
    return intervals.estimate(rows, intervals.ratio), sum(positions for _, positions in rows)


def alpha_rows(
    generators: Sequence[Generator],
    prompts: Sequence[Prompt],
    options: Options,
    longest_output: int,
) -> list[list[tuple[float, int]]]:
    """By generator, then by prompt: Σ min(p, q) over one output, and the number of positions.

    `OverlapDecoder`'s buffers cannot grow, so they are sized from the longest output seen, and not
    from a length limit that may be huge.
    """
    limit = max(_LENGTH_MARGIN * longest_output, options.min_new_tokens)
    prompts = [p._replace(default_limit=min(p.limit(options), limit)) for p in prompts]
    options = dataclasses.replace(options, max_new_tokens=None)
    rows: list[Overlap] = []
    tokens = 0
    with progress.bar("Measuring α", ALPHA_TOKENS) as advance:
        for batch in measure_overlaps(generators, prompts, options, [options.lenience]):
            rows += batch
            advance(added := sum(positions for _, positions in batch))
            tokens += added
            if tokens >= ALPHA_TOKENS and len(rows) >= intervals.MIN_SAMPLES:
                break
    return [[(sums[i][0], positions) for sums, positions in rows] for i in range(len(generators))]
