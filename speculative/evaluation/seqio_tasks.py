"""Examples through seqio: the paper's tasks over TensorFlow Datasets, and a user's own."""

import contextlib
import functools
import importlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from speculative.errors import Error, first_line, logger, require_extra
from speculative.evaluation.config import EvalConfig
from speculative.evaluation.example_files import ExampleReader
from speculative.evaluation.tasks import TASKS, Dataset, Example
from speculative.io.storage import Folder
from speculative.options import MAX_ENCODER_INPUT, Options
from speculative.options.validation import suggestion
from speculative.processing.input_processor import InputProcessor

if TYPE_CHECKING:
    import seqio

Row = dict[str, Any]  # An example's features, as tensors, arrays or bytes.

# Two vocabularies that encode this alike are taken to be the same.
_PROBE = "translate English to German: The quick brown fox, 42."


@functools.cache
def _import_tf_and_seqio() -> tuple[ModuleType, ModuleType]:
    """TensorFlow and seqio, which take seconds to import."""
    require_extra("seqio", "A task without --input", "seqio", "tensorflow")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        import tensorflow as tf

        for accelerator in ("GPU", "TPU"):  # Leaves the accelerators to JAX.
            tf.config.set_visible_devices([], accelerator)
        import seqio
    except Exception as error:  # Mismatched versions fail in many ways.
        raise Error(
            f"seqio cannot be imported ({first_line(error)}); install the seqio extra again."
        ) from error
    return tf, seqio


def configure(data_dir: str | None, modules: Sequence[str]) -> None:
    """Sets TFDS's folder, and imports modules that register tasks, also from the current folder."""
    if data_dir is not None:
        _, seqio = _import_tf_and_seqio()
        seqio.set_tfds_data_dir_override(str(Folder(data_dir)))
    for name in modules:
        _import_tf_and_seqio()
        sys.path.append(os.getcwd())
        try:
            importlib.import_module(name)
        except Exception as error:
            raise Error(f"module_import {name} fails ({first_line(error)}); correct it.") from error


def stream_inputs(
    config: EvalConfig, processor: InputProcessor, options: Options
) -> Iterator[str | np.ndarray]:
    """Yields a built-in task's texts, or a seqio task's ids. A Mixture is sampled at its rates."""
    configure(config.tfds_data_dir, config.module_import)
    if config.task in TASKS:
        yield from (config.spec.input_of(text, "") for text, _ in _tfds_rows(config))
        return
    whole, _, lengths = _find_in_registry(config, processor, options)
    with _as_user_error(str(config.task)):
        yield from (row["inputs"] for row in _rows(whole, lengths, str(config.split), config.limit))


def from_tfds(reader: ExampleReader) -> Dataset:
    """TFDS gives only the text, which is tokenized as a file's is."""
    rows = enumerate(_tfds_rows(reader.config), 1)
    examples = [
        Example(reader.prompt(text, f"Example {number} of {reader.config.task}"), (reference,))
        for number, (text, reference) in rows
    ]
    reader.log_losses(examples, str(reader.config.task))
    return Dataset(examples)


def _tfds_rows(config: EvalConfig) -> Iterator[tuple[str, str]]:
    """Each example's text and its reference."""
    task = config.spec
    _, seqio = _import_tf_and_seqio()
    field = config.field or task.field
    reference = config.reference_field or task.reference_field
    with _as_user_error(task.tfds):
        dataset = seqio.TfdsDataSource(task.tfds).get_dataset(task.split, shuffle=False, seed=0)
        for row in itertools.islice(dataset.as_numpy_iterator(), config.limit):
            yield row[field].decode(), row[reference].decode()


def _input_length(processor: InputProcessor, options: Options) -> int:
    """The length to which seqio truncates inputs.

    Without `max_input_tokens` it is one over the limit, so that a long input is refused and not
    silently cut.
    """
    return processor.most_tokens(options) + (options.max_input_tokens is None)


