"""Decodes a dataset plainly and with each draft, a batch at a time, and computes metrics.json."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import pydantic

from speculative.drafters.registry import Draft, draft_configs
from speculative.engine.request import Prompt
from speculative.errors import Error, logger
from speculative.evaluation import figures, spec_bench
from speculative.evaluation.metrics import Metric
from speculative.evaluation.tasks import Dataset
from speculative.generator import Generator, load_generators
from speculative.io import progress
from speculative.loading.target import Target
from speculative.options import LoadOptions, Options
from speculative.profiling import intervals
from speculative.profiling.alpha import alpha_rows
from speculative.profiling.benchmark import warm
from speculative.profiling.measures import measure_costs
from speculative.results import Result
from speculative.runs import provenance
from speculative.runs.draft_names import with_names
from speculative.runs.resuming import Count, Json, NonNegative, Positive
from speculative.runs.run_folder import RunFolder

Turn = tuple[Prompt, Result]
TurnsByExample = dict[int, list[Turn]]  # By the example's index.

# Fields that a line of predictions.jsonl holds only once, however many drafts there are.
_EXAMPLE_FIELDS = ("line", "group", "kept", "reference", "references", "input_tokens")
_RUN_FIELDS = ("versions", "hardware", "models", "drafts")  # At the top of metrics.json.


class Prediction(pydantic.BaseModel):
    """The fields of a line of predictions.jsonl that a resumed run reads."""

    index: Count
    text: str
    tokens: list = pydantic.Field(min_length=1)
    target_calls: Positive
    seconds: Positive
    identical: pydantic.StrictBool
    plain_length: Positive
    plain_seconds: Positive
    accepted_lengths: list[Count] = []
    accepted_by_position: list[Count] = []
    reached_by_position: list[Count] = []
    other_drafts: "list[Prediction]" = []


class DraftMetrics(pydantic.BaseModel):
    """A draft's figures that need loaded models. A finished run reuses them."""

    alpha: NonNegative | None
    alpha_interval: tuple[float, float] | None = None
    alpha_tokens: Count | None
    c: NonNegative | None
    expected_speedup: NonNegative | None
    draft: object = None


class LaterDraftMetrics(DraftMetrics):
    alpha_difference: float | None = None
    alpha_difference_interval: tuple[float, float] | None = None


class StoredMetrics(DraftMetrics):
    """The first draft's figures are also at the top level, where earlier releases had them."""

    versions: dict
    hardware: dict
    drafts: list[LaterDraftMetrics] = []


