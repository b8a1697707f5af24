"""The figures of speed and acceptance in metrics.json, from lines of predictions.jsonl."""

import collections
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from speculative import theory
from speculative.options import MAX_GAMMA
from speculative.profiling import intervals
from speculative.runs.resuming import Json
from speculative.traces import Block


def block_counts(blocks: Sequence[Block]) -> Json:
    """A prediction's acceptance counts, from its blocks. Beam search has no blocks."""
    if not blocks:
        return {}
    return {
        "accepted_lengths": [len(block.accepted) + (block.own is not None) for block in blocks],
        "accepted_by_position": _counts_by_position([len(block.accepted) for block in blocks]),
        "reached_by_position": _counts_by_position(
            [len(block.accepted) + (block.rejected is not None) for block in blocks]
        ),
    }


def totals(records: Sequence[Json]) -> Json:
    return {
        **intervals.estimate(_calls(records), intervals.ratio).as_json("tokens_per_call"),
        "identical": sum(record["identical"] for record in records) / len(records),
        "examples": len(records),
    }


def speed(records: Sequence[Json], batch_size: int) -> Json:
    """The speed-up in total throughput. Whole batches are resampled, as they are timed whole."""
    return intervals.estimate(_by_batch(records, batch_size), intervals.speedup).as_json("speedup")


def spec_bench_speed(records: Sequence[Json]) -> Json:
    """As in Spec-Bench's speed.py: a ratio of mean speeds, in which all questions weigh alike."""
    speeds = _speeds(records)
    drafted, plain = speeds.mean(0).tolist()
    return {
        **intervals.estimate(_calls(records), intervals.ratio).as_json("mean_accepted_tokens"),
        **intervals.estimate(speeds, intervals.ratio).as_json("speedup"),
        "tokens_per_second": drafted,
        "plain_tokens_per_second": plain,
    }


def differences(
    records: Sequence[Json], first: Sequence[Json], batch_size: int, is_spec_bench: bool
) -> Json:
    """A draft's figures minus those of the first draft, on the same examples."""
    calls = intervals.difference(_calls(records), _calls(first), intervals.ratio)
    if is_spec_bench:
        speedup = intervals.difference(_speeds(records), _speeds(first), intervals.ratio)
    else:
        batches = _by_batch(records, batch_size)
        baseline = _by_batch(first, batch_size)
        speedup = intervals.difference(batches, baseline, intervals.speedup)
    return calls.as_json("tokens_per_call_difference") | speedup.as_json("speedup_difference")


def expectation(alpha: float, c: float, block_cost: float, gamma: int | str) -> Json:
    """c and the expected speed-up by the paper's formula, at the best γ if `gamma` is `auto`.

    The drafter's cost for a whole block is divided among the block's tokens.
    """
    gammas = np.arange(1, MAX_GAMMA + 1) if gamma == "auto" else np.array([gamma])
    costs = c + block_cost / gammas
    speedups = np.asarray(theory.speedup(alpha, gammas, costs))
    best = speedups.argmax()
    plain = 1.0 if gamma == "auto" else 0.0  # `auto` may also choose not to draft.
    return {"c": float(costs[best]), "expected_speedup": max(plain, float(speedups[best]))}


def acceptance(records: Sequence[Json]) -> Json:
    """The acceptance figures. They are null if any record lacks its `block_counts`.

    Beam search and earlier releases record none.
    """
    names = "accepted_lengths", "accepted_by_position", "reached_by_position"
    if not all(name in record for record in records for name in names):
        return dict.fromkeys(("acceptance_by_position", *names[::2]))
    lengths, accepted, reached = ([record[name] for record in records] for name in names)
    calls = collections.Counter(itertools.chain(*lengths))
    pairs = itertools.zip_longest(_column_sums(accepted), _column_sums(reached), fillvalue=0)
    return {
        "acceptance_by_position": [intervals.ratio(*pair) for pair in pairs],
        "reached_by_position": _column_sums(reached),
        "accepted_lengths": {str(length): calls[length] for length in sorted(calls)},
    }


def _counts_by_position(lengths: Sequence[int]) -> list[int]:
    """How many of the lengths are at least 1, at least 2, and so on."""
    return [sum(length > position for length in lengths) for position in range(max(lengths))]


def _column_sums(rows: Sequence[Sequence[int]]) -> list[int]:
    return [sum(column) for column in itertools.zip_longest(*rows, fillvalue=0)]


def _calls(records: Sequence[Json]) -> list[tuple[int, int]]:
    """Each example's tokens and calls of the target."""
    return [(len(record["tokens"]), record["target_calls"]) for record in records]


def _by_batch(records: Sequence[Json], batch_size: int) -> list[np.ndarray]:
    batches = itertools.groupby(records, lambda record: record["index"] // batch_size)
    return [_times(batch).sum(0) for _, batch in batches]


def _speeds(records: Sequence[Json]) -> np.ndarray:
    """Each example's tokens a second, with the draft and plainly."""
    times = _times(records)
    return times[:, ::2] / times[:, 1::2]


def _times(records: Iterable[Json]) -> np.ndarray:
    return np.array(
        [(len(r["tokens"]), r["seconds"], r["plain_length"], r["plain_seconds"]) for r in records]
    )
