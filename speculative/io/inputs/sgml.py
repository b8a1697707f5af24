"""WMT's SGML, and its later XML: an input in each <seg> element of the source."""

import html
import html.parser
import re
from collections.abc import Iterable, Iterator

from speculative.errors import Error
from speculative.io.inputs.records import MAX_LENGTH, Fields, Row, too_long
from speculative.io.inputs.text import Line

# The test sets leave many an & unescaped, so only a whole reference counts as one.
_REFERENCE = re.compile(r"&#?\w{1,8};")
_TRANSLATIONS = ("ref", "hyp")  # They stand beside each document's source since 2021.


class _Segments(html.parser.HTMLParser):
    CDATA_CONTENT_ELEMENTS = ("seg",)  # type: ignore[misc,assignment]  # A < inside is text.

    def __init__(self) -> None:
        super().__init__(convert_charrefs=True)
        self.finished: list[tuple[int, str]] = []
        self.open_line: int | None = None  # Of the segment that is being read.
        self.is_tmx = self.has_translations = False
        self._in_translation = False
        self._text = ""

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.is_tmx |= tag == "tmx"
        self._in_translation |= tag in _TRANSLATIONS
        self.has_translations |= self._in_translation
        if tag == "seg" and not self._in_translation:
            self.open_line, self._text = self.getpos()[0], ""

    def handle_data(self, data: str) -> None:
        if self.open_line:
            self._text += data

    def handle_endtag(self, tag: str) -> None:
        self._in_translation &= tag not in _TRANSLATIONS
        if tag == "seg" and self.open_line:
            self.finished.append((self.open_line, self._text))
            self.open_line = None


def read(lines: Iterable[Line], name: str, fields: Fields) -> Iterator[Row]:
    parser, found = _Segments(), False
    for batch in _through_a_tag(lines, name, parser):
        try:
            parser.feed(batch.text)
        except AssertionError as error:  # How the parser refuses a malformed declaration.
            raise Error(f"Line {batch.number} of {name} is not valid SGML; correct it.") from error
        if parser.is_tmx:
            raise Error(f"{name} is TMX, which is not read; export its text as CSV or JSON Lines.")
        if parser.has_translations and (len(fields) > 1 or any(fields)):
            raise Error(
                f"Only the source segments of {name} are read; leave field out, and give "
                "references in a file of their own."
            )
        for line, raw in parser.finished:
            if "<seg" in raw:
                raise _unclosed(line, name)
            found, content = True, _REFERENCE.sub(lambda match: html.unescape(match[0]), raw)
            yield Row(line, (content.strip(),) * len(fields) if content.strip() else ())
        parser.finished.clear()
        if len(parser.rawdata) > MAX_LENGTH:
            raise too_long(parser.open_line or batch.number, name)
    if parser.open_line:
        raise _unclosed(parser.open_line, name)
    if not found:
        raise Error(f"{name} has no <seg> elements; give plain text a name that ends in .txt.")


def _through_a_tag(lines: Iterable[Line], name: str, parser: _Segments) -> Iterator[Line]:
    """Joins lines until the open tag or segment ends: the parser rereads it at each feed."""
    waiting: list[str] = []
    length = 0
    for number, line in lines:
        waiting.append(line)
        length += len(line)
        if length > MAX_LENGTH:
            raise too_long(parser.open_line or number - len(waiting) + 1, name)
        if ("</seg" if parser.open_line else ">") in line.lower():
            yield Line(number, "".join(waiting))
            waiting, length = [], 0


def _unclosed(line: int, name: str) -> Error:
    return Error(f"Line {line} of {name} has a <seg> that is not closed; add </seg>.")
