"""A command's inputs: its arguments, a file, or standard input."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from speculative.cli.flags import Arguments
from speculative.errors import Error
from speculative.io.inputs import (
    Column,
    Content,
    ReadOptions,
    Row,
    is_blank,
    is_pipe,
    read_rows,
    with_prefix,
)
from speculative.options import Options
from speculative.validation import require_whole

if TYPE_CHECKING:
    from speculative.loading.target import Target
    from speculative.text import Tokenizer


class Source(NamedTuple):
    # The rows, with their spaces kept if the tokenizer tells them apart. A kept blank row is empty.
    rows: Callable[["Tokenizer | None"], Iterator[Row]]
    total: int | None  # Unknown for a pipe.
    typed: bool  # Whether a person is typing them, and expects an answer to each.
    largest: int = 0  # Of the inputs' `_size`. Unknown for a pipe.

    def refuse_long_inputs(self, target: "Target", options: Options) -> None:
        """Before the weights load. Most inputs are too small to need the tokenizer for that."""
        from speculative.input_processor import InputProcessor

        input_processor = InputProcessor.of(target)
        safe = input_processor.most_tokens(options) // 2  # A chat template adds some.
        if options.max_input_tokens or self.largest <= safe:
            return
        for line, contents in self.rows(input_processor.tokenizer):
            if contents and _size(given := contents[0]) > safe:
                label = f"Line {line}"
                input_processor.fitted(
                    input_processor.read(0, given, options, label), given, options, label
                )


def open_inputs(arguments: Arguments, chat: bool = False, beside: Sequence[Column] = ()) -> Source:
    """Each row has an input, and then the columns `beside` it.

    A file is read through once here, so that a fault in it shows before the weights load.
    """
    flags, path = arguments.flags, input_path(arguments)
    if "limit" in flags:
        require_whole("limit", flags["limit"], 0)
    keeps_blanks, prefix = flags.get("keep_blank_lines", False), flags.get("prefix", "")
    usual = ReadOptions(keep_blank_lines=keeps_blanks, chat=chat, quoting=flags.get("quoting"))
    columns = [] if path is None else [Column(path, flags.get("field")), *beside]
    has_pipe = any(is_pipe(column.path) for column in columns)

    def read(reading: ReadOptions) -> Iterator[Row]:
        given = (Row(line, (text,)) for line, text in enumerate(arguments.texts, 1))
        found = read_rows(columns, reading) if columns else given
        for line, (content, *others) in itertools.islice(found, flags.get("limit")):
            if keeps_blanks and content == "":
                yield Row(line, ())
            elif columns and prefix and is_blank(content):  # The prefix alone is no input.
                reading.warn(f"Line {line} has no input; skipping it.")
            else:
                yield Row(line, (with_prefix(content, prefix, f"Line {line}"), *others))

    def rows(tokenizer: "Tokenizer | None") -> Iterator[Row]:
        keeps_spaces = tokenizer is not None and tokenizer.keeps_spaces
        return read(dataclasses.replace(usual, keep_spaces=keeps_spaces, warns=has_pipe))

    if has_pipe:
        return Source(rows, None, typed=path == "-" and sys.stdin.isatty())
    total = largest = 0
    for row in read(usual):
        total, largest = total + 1, max(largest, *map(_size, row.contents[:1]), 0)
    return Source(rows, total, False, largest)


def _size(content: Content) -> int:
    """At least its number of tokens."""
    return len(str(content).encode(errors="replace"))


def input_path(arguments: Arguments) -> str | None:
    """None where the inputs are the command's arguments."""
    path = arguments.flags.get("input")
    if path is not None and arguments.texts:
        raise Error("Both input and text arguments were given; use one or the other.")
    if path is not None or arguments.texts:
        return path
    if sys.stdin is None or sys.stdin.isatty():
        raise Error("There is no text; give it as arguments, or name a file with --input.")
    return "-"
