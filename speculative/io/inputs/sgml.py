"""WMT's SGML, and its later XML: an input in each <seg> element of the source."""

import html
import html.parser
import re
from collections.abc import Iterator

from speculative.errors import Error
from speculative.io.inputs.records import MAX_LENGTH, Fields, ReadOptions, Row, too_long
from speculative.io.inputs.text import TextFile

# The test sets leave many an & unescaped, so only an entity with its semicolon is decoded.
_ENTITY = re.compile(r"&#?\w{1,8};")
_TRANSLATIONS = ("ref", "hyp")  # Since 2021, these elements follow each document's source.


class _Parser(html.parser.HTMLParser):
    CDATA_CONTENT_ELEMENTS = ("seg",)  # type: ignore[misc,assignment]  # A < inside is text.

    def __init__(self, name: str, fields: Fields) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.segment_line = 0  # Where the open <seg> starts, if there is one.
        self._name = name
        self._fields = fields
        self._text = ""
        self._in_translation = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag == "tmx":
            raise Error(f"{self._name} is TMX, which is not read; export it as CSV or JSON Lines.")
        self._in_translation |= tag in _TRANSLATIONS
        if self._in_translation and (len(self._fields) > 1 or any(self._fields)):
            raise Error(
                f"Only the source segments of {self._name} are read; leave field out, and give "
                "references in a file of their own."
            )
        if tag == "seg" and not self._in_translation:
            self.segment_line = self.getpos()[0]
            self._text = ""

    def handle_data(self, data: str) -> None:
        if self.segment_line:
            self._text += data

    def handle_endtag(self, tag: str) -> None:
        self._in_translation &= tag not in _TRANSLATIONS
        if tag == "seg" and self.segment_line:
            if "<seg" in self._text:
                raise _unclosed(self.segment_line, self._name)
            text = _ENTITY.sub(lambda match: html.unescape(match[0]), self._text).strip()
            self.rows.append(Row(self.segment_line, (text,) * len(self._fields)))
            self.segment_line = 0


def read(file: TextFile, fields: Fields, options: ReadOptions) -> Iterator[Row]:
    parser = _Parser(file.name, fields)
    name = file.name
    is_empty = True
    for block in file.blocks:
        try:
            parser.feed(block)
        except AssertionError as error:  # How the parser refuses a malformed declaration.
            line = parser.getpos()[0]
            raise Error(f"Line {line} of {name} is not valid SGML; correct it.") from error
        is_empty &= not parser.rows
        for row in parser.rows:
            is_long = len(row.contents[0]) > MAX_LENGTH
            yield options.bad_row(row.line, too_long(row.line, name)) if is_long else row
        parser.rows.clear()
        if len(parser.rawdata) > options.most_held:
            raise too_long(parser.getpos()[0], name)
    if parser.segment_line:
        raise _unclosed(parser.segment_line, name)
    if is_empty:
        raise Error(f"{name} has no <seg> elements; give plain text a name that ends in .txt.")


def _unclosed(line: int, name: str) -> Error:
    return Error(f"Line {line} of {name} has a <seg> that is not closed; add </seg>.")
