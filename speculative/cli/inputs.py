"""A command's inputs: its arguments, a file, or standard input."""

import dataclasses
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import xxhash

from speculative.cli.flags import Arguments
from speculative.errors import Error, logger
from speculative.io.inputs import (
    Column,
    ReadOptions,
    Row,
    is_pipe,
    read_rows,
    with_prefix,
)
from speculative.io.inputs.records import INPUT_VERSION, Content
from speculative.options import Options
from speculative.options.validation import require_whole

if TYPE_CHECKING:
    from speculative.loading.target import Target
    from speculative.text import Tokenizer

T = TypeVar("T")

FIRST_WINDOW = 16
LARGEST_WINDOW = 1024  # Inputs that are held at once, to be sorted by length.
_WINDOW_GROWTH = 4
_PIPE_TIMEOUT_SECONDS = 0.05  # A window closes when its pipe is silent for so long.


class Source(NamedTuple):
    # Spaces are kept if the tokenizer keeps them. A blank line that is kept has no contents.
    rows: Callable[["Tokenizer | None"], Iterator[Row]]
    total: int | None  # None for a pipe.
    interactive: bool = False  # Whether a person is typing the inputs, and awaits each answer.
    max_bytes: int = 0  # The size of the longest input; 0 for a pipe.
    mean_bytes: float = 0
    fingerprint: str | None = None  # A digest of all the rows; None for a pipe.
    has_settings: bool = False  # Whether any row of a file has settings of its own.

    def contents(self, tokenizer: "Tokenizer | None") -> Iterator[tuple[int, Content]]:
        """Each input with its line, for a command that decodes all of them in one way."""
        has_warned = False
        for row in self.rows(tokenizer):
            if row.settings and not has_warned:
                has_warned = True
                message = "Line %d sets %s, but this command takes its settings from flags alone."
                logger.warning(message, row.line, min(row.settings))
            yield row.line, row.contents[0]

    def refuse_long_inputs(self, target: "Target", options: Options) -> None:
        """Refuses a long input before the weights load. Rereads the file only if needed."""
        from speculative.processing.input_processor import InputProcessor

        input_processor = InputProcessor.of(target)
        safe = input_processor.most_tokens(options) // 2  # Leaves room for a chat template.
        if options.max_input_tokens or self.max_bytes <= safe:
            return
        for row in self.rows(input_processor.tokenizer):
            if _num_bytes(row) > safe:
                given = row.contents[0]
                label = f"Line {row.line}"
                input_processor.fitted(
                    input_processor.read(0, given, options, label), given, options, label
                )

    def first_window(self) -> int:
        """The size of the first window of inputs.

        On an accelerator, a small batch would take longer to compile than a full one to run.
        """
        import jax

        is_file = self.total is not None
        return LARGEST_WINDOW if is_file and jax.default_backend() != "cpu" else FIRST_WINDOW

    def windows(
        self, items: Iterable[T], first: int, largest: int, single_host: bool
    ) -> Iterator[list[T]]:
        """Groups items into growing windows, so that results start early and batches fill up."""
        # Several hosts must form the same windows, whenever their inputs arrive.
        is_live = self.total is None and single_host
        remaining = _with_pauses(items, max(first, largest)) if is_live else iter(items)
        size = first
        window: list[T] = []
        try:
            for item in remaining:
                if item is not None:
                    window.append(item)
                if window and (item is None or len(window) == size):
                    yield window
                    window = []
                    size = max(size, min(size * _WINDOW_GROWTH, largest - largest % first))
        except Exception:
            yield window  # The inputs before a bad line are still answered.
            raise
        if window:
            yield window


def _with_pauses(items: Iterable[T], read_ahead: int) -> Iterator[T | None]:
    """The items, and None wherever the next item is slow to arrive."""
    arrived: queue.Queue[T | Exception] = queue.Queue(read_ahead)

    def read() -> None:
        try:
            for item in items:
                arrived.put(item)
            arrived.put(StopIteration())
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            item = arrived.get(timeout=_PIPE_TIMEOUT_SECONDS)
        except queue.Empty:
            yield None
            item = arrived.get()
        if isinstance(item, StopIteration):
            return
        if isinstance(item, Exception):
            raise item
        yield item