def _find_in_registry(
    config: EvalConfig, processor: InputProcessor, options: Options
) -> tuple[Any, list["seqio.Task"], dict[str, int]]:
    """A Task or a Mixture, its tasks that have the split, and its features' lengths."""
    name = str(config.task)
    split = config.split or "validation"
    if options.chat:
        raise Error(f"The task {name} makes its own token ids; leave chat out.")
    _, seqio = _import_tf_and_seqio()
    tokenizer = processor.tokenizer
    registered = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]
    if name not in registered:
        raise Error(f"There is no task {name}; {suggestion(name, [*TASKS, *registered])}")
    whole = seqio.get_mixture_or_task(name)
    tasks = sorted(
        (t for t in seqio.get_subtasks(whole) if split in t.splits), key=lambda t: t.name
    )
    if not tasks or {"inputs", "targets"} - whole.output_features.keys():
        raise Error(f"The task {name} needs inputs and targets in its split {split}; check split.")
    source, target = (whole.output_features[key].vocabulary for key in ("inputs", "targets"))
    has_text = not isinstance(target, seqio.PassThroughVocabulary)
    if tokenizer and has_text and list(source.encode(_PROBE)) != tokenizer.encode(_PROBE):
        raise Error(f"The task {name} has another vocabulary than the target; change either one.")
    lengths = dict.fromkeys(whole.output_features, options.max_new_tokens or MAX_ENCODER_INPUT)
    return whole, tasks, lengths | {"inputs": _input_length(processor, options)}


def from_registry(config: EvalConfig, processor: InputProcessor, options: Options) -> Dataset:
    """A Mixture's tasks follow one another, with up to `config.limit` examples each."""
    name = str(config.task)
    split = config.split or "validation"
    whole, tasks, lengths = _find_in_registry(config, processor, options)
    target = whole.output_features["targets"].vocabulary
    has_text = not isinstance(target, _import_tf_and_seqio()[1].PassThroughVocabulary)

    def decode(tokens: Sequence[int]) -> str:
        ids = [int(token) for token in tokens]
        return target.decode(ids) if has_text else " ".join(map(str, ids))

    def example(row: Row) -> Example:
        text = row.get("targets_pretokenized")
        reference = text.decode() if isinstance(text, bytes) else decode(row["targets"])
        prompt = processor.prompt(0, row["inputs"], options, f"An example of {name}")
        return Example(prompt, (reference,))

    with _as_user_error(name):
        parts = {task: list(_rows(task, lengths, split, config.limit)) for task in tasks}
    examples = [example(row) for rows in parts.values() for row in rows]

    def score(predictions: Sequence[str]) -> dict[str, float]:
        pairs = zip(examples, predictions, strict=True)
        found: dict[str, float] = {}
        for task, rows in parts.items():
            scores = _score(task, rows, list(itertools.islice(pairs, len(rows))))
            found |= {k if task is whole else f"{task.name}/{k}": v for k, v in scores.items()}
        return found

    return Dataset(examples, score, decode)


def _score(
    task: "seqio.Task", rows: list[Row], pairs: list[tuple[Example, str]]
) -> dict[str, float]:
    targets = []
    predictions = []
    for row, (example, prediction) in zip(rows, pairs, strict=True):
        targets.append(task.postprocess_fn(example.references[0], example=row, is_target=True))
        predictions.append(task.postprocess_fn(prediction, example=row, is_target=False))
    if len(task.predict_metric_fns) < len(task.metric_fns):
        logger.warning(
            "Only the metrics of %s that take predictions alone are computed.", task.name
        )
    found: dict[str, object] = {}
    for metric in task.predict_metric_fns:
        with _as_user_error(f"a metric of {task.name}"):
            found |= metric(targets=targets, predictions=predictions)
    values = {name: getattr(value, "value", value) for name, value in found.items()}
    return {name: float(v) for name, v in values.items() if isinstance(v, int | float | np.number)}


def _rows(
    task: "seqio.Task", lengths: dict[str, int], split: str, limit: int | None
) -> Iterator[Row]:
    dataset = task.get_dataset(lengths, split=split, shuffle=False, seed=0, num_epochs=1)
    return itertools.islice(dataset.as_numpy_iterator(), limit)


@contextlib.contextmanager
def _as_user_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A download, or a user's own function, may raise anything.
        raise Error(
            f"seqio failed on {what} ({first_line(error)}); check split and tfds_data_dir, "
            "or give a local file with --input."
        ) from error
