"""Decodes a task plainly and speculatively, a batch at a time, and sums it up."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from speculative import theory
from speculative.engine.request import Prompt
from speculative.errors import Error, logger
from speculative.evaluation import provenance
from speculative.evaluation.metrics import Metric, Scores
from speculative.evaluation.run_folder import Json
from speculative.evaluation.schema import Schema, amount, count, optional, positive
from speculative.evaluation.tasks import Dataset
from speculative.generator import Generator
from speculative.options import Options
from speculative.profiling import intervals
from speculative.profiling.alpha import estimate_alpha
from speculative.profiling.measures import measure_costs
from speculative.results import Result

# What is read back from a line of predictions.jsonl.
PREDICTION: Schema = {
    "index": count,
    "text": str,
    "tokens": lambda tokens: isinstance(tokens, list) and len(tokens) > 0,
    "target_calls": positive,
    "seconds": positive,
    "identical": bool,
    "plain_length": positive,
    "plain_seconds": positive,
}
# What is read back from metrics.json: the figures that need the models in memory.
MEASURED: dict[str, Schema] = {
    "alpha": optional(amount),
    "alpha_tokens": optional(count),
    "c": optional(amount),
    "expected_speedup": optional(amount),
    "versions": dict,
    "hardware": dict,
}


def prompts_of(dataset: Dataset) -> list[Prompt]:
    return [example.prompt._replace(index=index) for index, example in enumerate(dataset.examples)]


def with_one_draft(generator: Generator, dataset: Dataset, options: Options) -> Generator:
    """Of the default's candidates, only the one that suits the first batch."""
    prompts = prompts_of(dataset)[: options.batch_size or 1]
    return generator.with_draft(generator.scheduler().batch_for(prompts, options).draft)


def predict(
    generator: Generator, dataset: Dataset, options: Options, done: int
) -> Iterator[list[Json]]:
    """The records after the first `done`, in order. Batches are the same wherever a run resumes."""
    prompts, size = prompts_of(dataset), options.batch_size or 1
    gammas, outputs = list(dict.fromkeys([0, options.gamma])), generator.output_processor()

    def decode(batch: Sequence[Prompt], gamma: int | str) -> list[Result]:
        found = generator.results(batch, dataclasses.replace(options, gamma=gamma), outputs)
        return [results[0] for _, results in found]

    for first in range(done - done % size, len(prompts), size):
        batch = prompts[first : first + size]
        # Each goes first in turn, so that neither always finds the caches warm.
        order = gammas[::-1] if first // size % 2 else gammas
        decoded = {gamma: decode(batch, gamma) for gamma in order}
        rows = zip(batch, decoded[options.gamma], decoded[0], strict=True)
        yield [_record(dataset, *row) for row in rows if row[0].index >= done]


def _record(dataset: Dataset, prompt: Prompt, result: Result, plain: Result) -> Json:
    example, fields = dataset.examples[prompt.index], result.to_json()
    return {
        "index": prompt.index,
        "line": example.line,
        **fields,
        "text": dataset.decode(result.tokens) if dataset.decode else result.text,
        "reference": next(iter(example.references), None),
        **({"references": example.references} if len(example.references) > 1 else {}),
        "input_tokens": prompt.tokens,
        "identical": result.tokens == plain.tokens,
        "plain_length": len(plain.tokens),
        "plain_seconds": plain.seconds,
    }


def measure(
    generator: Generator, dataset: Dataset, options: Options, records: Sequence[Json]
) -> Json:
    """The fields of MEASURED. The paper's formula describes neither plain decoding nor beams."""
    found = dict.fromkeys([*MEASURED, "alpha_interval"])
    found |= {"versions": provenance.versions(), "hardware": provenance.hardware(generator)}
    if generator.drafter is None or options.gamma == 0 or options.num_beams > 1:
        return found
    prompts, size = prompts_of(dataset), options.batch_size or 1
    longest = max(record["plain_length"] for record in records)
    alpha, tokens = estimate_alpha(generator, prompts, options, longest)
    c = measure_costs(generator, prompts[:size], options, gammas=()).c
    gamma = theory.optimal_gamma(alpha.value, c) if options.gamma == "auto" else options.gamma
    expected = float(theory.speedup(alpha.value, gamma, c))
    return (
        found
        | alpha.as_json("alpha")
        | {"alpha_tokens": tokens, "c": c, "expected_speedup": expected}
    )


def summarise(
    dataset: Dataset, metrics: Sequence[Metric], records: Sequence[Json], size: int, known: Json
) -> Json:
    """The content of metrics.json. `known` has what the records cannot tell."""
    timings = [
        (len(r["tokens"]), r["seconds"], r["plain_length"], r["plain_seconds"]) for r in records
    ]
    by_batch = np.add.reduceat(np.array(timings, float), np.arange(0, len(records), size))
    if len(records) < intervals.FEWEST_SAMPLES:
        logger.info("The inputs, %d, are %s.", len(records), intervals.TOO_FEW)
    elif len(by_batch) < intervals.FEWEST_SAMPLES:
        logger.info("The timed batches, %d, are %s.", len(by_batch), intervals.TOO_FEW)
    calls = sum(record["target_calls"] for record in records)
    figures = {
        "tokens_per_call": sum(len(record["tokens"]) for record in records) / calls,
        **intervals.estimate(by_batch, intervals.speedup).as_json("speedup"),
        "identical": sum(record["identical"] for record in records) / len(records),
        "examples": len(records),
        **known,
    }
    scores = _score(dataset, metrics, [record["text"] for record in records], set(figures))
    return scores | figures


def _score(
    dataset: Dataset, metrics: Sequence[Metric], predictions: Sequence[str], taken: set[str]
) -> Scores:
    references = [example.references for example in dataset.examples]
    scores: Scores = dict(dataset.score(predictions)) if dataset.score else {}
    for metric in metrics:
        found = metric(references, predictions)
        if twice := found.keys() & (taken | scores.keys()):
            raise Error(f"Two figures are named {min(twice)}; rename one metric, or leave it out.")
        scores |= found
    return scores
