"""JSON Lines, or a JSON array of any size, a row at a time."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator

import ijson

from speculative.errors import Error
from speculative.io.inputs import text, values
from speculative.io.inputs.records import MAX_LENGTH, Fields, ReadOptions, Row, too_long
from speculative.io.inputs.text import Line

# ijson's C back end turns half a surrogate pair into "?". This one reads strings as `json` does.
_PARSER = ijson.get_backend("python")
# It lets go of what it has read only when a part ends outside a string.
_UP_TO_A_QUOTE = re.compile(r'[^"]*"|[^"]+')
_OPENINGS, _CLOSINGS = ("start_map", "start_array"), ("end_map", "end_array")
_FAULTS = (ValueError, RecursionError, ijson.JSONError)

_Event = tuple[int, str, object]  # A line's number, and ijson's kind and value.


def read(
    pieces: Iterable[Line], first: Line, name: str, fields: Fields, reading: ReadOptions
) -> Iterator[Row]:
    """`first` is the first piece that is not blank."""
    rows = _Rows(name, fields, reading)
    if _is_whole_value(first):
        return rows.of_lines(text.whole_lines(pieces, name))
    return rows.of_document(pieces)


def _is_whole_value(line: Line) -> bool:
    with contextlib.suppress(*_FAULTS):
        json.loads(line.text)
        return True
    return False


class _Rows:
    """Each value at the top of the file is a row, or else a list of rows."""

    def __init__(self, name: str, fields: Fields, reading: ReadOptions) -> None:
        self._name, self._fields, self._reading = name, fields, reading
        self._lists_of_texts = 0
        self._value_line: int | None = None  # Where the value that is being read began.
        self._position = self._value_start = 0  # In characters, to the nearest piece.

    def of_lines(self, lines: Iterable[Line]) -> Iterator[Row]:
        for number, line in lines:
            if not line.strip():
                yield Row(number, ())
                continue
            try:
                value = json.loads(line)
            except _FAULTS as error:
                raise self._not_json(number) from error
            if isinstance(value, list) and (not value or self._lists_rows(value[0], number)):
                yield from (self._row(number, item) for item in value)
            else:
                yield self._row(number, value)

    def of_document(self, pieces: Iterable[Line]) -> Iterator[Row]:
        events = self._events(pieces)
        for event in events:
            line, kind, _ = event
            if kind != "start_array":
                yield self._row(*self._value(event, events))
                continue
            items = self._items(events)
            if first := next(items, None):
                items = itertools.chain([first], items)
                if self._lists_rows(first[1], line):
                    yield from itertools.starmap(self._row, items)
                else:
                    yield self._row(line, self._gathered(items, line))

    def _row(self, line: int, value: object) -> Row:
        where = f"Line {line} of {self._name}"
        return Row(line, values.contents(value, self._fields, self._reading, where))

    def _lists_rows(self, first_item: object, line: int) -> bool:
        """Whether a list holds rows. If not, it is one row of ids, of messages or of columns."""
        if isinstance(first_item, dict):
            return any(self._fields) or not values.is_message(first_item)
        if isinstance(first_item, str) and not any(map(values.is_index, self._fields)):
            self._lists_of_texts += 1
            if self._lists_of_texts > 1:
                raise Error(
                    f"Line {line} of {self._name} is a second list of texts; set field to 0 for "
                    "the first text of each list, or put all the inputs in one list."
                )
            return True
        return isinstance(first_item, list)

    def _events(self, pieces: Iterable[Line]) -> Iterator[_Event]:
        events = ijson.sendable_list()
        parser = _PARSER.basic_parse_coro(events, multiple_values=True, use_float=True)
        number = 1
        try:
            for number, piece in pieces:
                self._position += len(piece)
                for part in _UP_TO_A_QUOTE.findall(piece):
                    parser.send(part.encode())
                yield from ((number, kind, value) for kind, value in events)
                events.clear()
                if self._position - self._value_start > MAX_LENGTH + text.PIECE_LENGTH:
                    raise too_long(self._value_line or number, self._name)
            parser.close()
            yield from ((number, kind, value) for kind, value in events)
        except _FAULTS as error:
            yield from ((number, kind, value) for kind, value in events)  # These came before it.
            raise self._not_json(self._value_line or number) from error
        finally:
            with contextlib.suppress(*_FAULTS):  # Closed early, it finds the JSON incomplete.
                parser.close()

    def _items(self, events: Iterator[_Event]) -> Iterator[tuple[int, object]]:
        while (event := next(events))[1] != "end_array":
            yield self._value(event, events)

    def _value(self, opening: _Event, events: Iterator[_Event]) -> tuple[int, object]:
        self._value_line = line = opening[0]
        builder, depth = ijson.ObjectBuilder(), 0
        for _, kind, value in itertools.chain([opening], events):
            builder.event(kind, value)
            depth += (kind in _OPENINGS) - (kind in _CLOSINGS)
            if not depth:
                break
        self._value_line, self._value_start = None, self._position
        return line, builder.value

    def _gathered(self, items: Iterable[tuple[int, object]], line: int) -> list[object]:
        """A list that is one row, held to a row's limit."""
        gathered, start = [], self._value_start
        for _, item in items:
            gathered.append(item)
            self._value_line, self._value_start = line, start
        self._value_line, self._value_start = None, self._position
        return gathered

    def _not_json(self, line: int) -> Error:
        return Error(
            f"Line {line} of {self._name} is not valid JSON; give one JSON value a line, "
            "one array, or text in a .txt file."
        )
