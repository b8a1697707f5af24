"""95% confidence intervals, by the expanded percentile bootstrap (Hesterberg, 2015)."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

MIN_SAMPLES = 10  # Resampling fewer gives intervals that are far too narrow.
_RESAMPLES = 1000  # As in sacreBLEU.
_TAIL = 0.025


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # None with fewer than MIN_SAMPLES.

    def as_json(self, name: str) -> dict[str, object]:
        return {name: self.value, f"{name}_interval": self.interval and list(self.interval)}

    def as_columns(self, name: str) -> dict[str, float | None]:
        low, high = self.interval or (None, None)
        return {name: self.value, f"{name}_low": low, f"{name}_high": high}

    def __format__(self, spec: str) -> str:
        ends = "–".join(format(end, spec) for end in self.interval or ())
        return format(self.value, spec) + (f" ({ends})" if ends else "")


def resamples(size: int, count: int = _RESAMPLES) -> Iterator[np.ndarray]:
    """Indices drawn with replacement, the same in every run. Yields none below MIN_SAMPLES."""
    random = np.random.default_rng(0)
    return (random.integers(size, size=size) for _ in range(count if size >= MIN_SAMPLES else 0))


def from_resampled(value: float, resampled: Sequence[float], size: int) -> Estimate:
    """The estimate with its interval. `size` is the number of rows in each resample.

    Plain percentiles cover only about 90% with ten rows, so the interval is widened to match
    Student's t.
    """
    if not resampled:
        return Estimate(float(value), None)
    from scipy import special

    tail = special.ndtr(np.sqrt(size / (size - 1)) * special.stdtrit(size - 1, _TAIL))
    low, high = np.quantile(resampled, (tail, 1 - tail))
    return Estimate(float(value), (float(low), float(high)))


def estimate(rows: ArrayLike, statistic: Callable[..., float]) -> Estimate:
    """A statistic of the columns' sums, and its interval from resampling the rows."""
    table = np.asarray(rows, float)
    resampled = [statistic(*table[drawn].sum(0)) for drawn in resamples(len(table))]
    return from_resampled(statistic(*table.sum(0)), resampled, len(table))


def difference(rows: ArrayLike, baseline: ArrayLike, statistic: Callable[..., float]) -> Estimate:
    """The statistic of `rows` minus that of `baseline`.

    Rows with the same index are resampled together, so that the noise they share cancels.
    """
    width = np.shape(rows)[1]
    pairs = np.hstack([np.asarray(rows), np.asarray(baseline)])
    return estimate(pairs, lambda *sums: statistic(*sums[:width]) - statistic(*sums[width:]))


def mean(values: ArrayLike) -> Estimate:
    column = np.asarray(values, float)
    return estimate(np.column_stack([column, np.ones_like(column)]), ratio)


def ratio(total: float, count: float) -> float:
    return total / count if count else 0.0


def speedup(tokens: float, seconds: float, plain_tokens: float, plain_seconds: float) -> float:
    """A ratio of throughputs, because two sampled outputs can differ in length."""
    return tokens / seconds / (plain_tokens / plain_seconds)
