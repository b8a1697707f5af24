"""The settings under gin's `evaluate`, and the metrics that they name."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from speculative.errors import Error
from speculative.evaluation import metrics
from speculative.evaluation.tasks import SPEC_BENCH, TASKS, Dataset, Task
from speculative.options.validation import require, require_choice, require_whole, suggestion

_LISTS = ("module_import", "references", "metric")
# Spec-Bench's own settings, which win over a generation config.
_SPEC_BENCH_KEYWORDS = {"chat": True, "temperature": 0.0, "max_new_tokens": 1024}


@dataclasses.dataclass(kw_only=True)
class EvalConfig:
    output_dir: str = ""
    task: str | None = None
    split: str | None = None
    module_import: Sequence[str] = ()
    tfds_data_dir: str | None = None
    input: str | None = None
    field: str | None = None
    quoting: str | None = None
    references: Sequence[str] = ()
    reference_field: str | None = None
    prefix: str | None = None
    limit: int | None = None
    group_by: str | None = None
    metric: Sequence[str | Callable] = ()
    bleu_tokenizer: str | None = None
    ignore_row_settings: bool | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _LISTS and not isinstance(value, list | tuple):
                setattr(self, name, [] if value is None else [value])
            elif name not in (*_LISTS, "limit", "ignore_row_settings"):
                require(name, value, isinstance(value, str | None), "a string in quotes")
        if not (self.task or self.input):
            raise Error("No task was named; add --task wmt_ende, or --input FILE.")
        if self.limit is not None:
            require_whole("limit", self.limit, 1)
        if self.task and self.task not in TASKS and (self.input or not self.module_import):
            raise Error(f"There is no task {self.task} built in; {suggestion(self.task, TASKS)}")
        if self.task and self.task not in TASKS:
            for name in self.given.keys() & {"field", "reference_field", "prefix"}:
                raise Error(f"The task {self.task} makes its own token ids; leave {name} out.")
        if self.is_spec_bench:
            _check_spec_bench(self)
        if self.group_by and not self.input:
            raise Error("group_by names a field of a file of inputs; add --input FILE.")
        if self.references and not self.input:
            raise Error("references go with a file of inputs; add --input FILE.")
        for metric in self.metric:
            if not callable(metric):
                require_choice("metric", metric, metrics.METRICS)
        if self.bleu_tokenizer is not None:
            metrics.check_bleu_tokenizer(self.bleu_tokenizer)
        self.input = self.input and _absolute(self.input)
        self.references = [_absolute(path) for path in self.references]

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value not in (None, [], ())}

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must repeat."""
        names = ("task", "limit", "split", "field", "reference_field", "prefix", "group_by")
        return {name: getattr(self, name) for name in names}

    @property
    def is_spec_bench(self) -> bool:
        return self.task == SPEC_BENCH

    @property
    def keywords(self) -> dict[str, Any]:
        """The `generate` keywords that the task sets. Only the user's own override them."""
        return _SPEC_BENCH_KEYWORDS if self.is_spec_bench else {}

    @property
    def spec(self) -> Task:
        """The named task, or the defaults for a user's own, with the given split and prefix."""
        given = {name: value for name, value in self.given.items() if name in ("split", "prefix")}
        return dataclasses.replace(TASKS.get(self.task or "", Task()), **given)

    def metrics(self, dataset: Dataset) -> list[metrics.Metric]:
        has_references = all(example.references for example in dataset.examples)
        if self.metric and not has_references:
            raise Error("A metric needs references; add --references FILE or --reference_field.")
        has_default = self.spec.metric and has_references and not dataset.score
        named = self.metric or ([str(self.spec.metric)] if has_default else [])
        known = metrics.METRICS | {"bleu": partial(metrics.bleu, tokenizer=self.bleu_tokenizer)}
        return [partial(metrics.from_function, m) if callable(m) else known[m] for m in named]


def _check_spec_bench(config: EvalConfig) -> None:
    if not config.input:
        raise Error(
            "spec_bench needs the benchmark's questions; add --input with the path of "
            "data/spec_bench/question.jsonl, from github.com/hemingkx/Spec-Bench."
        )
    for name in ("split", "field", "prefix", "references", "reference_field", "metric"):
        if name in config.given:
            raise Error(f"spec_bench times its questions as they are; leave {name} out.")


def _absolute(path: str) -> str:
    return os.path.abspath(path) if os.path.isfile(path) else path
