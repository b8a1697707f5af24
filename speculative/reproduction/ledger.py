"""Measurements are made in pieces. Each is logged when it is done, and never repeated."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from speculative import progress
from speculative.evaluation import schema
from speculative.evaluation.run_folder import Json, RunFolder, damaged
from speculative.evaluation.schema import Schema
from speculative.reproduction.items import Need

T = TypeVar("T")

LOG = "measurements.jsonl"
RECORD: Schema = {"key": str, "value": object}

# Rough shares of the laptop scale's time, for the estimate of what is left.
_WORK = {
    "alpha": {"EnDe": 15, "CNNDM": 60, "lm1b": 6, "dialog": 25},
    "speed": {"EnDe": 5, "CNNDM": 6},
    "methods": {"EnDe": 7},
}
_LITTLE_WORK = 2
_FINGERPRINT_DIGITS = 16


class Ledger:
    def __init__(
        self,
        folder: RunFolder,
        records: Iterable[Json],
        needs: Iterable[Need],
        fingerprints: Mapping[str, str],
    ) -> None:
        """`fingerprints` are of each task's data, so that other data is measured anew."""
        self._folder, self._fingerprints = folder, fingerprints
        self._known = {record["key"]: record["value"] for record in records}
        self._clock = progress.TimeLeft(sum(map(_work, set(needs))))
        self._last_was_measured = False

    def recall(self, need: Need, piece: object, expected: Schema, measure: Callable[[], T]) -> T:
        """The piece's value, from the log if it is there."""
        data = self._fingerprints[need.task][:_FINGERPRINT_DIGITS]
        key = " ".join(map(str, (*need, data, piece)))
        self._last_was_measured = key not in self._known
        if self._last_was_measured:
            self._known[key] = measure()
            self._folder.append([{"key": key, "value": self._known[key]}])
        elif not schema.fits(self._known[key], expected):
            raise damaged(f"The line for {key!r} in {self._folder.folder}/{LOG}")
        return self._known[key]

    def advance(self, need: Need, share: float) -> None:
        """Counts the last piece as that share of its measurement."""
        label = f"{need.kind}, {need.task}"
        self._clock.advance(label, share * _work(need), self._last_was_measured)


def _work(need: Need) -> float:
    return _WORK.get(need.kind, {}).get(need.task, _LITTLE_WORK)