def open_inputs(
    arguments: Arguments,
    chat: bool = False,
    beside: Sequence[Column] = (),
    keep_bad_rows: bool = False,
    answers_rows: bool = False,
    version: int = INPUT_VERSION,
) -> Source:
    """Opens a command's inputs. Each row holds an input, followed by the columns `beside`.

    With `answers_rows`, each row gets an output line, even if only its other fields are filled.
    A file is read through once here, so that a bad line is reported before the weights load.
    """
    flags = arguments.flags
    path = input_path(arguments)
    if "limit" in flags:
        require_whole("limit", flags["limit"], 0)
    keeps_blanks = flags.get("keep_blank_lines", False)
    prefix = flags.get("prefix", "")
    defaults = ReadOptions(
        keep_blank_lines=keeps_blanks,
        chat=chat,
        quoting=flags.get("quoting"),
        keep_fields=flags.get("keep_field", ()),
        keep_bad_rows=keep_bad_rows,
        keep_rows_with_data=answers_rows and version > 1,
        version=version,
    )
    columns = [] if path is None else [Column(path, flags.get("field")), *beside]
    has_pipe = any(is_pipe(column.path) for column in columns)

    def read(options: ReadOptions) -> Iterator[Row]:
        given = (Row(line, (text,)) for line, text in enumerate(arguments.texts, 1))
        found = read_rows(columns, options) if columns else given
        for row in itertools.islice(found, flags.get("limit")):
            if flags.get("ignore_row_settings"):
                row = row._replace(settings={})
            is_empty = not row.error and row.contents[0] == "" and not beside
            if row.error or (is_empty and (keeps_blanks or row.has_data)):
                yield row._replace(contents=())
            else:
                yield _prefixed(row, prefix, options)

    def rows(tokenizer: "Tokenizer | None") -> Iterator[Row]:
        keeps_spaces = tokenizer is not None and tokenizer.keeps_spaces
        options = dataclasses.replace(defaults, keep_spaces=keeps_spaces, warns=has_pipe)
        return _with_every_kept_field(read(options), options)

    if has_pipe:
        return Source(rows, None, interactive=path == "-" and sys.stdin.isatty())
    return _with_statistics(Source(rows, None), read(defaults), defaults.keep_fields)


def _prefixed(row: Row, prefix: str, options: ReadOptions) -> Row:
    content, *others = row.contents
    try:
        return row._replace(contents=(with_prefix(content, prefix, f"Line {row.line}"), *others))
    except Error as error:
        return options.bad_row(row.line, error, row.kept)


def _with_every_kept_field(rows: Iterator[Row], options: ReadOptions) -> Iterator[Row]:
    """Fills a missing kept field with None, and warns: a pipe has no first pass to catch typos."""
    unreported = set(options.keep_fields)
    for row in rows:
        for name in unreported - row.kept.keys() if row.contents else ():
            unreported.remove(name)
            options.warn(f"Line {row.line} has no field {name}; keeping null for such lines.")
        yield row._replace(kept={name: row.kept.get(name) for name in options.keep_fields})


def _with_statistics(source: Source, rows: Iterator[Row], keep_fields: Sequence[str]) -> Source:
    """Adds statistics from a first pass. A fault in every row is refused as a wrong flag."""
    total = max_bytes = sum_bytes = 0
    digest = xxhash.xxh3_128()
    unseen = set(keep_fields)
    first_error = ""
    has_settings = False
    for row in rows:
        size = _num_bytes(row)
        total += 1
        max_bytes = max(max_bytes, size)
        sum_bytes += size
        digest.update(row.to_bytes())
        unseen -= row.kept.keys()
        first_error = first_error or row.error
        has_settings |= bool(row.settings)
    if first_error and not max_bytes:
        raise Error(first_error)
    if unseen and max_bytes:
        raise Error(f"No input has a field {min(unseen)}; correct keep_field, or leave it out.")
    mean_bytes = sum_bytes / max(1, total)
    fingerprint = digest.hexdigest()
    return source._replace(
        total=total,
        max_bytes=max_bytes,
        mean_bytes=mean_bytes,
        fingerprint=fingerprint,
        has_settings=has_settings,
    )


def _num_bytes(row: Row) -> int:
    """An upper bound on the input's number of tokens."""
    return len(str(row.contents[0]).encode(errors="replace")) if row.contents else 0


def input_path(arguments: Arguments) -> str | None:
    """None if the inputs are the command's arguments."""
    path = arguments.flags.get("input")
    if path is not None and arguments.texts:
        raise Error("Both input and text arguments were given; use one or the other.")
    if path is not None or arguments.texts:
        return path
    if sys.stdin is None or sys.stdin.isatty():
        raise Error("There is no text; give it as arguments, or name a file with --input.")
    return "-"
