"""Decodes a stream of bytes into lines, without waiting for more than has arrived."""

import codecs
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from speculative.errors import Error
from speculative.io.inputs.records import MAX_LENGTH, ReadOptions, too_long

BLOCK_BYTES = 1 << 16
# As Windows-1252 these bytes are nonsense, such as Ã©, so the file mixes encodings.
_CLEARLY_UTF8 = re.compile(rb"[\xc2\xc3][\xa0-\xbf]|\xe2\x80|(?:[\xc4-\xef][\x80-\xbf]{1,2}){2}")


class Line(NamedTuple):
    number: int
    text: str  # Without the line end.
    # A line that is too long keeps only the parity of its double quotes: its text is one quote if
    # their number was odd, and otherwise empty.
    is_too_long: bool = False


class TextFile:
    """A file to read once, as `lines` or as `blocks`. Blocks split only very long lines."""

    def __init__(
        self, file: io.BufferedIOBase, name: str, is_pipe: bool, options: ReadOptions
    ) -> None:
        self.name = name
        self.is_pipe = is_pipe
        self._options = options
        self._lines_arrived = 0
        self.blocks = self._split(self._decode(file))

    def peek(self, is_enough: Callable[[str], object]) -> str:
        """The start of the text, without consuming it."""
        text = ""
        for block in self.blocks:
            text += block
            if is_enough(text) or len(text) > MAX_LENGTH:
                break
        self.blocks = itertools.chain([text], self.blocks)
        return text

    def lines(self) -> Iterator[Line]:
        """A line that is too long is refused at once, unless bad rows are kept."""
        number = 1
        text = ""
        is_too_long = False
        for block in self.blocks:
            for index, piece in enumerate(block.split("\n")):
                if index:
                    yield Line(number, text, is_too_long)
                    number += 1
                    text = ""
                    is_too_long = False
                text += piece
                if is_too_long or len(text) > MAX_LENGTH:
                    if not self._options.keep_bad_rows:
                        raise too_long(number, self.name)
                    text = '"' * (text.count('"') % 2)
                    is_too_long = True
        if text or is_too_long:
            yield Line(number, text, is_too_long)

    def may_wait_after(self, line: Line) -> bool:
        return self.is_pipe and line.number >= self._lines_arrived

    def _decode(self, file: io.BufferedIOBase) -> Iterator[str]:
        # ASCII says nothing about the encoding, so the first block with other bytes decides.
        while (block := file.read1(BLOCK_BYTES)).isascii():
            if not block:
                return
            yield block.decode()
        utf8 = codecs.getincrementaldecoder("utf-8")("ignore")
        utf8.decode(block)
        # Half a character, or half a byte order mark, would not pass for its encoding.
        while (utf8.getstate()[0] or len(block) < 2) and (byte := file.read(1)):
            block += byte
            utf8.decode(byte)

        from bs4 import UnicodeDammit

        # Latin-1 fits any bytes, which keeps the library from guessing further. Without the
        # padding, the library would overlook the byte order mark of an empty file.
        found = UnicodeDammit(block + b"    ", user_encodings=["utf-8", "cp1252", "latin-1"])
        is_windows = found.original_encoding == "cp1252" and b"\0" not in block
        encoding = found.detector.sniffed_encoding or ("cp1252" if is_windows else "utf-8")
        blocks: Iterator[bytes] = itertools.chain(
            [block], iter(lambda: file.read1(BLOCK_BYTES), b"")
        )
        if encoding == "cp1252":
            self._options.warn(f"{self.name} is not UTF-8; reading it as Windows-1252.")
            blocks = (_CLEARLY_UTF8.sub(b"\0", block) for block in blocks)
        try:
            yield from codecs.iterdecode(blocks, encoding)
        except UnicodeDecodeError as error:
            yield error.object[: error.start].decode(encoding) + "\0"  # `_split` names the line.

    def _split(self, texts: Iterator[str]) -> Iterator[str]:
        newline = partial = ""
        for text in texts:
            text, zero, _ = (partial + text).partition("\0")
            # As for `wc -l`, a carriage return ends a line only in a file without line feeds.
            newline = newline or next((end for end in "\n\r" if end in text), "")
            # Concatenated files have a byte order mark each.
            *lines, partial = (line.lstrip("\n\ufeff") for line in text.split(newline or "\n"))
            self._lines_arrived += len(lines)
            yield "".join(line.rstrip("\r") + "\n" for line in lines)
            if zero:
                raise Error(
                    f"Line {self._lines_arrived + 1} of {self.name} is not text, or not in the "
                    "file's encoding; save the file as UTF-8, or give a gzip or Parquet file a "
                    "name that ends in .gz or .parquet."
                )
            if len(partial) > BLOCK_BYTES:  # A JSON array may be one line of any length.
                yield partial
                partial = ""
        yield partial
