"""The measurements behind the tables and figures.

Each measurement is made in pieces. A finished piece is logged, and never measured again.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import pydantic

from speculative.engine.request import Prompt
from speculative.evaluation import tasks
from speculative.io import progress
from speculative.options import Options
from speculative.profiling import benchmark, intervals
from speculative.profiling.alpha import Overlap, measure_overlaps
from speculative.profiling.intervals import Estimate
from speculative.profiling.measures import measure_costs, measure_prefills
from speculative.reproduction import setting
from speculative.reproduction.loader import Loader
from speculative.reproduction.setting import (
    DIALOG,
    LENIENCES,
    LOG,
    TASKS,
    TEMPERATURES,
    Measurement,
    Method,
)
from speculative.runs import provenance
from speculative.runs.resuming import Count, Json, NonNegative, Positive, validate
from speculative.runs.run_folder import RunFolder

T = TypeVar("T")

_PROMPTS_PER_PIECE = 16
_FINGERPRINT_DIGITS = 16
_PLAIN = "plain"


class StoredTrace(pydantic.BaseModel):
    """Figure 1's data: a prompt, and a `traces.Line` for each call of the target."""

    prompt: str
    lines: list[list[tuple[Literal["accepted", "rejected", "own"], str]]]


class LoggedPiece(pydantic.BaseModel):
    key: str
    value: object


class Speed(NamedTuple):
    speedup: Estimate
    tokens_per_call: Estimate | None
    inputs: int


