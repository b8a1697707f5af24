"""The types and messages that the readers of all formats share."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from speculative.errors import Error, logger, shortened

MAX_LENGTH = 1_000_000  # Characters in a line, a cell or a JSON value.
# The version of the rules that turn a file into rows and prompts. Stored work resumes under the
# version that it began with.
INPUT_VERSION = 2

# Content is text, token ids, chat messages, or a dict with `messages` and fields such as `tools`.
Content = str | list[int] | list[dict[str, object]] | dict[str, object]
Fields = Sequence[str | None]  # None stands for a row's only field.


class Row(NamedTuple):
    line: int  # Where the row starts in its file; in Parquet, the row's number.
    contents: tuple[Content, ...]  # One for each field that was asked for.
    kept: Mapping[str, object] = {}  # Those of `ReadOptions.keep_fields` that the row has.
    error: str = ""  # Why the row could not be read. Then it has no contents.
    # A request's decoding settings, under the names that the row uses.
    settings: Mapping[str, object] = {}
    has_data: bool = False  # Whether any field of the row is filled, asked for or not.

    def to_bytes(self) -> bytes:
        """The bytes to digest. The error is left out, since it names the file, which may move."""
        settings = [self.settings] if self.settings else []
        return json.dumps([self.line, self.contents, self.kept, *settings], default=str).encode()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    keep_blank_lines: bool = False  # A blank row gives "" and is not skipped.
    keep_rows_with_data: bool = False  # Like that, but only for a row with other fields filled.
    keep_spaces: bool = False  # Lines and cells are not stripped.
    chat: bool = False  # An input may be a list of messages.
    quoting: str | None = None  # Of a table: "csv", "none", or None to detect it.
    keep_fields: Sequence[str] = ()  # Read into `Row.kept`, whatever they hold.
    keep_bad_rows: bool = False  # A fault within one row gives a `Row.error`, and is not raised.
    warns: bool = True  # False for a second pass over the same file.
    version: int = INPUT_VERSION

    @property
    def most_held(self) -> int:
        """The most characters that a parser may buffer. To skip a long row, it must hold it."""
        return 16 * MAX_LENGTH if self.keep_bad_rows else MAX_LENGTH

    def warn(self, message: str) -> None:
        if self.warns:
            logger.warning("%s", message)

    def note(self, message: str) -> None:
        if self.warns:
            logger.info("%s", message)

    def bad_row(self, line: int, error: Error, kept: Mapping[str, object] | None = None) -> Row:
        if not self.keep_bad_rows:
            raise error
        return Row(line, (), kept or {}, str(error))

    def trimmed(self, text: str) -> str:
        return text if self.keep_spaces else text.strip()


def matching_names(field: str, names: Sequence[str]) -> list[int]:
    """The indices of `field` in `names`. Case and spaces matter only if several names match."""
    wanted = field.strip().casefold()
    matches = [index for index, name in enumerate(names) if name.strip().casefold() == wanted]
    return [index for index in matches if names[index] == field] or matches


def field_error(where: str, cause: str, names: Iterable[str]) -> Error:
    return Error(f"{where} {cause}; set field to one of: {shortened(', '.join(names))}.")


def too_long(line: int, name: str) -> Error:
    return Error(
        f"Line {line} of {name} has an input of over {MAX_LENGTH:,} characters; "
        "split it into lines."
    )
