"""Bytes to numbered lines, whatever the encoding and the line ends."""

import io
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import charset_normalizer

from speculative.errors import Error
from speculative.io.inputs.records import MAX_LENGTH, ReadOptions, Row, too_long

BUFFER_BYTES = 1 << 16
PIECE_LENGTH = 1 << 16  # A JSON array may be one line of any length, so lines come in pieces.
_BYTE_ORDER_MARK = "\ufeff"
_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_BYTE_ENCODINGS = ["utf_8", "cp1252"]


class Line(NamedTuple):
    number: int
    text: str  # Ends in "\n", unless it is the file's last or a long line's piece.


class TextFile:
    """A stream of bytes, read once as text. It never waits for more than the next line."""

    def __init__(self, file: io.BufferedReader, name: str, reading: ReadOptions) -> None:
        self.name, self._reading = name, reading
        opening = file.peek(BUFFER_BYTES)
        self._wide_encoding = _wide_encoding(opening)
        encoding = self._wide_encoding or "utf-8"
        head = opening.decode(encoding, errors="replace")
        # As for `wc -l`, a carriage return ends no line, unless the file has no other line ends.
        self._newline = "\r" if "\r" in head and "\n" not in head else "\n"
        self.lines_at_hand = head.count(self._newline)
        self.line_count = 0  # Of those read so far.
        self._warned = False
        self._stream = io.TextIOWrapper(
            file, encoding, errors="surrogateescape", newline=self._newline
        )

    def close(self) -> None:
        self._stream.detach()  # Standard input stays open.

    def pieces(self) -> Iterator[Line]:
        """The lines, with a long one in several pieces."""
        try:
            while piece := self._stream.readline(PIECE_LENGTH):
                if "\0" in piece:
                    raise self._not_text()
                if not (self._wide_encoding or piece.isascii()):
                    piece = self._decode(piece.encode(errors="surrogateescape"))
                is_whole = piece.endswith(self._newline)
                if is_whole:
                    piece = piece.strip("\n").rstrip("\r") + "\n"
                # Joined files have a mark each.
                yield Line(self.line_count + 1, piece.lstrip(_BYTE_ORDER_MARK))
                self.line_count += is_whole
        except UnicodeError as error:
            raise self._not_text() from error

    def _decode(self, line: bytes) -> str:
        """Line by line, because joined files and crawled corpora mix encodings."""
        readings = _readings(line, _BYTE_ENCODINGS)
        if not readings:
            raise self._not_text()
        # The library ranks by how much like prose a reading looks, which formulas do not.
        best = max(readings, key=lambda reading: reading.multi_byte_usage)
        if best.encoding != "utf_8" and not self._warned:
            self._warned = True
            self._reading.warn(f"{self._where()} is not UTF-8; reading such lines as Windows-1252.")
        return str(best)

    def _where(self) -> str:
        return f"Line {self.line_count + 1} of {self.name}"

    def _not_text(self) -> Error:
        return Error(
            f"{self._where()} is not text in UTF-8, UTF-16 or Windows-1252; save it "
            "as UTF-8, or give a gzip or Parquet file a name that ends in .gz or .parquet."
        )


def _readings(data: bytes, encodings: list[str]) -> charset_normalizer.CharsetMatches:
    """`data` in each of the encodings that it is valid in."""
    return charset_normalizer.from_bytes(
        data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False
    )


def _wide_encoding(opening: bytes) -> str | None:
    """UTF-16 or UTF-32, which hold for a whole file."""
    marked, _ = charset_normalizer.utils.identify_sig_or_bom(opening)
    if marked in _WIDE_ENCODINGS:
        return marked
    # Nearly any bytes are valid UTF-16, so it is offered only where a zero byte rules text out.
    best = _readings(opening, _WIDE_ENCODINGS).best() if 0 in opening[:2] else None
    return best.encoding if best else None


def whole_lines(pieces: Iterable[Line], name: str) -> Iterator[Line]:
    line = ""
    for number, piece in pieces:
        line += piece
        if len(line) > MAX_LENGTH + line.endswith("\n"):
            raise too_long(number, name)
        if line.endswith("\n"):
            yield Line(number, line)
            line = ""
    if line:
        yield Line(number, line)


def read(lines: Iterable[Line], copies: int, reading: ReadOptions) -> Iterator[Row]:
    """An input on each line."""
    for number, line in lines:
        content = reading.trimmed(line.removesuffix("\n"))
        yield Row(number, (content,) * copies if content.strip() else ())
