"""The acceptance rate α of one draft, with its interval."""

import dataclasses
from collections.abc import Sequence

from speculative import progress
from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.options import Options
from speculative.profiling import intervals
from speculative.profiling.measures import ALPHA_TOKENS, AlphaMeter, in_turn

_LENGTH_MARGIN = 2  # A fresh sample may be longer than any that was seen.


def estimate_alpha(
    generator: Generator, prompts: Sequence[Prompt], options: Options, longest: int
) -> tuple[intervals.Estimate, int]:
    """α, and the number of the target's tokens that it is the mean over.

    The measuring loop's buffers cannot grow, so they are sized from the `longest` output seen,
    and not from a length limit that may be huge.
    """
    most = max(_LENGTH_MARGIN * longest, options.min_new_tokens)
    prompts = [p._replace(default_limit=min(p.limit(options), most)) for p in prompts]
    options = dataclasses.replace(options, max_new_tokens=None)
    meter, rows, tokens = AlphaMeter([generator]), [], 0
    with progress.bar("Measuring α", ALPHA_TOKENS) as advance:
        for batch in in_turn(prompts):
            ((sums, positions),) = meter.measure(batch, [options], [options.lenience])
            rows += list(zip(sums[:, 0, 0], positions, strict=True))
            tokens += int(positions.sum())
            advance(int(positions.sum()))
            if tokens >= ALPHA_TOKENS and len(rows) >= intervals.FEWEST_SAMPLES:
                break
    return intervals.estimate(rows, intervals.ratio), tokens
