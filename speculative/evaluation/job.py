"""What is to be evaluated: the settings under gin's `evaluate`, and the examples that they name."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from speculative.errors import Error
from speculative.evaluation import metrics, tasks
from speculative.evaluation.tasks import TASKS, Dataset, Task
from speculative.options import Options
from speculative.validation import require, require_choice, require_whole, suggestion

if TYPE_CHECKING:
    from speculative.input_processor import InputProcessor

_LISTS = ("module_import", "references", "metric")


@dataclasses.dataclass(kw_only=True)
class Job:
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
    metric: Sequence[str | Callable] = ()
    bleu_tokenizer: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _LISTS and not isinstance(value, list | tuple):
                setattr(self, name, [] if value is None else [value])
            elif name not in (*_LISTS, "limit"):
                require(name, value, isinstance(value, str | None), "a string in quotes")
        if not (self.task or self.input):
            raise Error("No task was named; add --task wmt_ende, or --input FILE.")
        if not self.output_dir:
            raise Error("No output_dir was named; add --output_dir runs/first.")
        if self.limit is not None:
            require_whole("limit", self.limit, 1)
        if self.task and self.task not in TASKS and (self.input or not self.module_import):
            raise Error(f"There is no task {self.task} of ours; {suggestion(self.task, TASKS)}")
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
        """What a resumed run must repeat."""
        names = ("task", "limit", "split", "field", "reference_field", "prefix")
        return {name: getattr(self, name) for name in names}

    @property
    def lengths(self) -> dict[str, Any]:
        """The task's own limits."""
        return TASKS.get(self.task or "", Task()).lengths

    def read(self, input_processor: "InputProcessor", options: Options, **changes: Any) -> Dataset:
        """With those `changes` to the task."""
        from speculative.evaluation import seqio_tasks

        seqio_tasks.use_data_folder(self.tfds_data_dir)
        seqio_tasks.import_modules(self.module_import)
        if self.task and self.task not in TASKS:
            split = self.split or "validation"
            found = seqio_tasks.from_registry(
                self.task, split, self.limit, input_processor, options
            )
        elif self.input:
            named = self.references, self.field, self.reference_field, self.quoting
            files = tasks.Files(self.input, *named)
            found = tasks.from_files(
                self._task(changes), files, self.limit, input_processor, options
            )
        else:
            found = seqio_tasks.from_tfds(self._task(changes), self.limit, input_processor, options)
        if not found.examples:
            raise Error(
                f"There are no examples in {self.input or self.task}; check input and split."
            )
        return found

    def metrics(self, dataset: Dataset) -> list[metrics.Metric]:
        has_references = all(example.references for example in dataset.examples)
        if self.metric and not has_references:
            raise Error("A metric needs references; add --references FILE or --reference_field.")
        usual = TASKS.get(self.task or "", Task()).metric
        has_usual = usual and has_references and not dataset.score
        named = self.metric or ([str(usual)] if has_usual else [])
        known = metrics.METRICS | {"bleu": partial(metrics.bleu, tokenizer=self.bleu_tokenizer)}
        return [metrics.from_function(m) if callable(m) else known[m] for m in named]

    def _task(self, changes: dict[str, Any]) -> Task:
        names = (
            ("split", "prefix") if self.input else ("split", "prefix", "field", "reference_field")
        )
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return dataclasses.replace(TASKS.get(self.task or "", Task()), **given | changes)


def _absolute(path: str) -> str:
    return os.path.abspath(path) if os.path.isfile(path) else path
