"""Examples through seqio: the paper's tasks over TensorFlow Datasets, and a user's own."""

import contextlib
import functools
import importlib
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from speculative.errors import Error, first_line, logger, require_extra
from speculative.evaluation.tasks import TASKS, Dataset, Example, Task
from speculative.input_processor import InputProcessor
from speculative.io.storage import Folder
from speculative.options import MAX_ENCODER_INPUT, Options
from speculative.text import SentencePiece, Tokenizer
from speculative.validation import suggestion

if TYPE_CHECKING:
    import seqio

Row = dict[str, Any]  # An example's features, as tensors, arrays or bytes.

# Two vocabularies that encode this alike are taken to be the same.
_PROBE = "translate English to German: The quick brown fox, 42."


@functools.cache
def _import() -> tuple[ModuleType, ModuleType]:
    """TensorFlow and seqio, which take seconds to import."""
    require_extra("seqio", "A task without --input", "seqio", "tensorflow")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        import tensorflow as tf

        for accelerator in ("GPU", "TPU"):  # They are JAX's.
            tf.config.set_visible_devices([], accelerator)
        import seqio
    except Exception as error:  # Mismatched versions fail in many ways.
        raise Error(
            f"seqio cannot be imported ({first_line(error)}); install the seqio extra again."
        ) from error
    return tf, seqio


def import_modules(names: Sequence[str]) -> None:
    """Modules that register Tasks or Mixtures, from the path or the current folder."""
    for name in names:
        _import()
        sys.path.append(os.getcwd())
        try:
            importlib.import_module(name)
        except Exception as error:
            raise Error(f"module_import {name} fails ({first_line(error)}); correct it.") from error


def use_data_folder(folder: str | None) -> None:
    """Where TensorFlow Datasets finds its data, or builds it. None leaves the choice to TFDS."""
    if folder is not None:
        _, seqio = _import()
        seqio.set_tfds_data_dir_override(str(Folder(folder)))


def from_tfds(
    task: Task, limit: int | None, input_processor: InputProcessor, options: Options
) -> Dataset:
    config, tokenizer = input_processor.config, input_processor.tokenizer
    if options.chat:
        raise Error("A task's chat messages are read from a file; add --input FILE.")
    if tokenizer is None:
        raise Error("The target has no tokenizer; name one with vocabulary.")
    tf, seqio = _import()

    @seqio.map_over_dataset
    def to_text(row: Row) -> Row:
        text = row[str(task.field)]
        if task.words:
            text = tf.strings.reduce_join(tf.strings.split(text)[: task.words], separator=" ")
        inputs = tf.strings.join([task.prefix, text])
        return {"inputs": inputs, "reference": row[str(task.reference_field)]}

    with _vocabulary(tokenizer, config.special.eos) as vocabulary, _faults(task.tfds):
        built = seqio.Task(
            "speculative",
            source=seqio.TfdsDataSource(task.tfds),
            output_features={"inputs": seqio.Feature(vocabulary, add_eos=config.has_encoder)},
            preprocessors=[
                to_text, seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim
            ],
        )  # fmt: skip
        rows = _rows(built, {"inputs": _input_length(input_processor, options)}, task.split, limit)
    prompts = [input_processor.prompt(i, row["inputs"], options) for i, row in enumerate(rows)]
    references = [(row["reference"].decode(),) for row in rows]
    return Dataset(list(map(Example, prompts, references)))


def _input_length(input_processor: InputProcessor, options: Options) -> int:
    """What seqio cuts to. Unless a cut was asked for, a long input stays too long to pass."""
    return input_processor.most_tokens(options) + (options.max_input_tokens is None)


def from_registry(
    name: str, split: str, limit: int | None, input_processor: InputProcessor, options: Options
) -> Dataset:
    """A Mixture's tasks follow one another, with up to `limit` examples each."""
    if options.chat:
        raise Error(f"The task {name} makes its own token ids; leave chat out.")
    (_, seqio), tokenizer = _import(), input_processor.tokenizer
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

    def decode(tokens: Sequence[int]) -> str:
        ids = [int(token) for token in tokens]
        return target.decode(ids) if has_text else " ".join(map(str, ids))

    def example(row: Row) -> Example:
        text = row.get("targets_pretokenized")
        reference = text.decode() if isinstance(text, bytes) else decode(row["targets"])
        prompt = input_processor.prompt(0, row["inputs"], options, f"An example of {name}")
        return Example(prompt, (reference,))

    lengths = dict.fromkeys(whole.output_features, options.max_new_tokens or MAX_ENCODER_INPUT)
    lengths["inputs"] = _input_length(input_processor, options)
    with _faults(name):
        parts = {task: _rows(task, lengths, split, limit) for task in tasks}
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
    targets, predictions = [], []
    for row, (example, prediction) in zip(rows, pairs, strict=True):
        targets.append(task.postprocess_fn(example.references[0], example=row, is_target=True))
        predictions.append(task.postprocess_fn(prediction, example=row, is_target=False))
    if len(task.predict_metric_fns) < len(task.metric_fns):
        logger.warning(
            "Only the metrics of %s that take predictions alone are computed.", task.name
        )
    found: dict[str, object] = {}
    for metric in task.predict_metric_fns:
        with _faults(f"a metric of {task.name}"):
            found |= metric(targets=targets, predictions=predictions)
    values = {name: getattr(value, "value", value) for name, value in found.items()}
    return {name: float(v) for name, v in values.items() if isinstance(v, int | float | np.number)}


def _rows(task: "seqio.Task", lengths: dict[str, int], split: str, limit: int | None) -> list[Row]:
    dataset = task.get_dataset(lengths, split=split, shuffle=False, seed=0, num_epochs=1)
    return list(itertools.islice(dataset.as_numpy_iterator(), limit))


@contextlib.contextmanager
def _faults(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A download, or a user's own function, may raise anything.
        raise Error(
            f"seqio failed on {what} ({first_line(error)}); check split and tfds_data_dir, "
            "or give a local file with --input."
        ) from error


@contextlib.contextmanager
def _vocabulary(tokenizer: Tokenizer, eos: int) -> Iterator["seqio.Vocabulary"]:
    tf, seqio = _import()
    if isinstance(tokenizer, SentencePiece):
        with tempfile.NamedTemporaryFile() as file:  # seqio reads it from a path.
            file.write(tokenizer.content)
            file.flush()
            yield seqio.SentencePieceVocabulary(file.name, extra_ids=0)
        return

    class InPython(seqio.PassThroughVocabulary):  # type: ignore[name-defined]
        def _encode_tf(self, text: Any) -> Any:
            def encode(content: bytes) -> np.ndarray:
                return np.array(tokenizer.encode(content.decode()), np.int32)

            return tf.ensure_shape(tf.numpy_function(encode, [text], tf.int32), [None])

    yield InPython(tokenizer.size, eos_id=eos)