class Evaluator:
    def __init__(
        self,
        folder: RunFolder,
        dataset: Dataset,
        options: Options,
        drafts: Sequence[Draft],
        records: list[Json],
    ) -> None:
        """`records` are the predictions that the folder already holds."""
        indices = [[each["index"] for each in _by_draft(record)] for record in records]
        if indices != [[index] * len(drafts) for index in range(len(records))]:
            raise Error(f"{folder.folder}/predictions.jsonl was edited; name another output_dir.")
        self._folder = folder
        self._dataset = dataset
        self._options = options
        self._drafts = with_names(drafts)
        self._records = records
        self._prompts = dataset.prompts
        self._batch_size = options.batch_size or 1

    def run(
        self,
        target: Target,
        loading: LoadOptions,
        write_config: Callable[[], None],
        metrics: Sequence[Metric],
    ) -> Json:
        """Logs the missing predictions, and returns the content of metrics.json."""
        folder = self._folder
        drafts = [self._verified_draft(draft, target) for draft in self._drafts]
        missing = len(self._prompts) - len(self._records)
        if not missing and (stored := folder.read_json("metrics.json", StoredMetrics)):
            measured = [stored, *stored.get("drafts", [])[1:]]
            if len(measured) == len(drafts):
                return self._summarize(metrics, measured, stored)

        generators = list(load_generators(target, drafts, loading))
        for number, generator in enumerate(generators):
            if drafts[number] == "auto":
                # One draft serves every batch, so that α and the timings describe it.
                first = generator.first_batch(self._prompts[: self._batch_size], self._options)
                generators[number] = generator.with_draft(first.draft)
                folder.require_models(provenance.of_drafts(generators[number].policy.drafts))
            if len(drafts) == 1 or drafts[number] == "auto":
                folder.update_manifest(draft=generators[number].draft_name)
            logger.info("Draft: %s.", generators[number].draft_name)
        with progress.bar("Decoding", missing) as advance:
            for batch in self._predict(generators, len(self._records)):
                if not self._records:
                    write_config()
                folder.append(batch)
                self._records += batch
                advance(len(batch))
        set_up = {"versions": provenance.versions(), "hardware": provenance.hardware(generators[0])}
        return self._summarize(metrics, self._profile(generators), set_up)

    def _verified_draft(self, draft: Draft, target: Target) -> Draft:
        """Refuses a draft whose files have changed. A run keeps the one that `auto` first chose."""
        if draft == "auto":
            draft = self._folder.manifest.get("draft", draft)
        if not (configs := draft_configs(draft, target)):
            return draft
        self._folder.require_models(provenance.of_drafts(configs))
        return configs[0]

    def _predict(self, generators: Sequence[Generator], done: int) -> Iterator[list[Json]]:
        """The records after the first `done`. Batches are the same wherever a run resumes."""
        size = self._batch_size
        outputs = generators[0].output_processor()
        plain = generators[0], 0
        drafted = [(generator, self._options.gamma) for generator in generators]
        variants = list(dict.fromkeys([plain, *drafted]))  # At γ = 0 the variants are all the same.

        def decode(
            batch: Sequence[Prompt], generator: Generator, gamma: int | str
        ) -> TurnsByExample:
            """In a conversation, each turn's prompt holds this variant's own earlier answers."""
            options = dataclasses.replace(self._options, gamma=gamma)
            turns_so_far: TurnsByExample = {prompt.index: [] for prompt in batch}
            while batch:
                for prompt, results in generator.results(batch, options, outputs):
                    turns_so_far[prompt.index].append((prompt, results[0]))
                batch = list(self._next_prompts(generator, turns_so_far))
            return turns_so_far

        for first in range(done - done % size, len(self._prompts), size):
            batch = self._prompts[first : first + size]
            order = [variants[place] for place in balanced_order(len(variants), first // size)]
            decoded = {
                variant: warm(variant[0], functools.partial(decode, batch, *variant))
                for variant in order
            }
            yield [
                self._line([decoded[each][index] for each in drafted], decoded[plain][index])
                for index in range(max(first, done), first + len(batch))
            ]

    def _line(self, drafted: Sequence[list[Turn]], plain: list[Turn]) -> Json:
        first, *others = (self._record(turns, plain) for turns in drafted)
        others = [{k: v for k, v in each.items() if k not in _EXAMPLE_FIELDS} for each in others]
        return first | ({"other_drafts": others} if others else {})

    def _next_prompts(self, generator: Generator, turns_so_far: TurnsByExample) -> Iterator[Prompt]:
        for index, turns in turns_so_far.items():
            if len(turns) < len((example := self._dataset.examples[index]).turns):
                answers = [result.text for _, result in turns]
                processor = generator.input_processor
                yield spec_bench.next_prompt(example, index, answers, processor, self._options)

    def _record(self, turns: list[Turn], plain_turns: list[Turn]) -> Json:
        prompt = turns[0][0]
        decode = self._dataset.decode
        example = self._dataset.examples[prompt.index]
        results, plain = ([result for _, result in each] for each in (turns, plain_turns))
        whole = _concatenated(results)
        record = {
            "index": prompt.index,
            "line": example.line,
            **({} if example.group is None else {"group": example.group, "kept": example.kept}),
            **whole.to_json(),
            "text": decode(whole.tokens) if decode else whole.text,
            "reference": next(iter(example.references), None),
            **({"references": example.references} if len(example.references) > 1 else {}),
            "input_tokens": prompt.tokens,
            "identical": [r.tokens for r in results] == [r.tokens for r in plain],
            "plain_length": sum(len(result.tokens) for result in plain),
            "plain_seconds": sum(result.seconds for result in plain),
            **figures.block_counts([block for result in results for block in result.blocks]),
        }
        if example.turns:
            record["turns"] = [r.to_json() | {"input_tokens": each.tokens} for each, r in turns]
        return record

    def _profile(self, generators: Sequence[Generator]) -> list[Json]:
        """Measures α, c and the expected speed-up, except for plain decoding and beam search."""
        options = self._options
        prompts = self._prompts
        found: dict[Generator, Json] = {each: {"draft": each.draft_name} for each in generators}
        drafting = [each for each in generators if each.drafter is not None]
        if not drafting or options.gamma == 0 or options.num_beams > 1:
            return list(found.values())
        longest = max(record["plain_length"] for record in self._records)
        overlaps = alpha_rows(drafting, prompts, options, longest)
        for generator, rows in zip(drafting, overlaps, strict=True):
            alpha = intervals.estimate(rows, intervals.ratio)
            costs = measure_costs(generator, prompts[: self._batch_size], options, gammas=())
            found[generator] |= {
                **alpha.as_json("alpha"),
                "alpha_tokens": sum(positions for _, positions in rows),
                **figures.expectation(alpha.value, costs.c, costs.block, options.gamma),
            }
            if drafting[0] is generators[0]:
                difference = intervals.difference(rows, overlaps[0], intervals.ratio)
                found[generator] |= difference.as_json("alpha_difference")
        return list(found.values())

    def _summarize(
        self, metrics: Sequence[Metric], measured: Sequence[Json], extra_fields: Json
    ) -> Json:
        """Builds the content of metrics.json.

        `measured` holds each draft's figures that need loaded models. `extra_fields` holds the
        versions and the hardware.
        """
        size = self._batch_size
        count = len(self._records)
        if len(self._records[::size]) < intervals.MIN_SAMPLES:
            unit = "inputs" if count < intervals.MIN_SAMPLES else "batches, for the speed-up"
            logger.info("Intervals need at least %d %s.", intervals.MIN_SAMPLES, unit)
        groups: dict[str, list[int]] = {}
        for index, example in enumerate(self._dataset.examples):
            if example.group is not None:
                groups.setdefault(example.group, []).append(index)
        if len(groups) > 1 and size > 1:
            logger.warning("Groups that share a batch share its speed-up; use batch_size 1.")
        set_up = {name: extra_fields[name] for name in ("versions", "hardware")}
        set_up["models"] = self._folder.manifest["models"]
        drafts = []
        for number, found in enumerate(measured):
            fields = (LaterDraftMetrics if number else DraftMetrics).model_fields
            own = {name: found.get(name) for name in fields}
            if groups:
                own["groups"] = {
                    g: self._figures(number, rows, metrics) for g, rows in groups.items()
                }
            drafts.append(self._figures(number, range(count), metrics, **own))
        return drafts[0] | set_up | {"drafts": drafts}

    def _figures(
        self, number: int, indices: Sequence[int], metrics: Sequence[Metric], **extra_fields: object
    ) -> Json:
        """The figures of draft `number`, over the examples at `indices`."""
        dataset = self._dataset
        size = self._batch_size
        first = [self._records[index] for index in indices]
        records = [_by_draft(line)[number] for line in first]
        is_spec_bench = bool(dataset.examples[0].turns)
        speed = figures.spec_bench_speed(records) if is_spec_bench else figures.speed(records, size)
        summary = speed | figures.totals(records) | figures.acceptance(records) | extra_fields
        if number:
            summary |= figures.differences(records, first, size, is_spec_bench)
        predictions = [record["text"] for record in records]
        references = [dataset.examples[record["index"]].references for record in records]
        scores: Json = dict(dataset.score(predictions)) if dataset.score else {}
        for metric in metrics:
            found = metric(references, predictions)
            if twice := found.keys() & {*summary, *scores, *_RUN_FIELDS}:
                raise Error(f"Two metrics are named {min(twice)}; rename one, or leave it out.")
            scores |= found
        return scores | summary


def balanced_order(count: int, batch: int) -> list[int]:
    """The order of `count` decodings in that batch, by Williams's design.

    Across batches, each decoding takes every position equally often, and follows each of the others
    equally often. So none of them always finds the caches warm.
    """
    zigzag = [(place + 1) // 2 * (1 if place % 2 else -1) for place in range(count)]
    order = [(batch + step) % count for step in zigzag]
    return order[::-1] if count % 2 and batch // count % 2 else order


def _by_draft(line: Json) -> list[Json]:
    return [line, *line.get("other_drafts", ())]


def _concatenated(results: Sequence[Result]) -> Result:
    """A conversation's answers as one result, which ends as the last answer does."""
    counts = ("target_calls", "drafted", "accepted", "seconds", "cached_tokens")
    totals: Json = {name: sum(getattr(result, name) for result in results) for name in counts}
    return dataclasses.replace(
        results[-1],
        text="\n\n".join(result.text for result in results),
        tokens=[token for result in results for token in result.tokens],
        truncated=any(result.truncated for result in results),
        **totals,
    )
