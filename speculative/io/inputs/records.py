"""What the readers of every format take and give."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from speculative.errors import Error, logger, shortened

MAX_LENGTH = 1_000_000  # Characters in a line, a cell or a JSON value.
QUOTINGS = ("csv", "none")

Message = dict[str, object]  # A turn of a chat, with its role.
Content = str | list[int] | list[Message] | dict[str, object]  # The last has messages and tools.
Fields = Sequence[str | None]  # None stands for a row's only field.


class Record(NamedTuple):
    line: int  # Where the input starts in its file; in Parquet, the row's number.
    content: Content


class Row(NamedTuple):
    line: int
    contents: tuple[Content, ...]  # One for each field that was asked for; none if it is blank.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a file."""

    keep_blank_lines: bool = False  # A blank row gives "" and is not skipped.
    keep_spaces: bool = False  # Lines and cells are not stripped.
    chat: bool = False  # An input may be a list of messages.
    quoting: str | None = None  # Of a table: one of QUOTINGS, or None to judge from the file.
    warns: bool = True  # False for a second pass over the same file.

    def warn(self, message: str) -> None:
        if self.warns:
            logger.warning("%s", message)

    def note(self, message: str) -> None:
        if self.warns:
            logger.info("%s", message)

    def trimmed(self, text: str) -> str:
        return text if self.keep_spaces else text.strip()


def with_prefix(content: Content, prefix: str, where: str) -> Content:
    """Only text takes one, with or without tools beside it."""
    if isinstance(content, dict) and isinstance(text := content["messages"], str):
        return content | {"messages": prefix + text}
    if prefix and not isinstance(content, str):
        raise Error(f"{where} is not plain text, so it takes no prefix; leave it out.")
    return prefix + content if isinstance(content, str) else content


def is_blank(content: Content) -> bool:
    return isinstance(content, str) and not content.strip()


def matching_names(field: str, names: Sequence[str]) -> list[int]:
    """The places of `field` among `names`. Case and spaces count only between rivals."""
    wanted = field.strip().casefold()
    alike = [place for place, name in enumerate(names) if name.strip().casefold() == wanted]
    return [place for place in alike if names[place] == field] or alike


def field_error(where: str, cause: str, names: Iterable[str]) -> Error:
    return Error(f"{where} {cause}; set field to one of: {shortened(', '.join(names))}.")


def too_long(line: int, name: str) -> Error:
    return Error(
        f"Line {line} of {name} has an input of over {MAX_LENGTH:,} characters; "
        "split it into lines."
    )
