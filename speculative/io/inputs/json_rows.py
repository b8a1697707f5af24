"""JSON Lines, or a JSON array of any size, a row at a time."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator

import ijson

from speculative.errors import Error
from speculative.io.inputs import values
from speculative.io.inputs.records import MAX_LENGTH, Fields, ReadOptions, Row, too_long
from speculative.io.inputs.text import TextFile

# ijson's C back end turns half a surrogate pair into "?". The Python one reads as `json` does.
_PARSER = ijson.get_backend("python")
# Chunks end at each newline, for line numbers, and at each quote, where ijson frees its buffer.
_CHUNK = re.compile(r'[^"\n]*["\n]|[^"\n]+')
_JSON_ERRORS = (ValueError, RecursionError, ijson.JSONError)

_Event = tuple[str, object]  # ijson's kind and value.


def read(file: TextFile, first_line: str, fields: Fields, options: ReadOptions) -> Iterator[Row]:
    reader = _Reader(file, fields, options)
    if first_line.startswith("{"):
        first_line = file.peek(lambda text: "\n" in text.lstrip()).lstrip().partition("\n")[0]
    try:
        is_lines = not first_line[json.JSONDecoder().raw_decode(first_line)[1] :].strip()
    except _JSON_ERRORS:
        is_lines = first_line.startswith("{") and len(first_line) > MAX_LENGTH
    return reader.rows(reader.parse_lines() if is_lines else reader.parse_document())


class _Reader:
    """Each top-level value is a row, or else a list of rows."""

    def __init__(self, file: TextFile, fields: Fields, options: ReadOptions) -> None:
        self._file = file
        self._fields = fields
        self._options = options
        self._line = 1  # The parser's position.
        self._row_line = self._row_length = 0  # These describe the row that is being parsed.
        self._has_list_of_texts = False

    def rows(self, parsed: Iterator[tuple[int, object]]) -> Iterator[Row]:
        name = self._file.name
        try:
            for line, value in parsed:
                if self._row_length > MAX_LENGTH:
                    value = too_long(line, name)
                self._row_line = self._row_length = 0
                if isinstance(value, Error):
                    yield self._options.bad_row(line, value)
                else:
                    where = f"Line {line} of {name}"
                    yield values.to_row(line, value, self._fields, self._options, where)
        except _JSON_ERRORS as error:
            raise self._invalid() from error

    def parse_lines(self) -> Iterator[tuple[int, object]]:
        """A line that is not JSON gives an `Error` as its value."""
        for line, text, is_too_long in self._file.lines():
            self._line = line
            if is_too_long:
                yield line, too_long(line, self._file.name)
                continue
            try:
                value = json.loads(text) if text.strip() else {}
            except _JSON_ERRORS:
                value = self._invalid()
            value = {} if value == [] else value  # A blank row.
            is_array = isinstance(value, list) and self._holds_rows(value[0])
            yield from ((line, row) for row in (value if is_array else [value]))

    def parse_document(self) -> Iterator[tuple[int, object]]:
        events = self._events()
        for event in events:
            if event[0] != "start_array":
                yield self._value(event, events)
                continue
            line = self._line
            inside = itertools.takewhile(lambda e: e[0] != "end_array", events)
            items = (self._value(opening, events) for opening in inside)
            if first := next(items, None):
                rows = itertools.chain([first], items)
                yield from rows if self._holds_rows(first[1]) else [(line, [v for _, v in rows])]

    def _invalid(self) -> Error:
        return Error(
            f"Line {self._row_line or self._line} of {self._file.name} is not valid JSON; give one "
            "JSON value a line, one array, or text in a .txt file."
        )

    def _events(self) -> Iterator[_Event]:
        events = ijson.sendable_list()
        parser = _PARSER.basic_parse_coro(events, multiple_values=True, use_float=True)
        try:
            for chunk in itertools.chain.from_iterable(map(_CHUNK.findall, self._file.blocks)):
                self._row_length += len(chunk)
                if self._row_length > self._options.most_held:
                    raise too_long(self._row_line or self._line, self._file.name)
                parser.send(chunk.encode())
                yield from events
                events.clear()
                self._line += chunk.endswith("\n")
            parser.close()
            yield from events
        finally:
            with contextlib.suppress(*_JSON_ERRORS):  # Closed early, ijson reports incomplete JSON.
                parser.close()

    def _value(self, opening: _Event, events: Iterator[_Event]) -> tuple[int, object]:
        self._row_line = self._row_line or self._line
        builder = ijson.ObjectBuilder()
        depth = 0
        for kind, value in itertools.chain([opening], events):
            builder.event(kind, value)
            depth += kind.startswith("start_") - kind.startswith("end_")
            if not depth:
                break
        return self._row_line, builder.value

    def _holds_rows(self, first_item: object) -> bool:
        """Whether a list holds rows. If not, it is one row of token ids, messages or columns."""
        if isinstance(first_item, dict):
            return any(self._fields) or not values.is_message(first_item)
        if isinstance(first_item, str) and not any(map(values.is_index, self._fields)):
            if self._has_list_of_texts:
                raise Error(
                    f"Line {self._line} of {self._file.name} is a second list of texts; set field "
                    "to 0 for the first text of each list, or put all the inputs in one list."
                )
            self._has_list_of_texts = True
            return True
        return isinstance(first_item, list)
