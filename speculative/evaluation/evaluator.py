"""Decodes a dataset plainly and speculatively, a batch at a time, and computes metrics.json."""

import dataclasses
from collections.abc import Iterator, Sequence

import pydantic

from speculative import theory
from speculative.drafters.registry import draft_configs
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
from speculative.profiling.alpha import estimate_alpha
from speculative.profiling.measures import measure_costs
from speculative.results import Result
from speculative.runs import provenance
from speculative.runs.resuming import Count, Json, NonNegative, Positive
from speculative.runs.run_folder import RunFolder

Turn = tuple[Prompt, Result]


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


class ModelMetrics(pydantic.BaseModel):
    """The fields of metrics.json that need loaded models. A finished run reuses them."""

    alpha: NonNegative | None
    alpha_tokens: Count | None
    c: NonNegative | None
    expected_speedup: NonNegative | None
    versions: dict
    hardware: dict
    alpha_interval: object = None
    draft: object = None


class Evaluator:
    def __init__(
        self, folder: RunFolder, dataset: Dataset, options: Options, records: list[Json]
    ) -> None:
        """`records` are the predictions that the folder already holds."""
        if [record["index"] for record in records] != list(range(len(records))):
            raise Error(f"{folder.folder}/predictions.jsonl was edited; name another output_dir.")
        self._folder = folder
        self._dataset = dataset
        self._options = options
        self._records = records
        self._prompts = dataset.prompts
        self._batch_size = options.batch_size or 1

    def run(self, target: Target, load: Json, gin_config: str, metrics: Sequence[Metric]) -> Json:
        """Logs the missing predictions, and returns the content of metrics.json."""
        folder = self._folder
        draft = load["draft"]
        if draft == "auto":  # A run keeps the draft that `auto` first chose.
            draft = folder.manifest.get("draft", draft)
        if configs := draft_configs(draft, target):
            (draft,) = configs
            folder.require_models(draft.fingerprints())
        missing = len(self._prompts) - len(self._records)
        if not missing and (stored := folder.read_json("metrics.json", ModelMetrics)):
            return self._summarize(metrics, stored)

        (generator,) = load_generators(target, [draft], LoadOptions.among(load))
        if draft == "auto":  # One draft serves every batch, so that α and the timings describe it.
            first = generator.first_batch(self._prompts[: self._batch_size], self._options)
            generator = generator.with_draft(first.draft)
            folder.require_models(provenance.of_drafts(generator.policy.drafts))
        folder.update_manifest(draft=generator.draft_name)
        logger.info("Draft: %s.", generator.draft_name)
        with progress.bar("Decoding", missing) as advance:
            for batch in self._predict(generator, len(self._records)):
                if not self._records:
                    folder.write("config.gin", gin_config)
                folder.append(batch)
                self._records += batch
                advance(len(batch))
        about = {"versions": provenance.versions(), "hardware": provenance.hardware(generator)}
        measured = self._profile(generator) | about | {"draft": generator.draft_name}
        return self._summarize(metrics, measured)

    def _predict(self, generator: Generator, done: int) -> Iterator[list[Json]]:
        """The records after the first `done`. Batches are the same wherever a run resumes."""
        size = self._batch_size
        gamma = self._options.gamma
        outputs = generator.output_processor()

        def decode(batch: Sequence[Prompt], gamma: int | str) -> list[list[Turn]]:
            """Each example's turns. A later turn follows the answers of this same decoding."""
            options = dataclasses.replace(self._options, gamma=gamma)
            played: dict[int, list[Turn]] = {prompt.index: [] for prompt in batch}
            while batch:
                for prompt, results in generator.results(batch, options, outputs):
                    played[prompt.index].append((prompt, results[0]))
                batch = list(self._next_prompts(generator, played))
            return list(played.values())

        for first in range(done - done % size, len(self._prompts), size):
            batch = self._prompts[first : first + size]
            # The order alternates, so that neither decode always finds the caches warm.
            order = dict.fromkeys((gamma, 0) if first // size % 2 else (0, gamma))
            decoded = {each: decode(batch, each) for each in order}
            rows = zip(batch, decoded[gamma], decoded[0], strict=True)
            yield [self._record(*turns) for prompt, *turns in rows if prompt.index >= done]

    def _next_prompts(
        self, generator: Generator, played: dict[int, list[Turn]]
    ) -> Iterator[Prompt]:
        for index, turns in played.items():
            if len(turns) < len((example := self._dataset.examples[index]).turns):
                answers = [result.text for _, result in turns]
                processor = generator.input_processor
                yield spec_bench.next_prompt(example, index, answers, processor, self._options)

    def _record(self, turns: list[Turn], plain_turns: list[Turn]) -> Json:
        prompt = turns[0][0]
        decode = self._dataset.decode
        example = self._dataset.examples[prompt.index]
        results, plain = ([result for _, result in each] for each in (turns, plain_turns))
        whole = _joined(results)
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

    def _profile(self, generator: Generator) -> Json:
        """α, c and the paper's expected speed-up, which cover neither plain decoding nor beams."""
        options = self._options
        prompts = self._prompts
        if generator.drafter is None or options.gamma == 0 or options.num_beams > 1:
            return {}
        longest = max(record["plain_length"] for record in self._records)
        alpha, tokens = estimate_alpha(generator, prompts, options, longest)
        c = measure_costs(generator, prompts[: self._batch_size], options, gammas=()).c
        gamma = theory.optimal_gamma(alpha.value, c) if options.gamma == "auto" else options.gamma
        speedup = float(theory.speedup(alpha.value, gamma, c))
        return {
            **alpha.as_json("alpha"),
            "alpha_tokens": tokens,
            "c": c,
            "expected_speedup": speedup,
        }

    def _summarize(self, metrics: Sequence[Metric], measured: Json) -> Json:
        records = self._records
        size = self._batch_size
        if len(records[::size]) < intervals.MIN_SAMPLES:
            unit = "inputs" if len(records) < intervals.MIN_SAMPLES else "batches, for the speed-up"
            logger.info("Intervals need at least %d %s.", intervals.MIN_SAMPLES, unit)
        groups: dict[str, list[Json]] = {}
        for record, example in zip(records, self._dataset.examples, strict=True):
            if example.group is not None:
                groups.setdefault(example.group, []).append(record)
        if len(groups) > 1 and size > 1:
            logger.warning("Groups that share a batch share its speed-up; use batch_size 1.")
        about = {name: measured.get(name) for name in ModelMetrics.model_fields}
        about["models"] = self._folder.manifest["models"]
        if groups:
            about["groups"] = {name: self._figures(rows, metrics) for name, rows in groups.items()}
        return self._figures(records, metrics, **about)

    def _figures(self, records: list[Json], metrics: Sequence[Metric], **about: object) -> Json:
        dataset = self._dataset
        if dataset.examples[0].turns:
            speed = figures.spec_bench_speed(records)
        else:
            speed = figures.speed(records, self._batch_size)
        summary = speed | figures.totals(records) | figures.acceptance(records) | about
        predictions = [record["text"] for record in records]
        references = [dataset.examples[record["index"]].references for record in records]
        scores: Json = dict(dataset.score(predictions)) if dataset.score else {}
        for metric in metrics:
            found = metric(references, predictions)
            if twice := found.keys() & (summary | scores).keys():
                raise Error(f"Two metrics are named {min(twice)}; rename one, or leave it out.")
            scores |= found
        return scores | summary


def _joined(results: Sequence[Result]) -> Result:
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
