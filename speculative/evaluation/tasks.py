"""The paper's three tasks, and examples from local files."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from speculative.errors import Error, logger
from speculative.io.inputs import (
    Column,
    Content,
    ReadOptions,
    has_fields,
    is_blank,
    read_rows,
    with_prefix,
)
from speculative.options import Options

if TYPE_CHECKING:
    from speculative.engine.request import Prompt
    from speculative.input_processor import InputProcessor


_NO_CHAT: dict[str, Any] = {"chat": False, "chat_template_kwargs": None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """The defaults describe a user's own files."""

    tfds: str = ""
    split: str = "validation"
    field: str | None = None
    reference_field: str | None = None
    prefix: str = ""
    words: int | None = None  # The input is only the text's first so many.
    max_input_tokens: int | None = None
    max_new_tokens: int | None = None
    # A run of format 1 counted blank inputs, and cut a chat like any other prompt.
    as_format_1: bool = False
    metric: str | None = "bleu"

    @property
    def lengths(self) -> dict[str, Any]:
        return {"max_input_tokens": self.max_input_tokens, "max_new_tokens": self.max_new_tokens}


TASKS = {
    "wmt_ende": Task(
        tfds="wmt_t2t_translate/de-en:1.0.0", field="en", reference_field="de",
        prefix="translate English to German: ", max_input_tokens=256, max_new_tokens=256,
    ),
    "cnn_dailymail": Task(
        tfds="cnn_dailymail:3.4.0", field="article", reference_field="highlights",
        prefix="summarize: ", max_input_tokens=512, max_new_tokens=512, metric="rouge",
    ),
    "lm1b": Task(
        tfds="lm1b:1.1.0", split="test", field="text", reference_field="text", words=4,
        max_input_tokens=64, max_new_tokens=64, metric=None,
    ),
}  # fmt: skip


class Example(NamedTuple):
    prompt: "Prompt"
    references: tuple[str, ...] = ()
    line: int | None = None  # In the input file, if there is one.


class Dataset(NamedTuple):
    examples: list[Example]
    # A registered seqio task brings its own metrics of the predictions, and its own vocabulary.
    score: Callable[[Sequence[str]], dict[str, float]] | None = None
    decode: Callable[[list[int]], str] | None = None

    @property
    def fingerprint(self) -> str:
        """Run folders store this, so its recipe must not change."""
        rows = [[example.prompt.tokens, *example.references] for example in self.examples]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


class Files(NamedTuple):
    """Where a task's examples are. Fields that are None are the task's."""

    input: str
    references: Sequence[str] = ()  # Parallel files. Without any, they are a field of `input`.
    field: str | None = None
    reference_field: str | None = None
    quoting: str | None = None

    def columns(self, task: Task) -> list[Column]:
        """The input's, then each reference's."""
        # A file that holds both has fields, whatever its name.
        holds_both = task.field != task.reference_field and not self.references

        def column(path: str, given: str | None, usual: str | None) -> Column:
            return Column(path, given or (usual if holds_both or has_fields(path) else None))

        is_named = self.reference_field or task.reference_field
        paths = self.references or ([self.input] if is_named else [])
        references = [column(path, self.reference_field, task.reference_field) for path in paths]
        return [column(self.input, self.field, task.field), *references]


def from_files(
    task: Task, files: Files, limit: int | None, input_processor: "InputProcessor", options: Options
) -> Dataset:
    tokenizer, examples, blank = input_processor.tokenizer, [], []
    keeps_spaces = tokenizer is not None and tokenizer.keeps_spaces
    reading = ReadOptions(keep_spaces=keeps_spaces, chat=options.chat, quoting=files.quoting)
    rows = read_rows(files.columns(task), reading)
    for line, (given, *references) in itertools.islice(rows, limit):
        where = f"Line {line} of {files.input}"
        if is_blank(given) and not task.as_format_1:
            blank.append(line)
            continue
        texts = tuple(text for text in references if isinstance(text, str))
        if len(texts) < len(references):
            raise Error(f"{where} has a reference that is not text; check reference_field.")
        examples.append(Example(_prompt(task, given, input_processor, options, where), texts, line))

    if blank:
        message = "Skipping %d rows of %s that have no input, from line %d on."
        logger.warning(message, len(blank), files.input, blank[0])
    among = f"of the {len(examples)} inputs in {files.input}"
    if cut := sum(example.prompt.truncated for example in examples):
        logger.info(
            "%d %s were cut to %d tokens.", cut, among, input_processor.most_tokens(options)
        )
    unknown = tokenizer and sum(tokenizer.unknown in e.prompt.tokens for e in examples)
    if unknown:
        message = "%d %s have characters that the vocabulary cannot represent."
        logger.warning(message, unknown, among)
    return Dataset(examples)


def _prompt(
    task: Task, given: Content, input_processor: "InputProcessor", options: Options, where: str
) -> "Prompt":
    if task.words:
        if not isinstance(given, str):
            raise Error(f"{where} is not text, which the task needs; check field.")
        given = " ".join(given.split()[: task.words])
    given = with_prefix(given, task.prefix, where)
    prompt, most = (
        input_processor.read(0, given, options, where),
        input_processor.most_tokens(options),
    )
    if task.tfds and not (input_processor.config.has_encoder or options.chat):
        # As in seqio, the paper's tasks keep a long input's start, even where it is a prompt.
        given = given if len(prompt.tokens) <= most else prompt.tokens[:most]
        prompt = prompt._replace(tokens=prompt.tokens[:most])
    prompt = input_processor.with_output_prefix(prompt, given, options)
    if options.chat and not task.as_format_1:
        prompt = input_processor.fitted(prompt, given, options, where)
    else:  # As text, even if it was ids: seqio too puts EOS after the cut.
        prompt = input_processor.fitted(prompt, "", dataclasses.replace(options, **_NO_CHAT), where)
    return input_processor.with_limit(prompt, options, where)