class Experiments:
    """Measures what the tables and figures ask for. Tasks and drafts have the paper's names."""

    def __init__(
        self, loader: Loader, folder: RunFolder, records: list[Json], planned: set[Measurement]
    ) -> None:
        self.scale = loader.scale
        self._loader = loader
        self._folder = folder
        self._log = {record["key"]: record["value"] for record in records}
        # A log key holds its data's fingerprint, so that changed data is measured again.
        self._fingerprints = {m.task: loader.dataset(m.task).fingerprint for m in sorted(planned)}
        self._time_left = progress.TimeLeft(sum(measurement.work for measurement in planned))
        self._overlaps = functools.cache(self._measure_overlaps)
        self.speeds = functools.cache(self._measure_speeds)
        self.costs = functools.cache(self._measure_costs)
        self.trace = functools.cache(self._measure_trace)

    def alpha(
        self, task: str, draft: str, temperature: int, lenience: float = 1
    ) -> tuple[Estimate, int]:
        """α, and the number of tokens that it was measured on."""
        i = list(self.scale.drafts_with_ngrams(task)).index(draft)
        j = LENIENCES.index(lenience)
        overlaps = (row[temperature] for row in self._overlaps(task))
        rows = [(sums[i][j], positions) for sums, positions in overlaps]
        return intervals.estimate(rows, intervals.ratio), sum(positions for _, positions in rows)

    def _measure_overlaps(self, task: str) -> list[Sequence[Overlap]]:
        """Overlaps by prompt, then by temperature. One decode serves all drafts and leniences."""
        prompts = self._loader.prompts(task)
        drafts = self.scale.drafts_with_ngrams(task)
        generators = functools.cache(lambda: self._loader.generators_with_ngrams(task))
        sums = _list_of(len(drafts), _list_of(len(LENIENCES), NonNegative))
        row_schema = _list_of(len(TEMPERATURES), tuple[sums, Count])  # type: ignore[valid-type]
        # The chat models are not run.json's settings, so they are part of the key.
        models = f" {self.scale.chat_target} {list(drafts.values())}" if task == DIALOG else ""
        rows: list[Sequence[Overlap]] = []

        def measure(piece: list[Prompt]) -> list[Sequence[Overlap]]:
            samplings = (_options(task, temperature) for temperature in TEMPERATURES)
            batches = (measure_overlaps(generators(), piece, o, LENIENCES) for o in samplings)
            return list(zip(*map(itertools.chain.from_iterable, batches), strict=True))

        def fraction_done(rows: list[Sequence[Overlap]]) -> float:
            """The measurement ends when each temperature has its tokens, or no prompt is left."""
            tokens = (sum(row[t][1] for row in rows) for t in TEMPERATURES)
            return min(1, max(min(tokens) / self.scale.alpha_tokens, len(rows) / len(prompts)))

        while fraction_done(rows) < 1:
            piece = prompts[len(rows) : len(rows) + _PROMPTS_PER_PIECE]
            rows += self._logged(
                Measurement("alpha", task),
                f"{len(rows)}{models}",
                _list_of(len(piece), row_schema),
                functools.partial(measure, piece),
                share=lambda new: fraction_done(rows + new) - fraction_done(rows),  # noqa: B023
            )
        return rows

    def methods(self, temperature: int) -> list[tuple[str, Method, Speed]]:
        """Each draft is timed in pieces of its own, so that a later run can add another."""
        measurement = Measurement("methods", "EnDe", temperature)
        groups = {}  # The methods, by the suffix of their log keys.
        for draft in self.scale.drafts_beyond:
            methods = self._loader.methods(draft, temperature)
            groups[f" {draft} {list(methods)}"] = methods

        # Earlier releases timed one model and `self` in the same pieces, without adaptive γ.
        key = self._key(measurement, _timing_piece(self._loader.prompts("EnDe")[0]))
        first = self._folder.manifest["settings"]["draft"][0]
        if key in self._log and self.scale.drafts_beyond == [first, "self"]:
            groups = {"": functools.reduce(operator.or_, groups.values())}
            del groups[""]["adaptive γ"]
        return [
            (name, methods[name], speed)
            for suffix, methods in groups.items()
            for name, speed in self._time(measurement, methods, suffix, 1 / len(groups)).items()
        ]

    def _measure_speeds(self, task: str, temperature: int) -> dict[str, Speed]:
        methods = self.scale.table_2_methods(task, temperature)
        return self._time(Measurement("speed", task, temperature), methods)

    def _time(
        self,
        measurement: Measurement,
        methods: dict[str, Method],
        suffix: str = "",
        share: float = 1,
    ) -> dict[str, Speed]:
        """Times each method against plain decoding, at batch size 1."""
        kind, task, temperature = measurement
        fields = ("tokens", "seconds", "calls") if kind == "methods" else ("tokens", "seconds")

        def measure(prompt: Prompt) -> dict[str, list[float]]:
            generators = self._loader.generators(task, [each.draft for each in methods.values()])
            variants = {_PLAIN: (generators[0], _options(task, temperature))}
            for generator, (name, method) in zip(generators, methods.items(), strict=True):
                drafting = method.gamma, method.verifier, method.draft_nodes
                variants[name] = generator, _options(task, temperature, *drafting)
            timings = benchmark.time_interleaved(variants, [prompt])
            return {name: [getattr(run, f) for f in fields] for name, run in timings.items()}

        count = self.scale.sentences if task == "EnDe" else self.scale.articles
        prompts = self._loader.prompts(task)[:count]
        schema = _object_of(dict.fromkeys([_PLAIN, *methods], _list_of(len(fields), Positive)))
        rows = []
        for prompt in prompts:
            piece = _timing_piece(prompt) + suffix
            run = functools.partial(measure, prompt)
            rows.append(
                self._logged(measurement, piece, schema, run, lambda _: share / len(prompts))
            )

        def speed(name: str) -> Speed:
            pairs = [row[name][:2] + row[_PLAIN][:2] for row in rows]
            calls = [row[name][::2] for row in rows]  # Tokens and calls.
            per_call = intervals.estimate(calls, intervals.ratio) if "calls" in fields else None
            return Speed(intervals.estimate(pairs, intervals.speedup), per_call, len(rows))

        return {name: speed(name) for name in methods}

    def _measure_costs(self, task: str) -> dict[str, Json]:
        """For each draft, the time of each part and the number of calls, on a median input."""
        drafts = self.scale.drafts_of(task)

        def measure() -> dict[str, Json]:
            prompts = sorted(self._loader.prompts(task), key=lambda prompt: len(prompt.tokens))
            median = [prompts[len(prompts) // 2]]
            found = {}
            for draft, generator in zip(drafts, self._loader.generators(task), strict=True):
                costs = measure_costs(generator, median, _options(task, 0), setting.TABLE_2_GAMMAS)
                found[draft] = {
                    "step": costs.seconds,
                    "c": costs.c,
                    "block": costs.block,
                    "v": {str(gamma): v for gamma, v in costs.v.items()},
                    "encoders": measure_prefills(generator, median),
                }
                for gamma in setting.FIGURE_5_GAMMAS:
                    run = benchmark.time_once(generator, median, _options(task, 0, gamma))
                    found[draft][f"gamma {gamma}"] = {"calls": run.calls, "tokens": run.tokens}
            return found

        calls = pydantic.conint(strict=True, gt=0, le=_options(task, 0).max_new_tokens)
        decode = _object_of({"calls": calls, "tokens": Count})
        parts = {
            "step": Positive,
            "c": NonNegative,
            "v": _object_of({str(gamma): Positive for gamma in setting.TABLE_2_GAMMAS}),
            "encoders": tuple[NonNegative, NonNegative],
            **{f"gamma {gamma}": decode for gamma in setting.FIGURE_5_GAMMAS},
        }
        parts["block"] = NonNegative, 0.0  # Earlier releases logged none.
        schema = _object_of(dict.fromkeys(drafts, _object_of(parts)))
        return self._logged(Measurement("costs", task), provenance.device_name(), schema, measure)

    def _measure_trace(self) -> Json:
        """A prompt, and the lines of its sampled continuation."""

        def measure() -> Json:
            generator = self._loader.generators("lm1b")[0]
            prompt = self._loader.prompts("lm1b")[0]
            options = _options("lm1b", 1, setting.FIGURE_1_GAMMA)
            options = dataclasses.replace(options, max_new_tokens=setting.FIGURE_1_TOKENS)
            ((_, (result,)),) = generator.results([prompt], options)
            return {"prompt": generator.to_text(prompt.tokens), "lines": [*result.blocks.lines()]}

        return self._logged(Measurement("trace", "lm1b", 1), "0", StoredTrace, measure)

    def _logged(
        self,
        measurement: Measurement,
        piece: str,
        schema: Any,
        measure: Callable[[], T],
        share: Callable[[T], float] = lambda _: 1,
    ) -> T:
        """The piece's value from the log, or else from `measure`.

        `share` gives the fraction of the whole measurement that this value completes.
        """
        key = self._key(measurement, piece)
        kind, task, _ = measurement
        if is_new := key not in self._log:
            self._log[key] = measure()
            self._folder.append([{"key": key, "value": self._log[key]}])
        else:
            validate(f"The line for {key!r} in {self._folder.folder}/{LOG}", self._log[key], schema)
        self._time_left.advance(f"{kind}, {task}", share(self._log[key]) * measurement.work, is_new)
        return self._log[key]

    def _key(self, measurement: Measurement, piece: str) -> str:
        kind, task, temperature = measurement
        data = self._fingerprints[task][:_FINGERPRINT_DIGITS]
        return f"{kind} {task} {temperature} {data} {piece}"


def _timing_piece(prompt: Prompt) -> str:
    return f"{prompt.index} {provenance.device_name()}"


def _list_of(length: int, item: Any) -> Any:
    return pydantic.conlist(item, min_length=length, max_length=length)


def _object_of(fields: Mapping[str, Any]) -> Any:
    return pydantic.create_model("Stored", **fields)


def _options(
    task: str, temperature: int, gamma: int | str = 0, verifier: str = "token", draft_nodes: int = 0
) -> Options:
    """Only the paper's settings apply: a checkpoint's generation config is never read."""
    limit = tasks.TASKS[TASKS[task]].max_new_tokens if task in TASKS else setting.DIALOG_TOKENS
    return Options(
        temperature=temperature, gamma=gamma, verifier=verifier, draft_nodes=draft_nodes,
        max_new_tokens=limit,
    )  # fmt: skip
