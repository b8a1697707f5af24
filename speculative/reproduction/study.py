"""The measurements behind the tables and figures."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from speculative.engine.request import Prompt
from speculative.evaluation import provenance, tasks
from speculative.evaluation.run_folder import Json
from speculative.evaluation.schema import Schema, amount, count, positive
from speculative.generator import Generator
from speculative.options import Options
from speculative.profiling import intervals, timing
from speculative.profiling.intervals import Estimate
from speculative.profiling.measures import in_turn, measure_costs, measure_encoders
from speculative.reproduction import setting
from speculative.reproduction.figures import TRACE
from speculative.reproduction.items import Need
from speculative.reproduction.ledger import Ledger
from speculative.reproduction.materials import Materials
from speculative.reproduction.setting import DIALOG, LENIENCES, METHODS, TEMPERATURES

_PROMPTS_IN_A_PIECE = 16
_PLAIN = "plain"

# For one prompt and temperature: the sums of Σ min(p, q) by draft and lenience, and their terms.
Overlaps = tuple[list[list[float]], int]


class Alphas(NamedTuple):
    estimates: dict[tuple[str, float], Estimate]  # By draft and lenience.
    tokens: int


class Speeds(NamedTuple):
    speedups: dict[str, Estimate]  # By draft or method.
    tokens_per_call: dict[str, Estimate]  # Only for methods.
    inputs: int


class Study:
    """Each measurement is made once, however many tables show it."""

    def __init__(self, materials: Materials, ledger: Ledger) -> None:
        self.scale, self._materials, self._ledger = materials.scale, materials, ledger
        self.alphas = functools.cache(self._alphas)
        self.speeds = functools.cache(self._speeds)
        self.methods = functools.cache(self._methods)
        self.costs = functools.cache(self._costs)
        self.trace = functools.cache(self._trace)

    def _alphas(self, task: str) -> list[Alphas]:
        """By temperature. One decode at each serves every draft and lenience."""
        need, wanted = Need("alpha", task), self.scale.alpha_tokens
        prompts, drafts = self._materials.prompts(task), self.scale.measured_drafts(task)
        overlaps: Schema = (((amount,) * len(LENIENCES),) * len(drafts), count)
        # The chat models are no setting of the folder, so they tell its pieces apart.
        models = f" {self.scale.chat_target} {list(drafts.values())}" if task == DIALOG else ""
        rows: list[Sequence[Overlaps]] = []
        tokens = np.zeros(len(TEMPERATURES), int)
        for first in range(0, len(prompts), _PROMPTS_IN_A_PIECE):
            piece, before = prompts[first : first + _PROMPTS_IN_A_PIECE], tokens.min()
            expected = ((overlaps,) * len(TEMPERATURES),) * len(piece)
            measure = functools.partial(self._measure_overlaps, task, piece)
            rows += self._ledger.recall(need, f"{first}{models}", expected, measure)
            tokens = np.sum([[positions for _, positions in row] for row in rows], axis=0)
            done = (min(tokens.min(), wanted) - before) / wanted
            self._ledger.advance(need, len(piece) / len(prompts) if task == DIALOG else done)
            if tokens.min() >= wanted:
                break

        def at(temperature: int) -> Alphas:
            column = [row[temperature] for row in rows]
            estimates = {
                (draft, lenience): intervals.estimate(
                    [(sums[i][j], positions) for sums, positions in column], intervals.ratio
                )
                for i, draft in enumerate(drafts)
                for j, lenience in enumerate(LENIENCES)
            }
            return Alphas(estimates, int(tokens[temperature]))

        return [at(temperature) for temperature in TEMPERATURES]

    def _measure_overlaps(self, task: str, prompts: list[Prompt]) -> list[Sequence[Overlaps]]:
        """By prompt, then temperature."""
        meter, samplings = self._materials.meter(task), [_options(task, t) for t in TEMPERATURES]
        rows: list[Sequence[Overlaps]] = []
        for batch in in_turn(prompts):
            found = meter.measure(batch, samplings, LENIENCES)
            columns = (zip(sums.tolist(), n.tolist(), strict=True) for sums, n in found)
            rows += zip(*columns, strict=True)
        return rows

    def _speeds(self, task: str, temperature: int) -> Speeds:
        """Algorithm 1 with each draft, at the paper's γ."""
        drafts = self.scale.drafts_of(task)
        settings = {
            row["draft"]: _options(task, temperature, gamma=int(row["gamma"]))
            for row in setting.published("table2")
            if (row["task"], int(row["temperature"])) == (task, temperature)
            and row["draft"] in drafts
        }
        return self._race(Need("speed", task, temperature), drafts, settings, counts_calls=False)

    def _methods(self, temperature: int) -> Speeds:
        drafts = {name: self.scale.draft_for(method) for name, method in METHODS.items()}
        settings = {
            name: _options("EnDe", temperature, method.gamma, method.verifier, method.draft_nodes)
            for name, method in METHODS.items()
            if temperature in method.temperatures
        }
        return self._race(Need("methods", "EnDe", temperature), drafts, settings, counts_calls=True)

    def _race(
        self,
        need: Need,
        drafts: Mapping[str, str],
        settings: Mapping[str, Options],
        counts_calls: bool,
    ) -> Speeds:
        """Times each of the settings, with the draft of its name, against plain decoding."""
        logged = ("tokens", "seconds", "calls") if counts_calls else ("tokens", "seconds")

        def measure(prompt: Prompt) -> dict[str, list[float]]:
            generators = self._materials.load(need.task, drafts)
            ways = {_PLAIN: (_first(generators), _options(need.task, need.temperature))}
            ways |= {name: (generators[name], options) for name, options in settings.items()}
            timings = timing.time_in_turn(ways, [prompt])
            return {name: [getattr(found, f) for f in logged] for name, found in timings.items()}

        size = self.scale.sentences if need.task == "EnDe" else self.scale.articles
        prompts, rows = self._materials.prompts(need.task)[:size], []
        expected: Schema = dict.fromkeys([_PLAIN, *settings], (positive,) * len(logged))
        for prompt in prompts:
            piece = f"{prompt.index} {provenance.device_name()}"
            rows.append(
                self._ledger.recall(need, piece, expected, functools.partial(measure, prompt))
            )
            self._ledger.advance(need, 1 / len(prompts))

        speedups, tokens_per_call = {}, {}
        for name in settings:
            pairs = [row[name][:2] + row[_PLAIN][:2] for row in rows]
            speedups[name] = intervals.estimate(pairs, intervals.speedup)
            if counts_calls:
                counts = [(tokens, calls) for tokens, _, calls in (row[name] for row in rows)]
                tokens_per_call[name] = intervals.estimate(counts, intervals.ratio)
        return Speeds(speedups, tokens_per_call, len(rows))

    def _costs(self, task: str) -> dict[str, Json]:
        """By draft, for an input of middling length: the parts of a block, encoders and calls."""

        def measure() -> dict[str, Json]:
            prompts = sorted(self._materials.prompts(task), key=lambda prompt: len(prompt.tokens))
            return {
                draft: _measure_parts(task, generator, [prompts[len(prompts) // 2]])
                for draft, generator in self._materials.generators(task).items()
            }

        need, expected = Need("costs", task), dict.fromkeys(self.scale.drafts_of(task), _PARTS)
        found = self._ledger.recall(need, provenance.device_name(), expected, measure)
        self._ledger.advance(need, 1)
        return found

    def _trace(self) -> Json:
        """A prompt, and the lines of its sampled continuation."""
        need = Need("trace", "lm1b", temperature=1)

        def measure() -> Json:
            generator = _first(self._materials.generators(need.task))
            prompt = self._materials.prompts(need.task)[0]
            options = _options(need.task, need.temperature, setting.FIGURE_1_GAMMA)
            options = dataclasses.replace(options, max_new_tokens=setting.FIGURE_1_TOKENS)
            ((_, (result,)),) = generator.results([prompt], options)
            return {
                "prompt": generator.to_text(prompt.tokens),
                "lines": list(result.blocks.lines()),
            }

        found = self._ledger.recall(need, 0, TRACE, measure)
        self._ledger.advance(need, 1)
        return found


def _is_calls(value: object) -> bool:
    return isinstance(value, int) and 0 < value <= max(
        t.max_new_tokens or 0 for t in tasks.TASKS.values()
    )


_PARTS: Schema = {
    "step": positive,
    "c": amount,
    "v": {str(gamma): positive for gamma in setting.TABLE_2_GAMMAS},
    "encoders": (amount, amount),
    **{f"gamma {g}": {"calls": _is_calls, "tokens": count} for g in setting.FIGURE_5_GAMMAS},
}


def _measure_parts(task: str, generator: Generator, prompts: Sequence[Prompt]) -> Json:
    costs = measure_costs(generator, prompts, _options(task, 0), setting.TABLE_2_GAMMAS)
    found = {
        "step": costs.seconds,
        "c": costs.c,
        "v": {str(gamma): v for gamma, v in costs.v.items()},
        "encoders": measure_encoders(generator, prompts),
    }
    for gamma in setting.FIGURE_5_GAMMAS:
        run = timing.time_once(generator, prompts, _options(task, 0, gamma))
        found[f"gamma {gamma}"] = {"calls": run.calls, "tokens": run.tokens}
    return found


def _options(
    task: str, temperature: int, gamma: int | str = 0, verifier: str = "token", draft_nodes: int = 0
) -> Options:
    """By default the paper's own method: a chain of draft tokens, verified by Algorithm 1.

    A checkpoint's generation config is never read, so the settings are the paper's alone.
    """
    if task == DIALOG:
        limit: int | None = setting.DIALOG_TOKENS
    else:
        limit = tasks.TASKS[setting.TASKS[task]].max_new_tokens
    return Options(
        temperature=temperature, gamma=gamma, verifier=verifier, draft_nodes=draft_nodes,
        max_new_tokens=limit,
    )  # fmt: skip


def _first(generators: Mapping[str, Generator]) -> Generator:
    return next(iter(generators.values()))
