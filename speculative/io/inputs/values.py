"""Selects the fields of a row of JSON or Parquet."""

from collections.abc import Iterator
from typing import cast

from speculative.errors import Error, excerpt
from speculative.io.inputs.records import (
    Content,
    Fields,
    ReadOptions,
    Row,
    field_error,
    matching_names,
)
from speculative.options import request_settings

_LISTED_DEPTH = 4  # Levels of nested fields that an error message lists.
REQUEST_INPUTS = ("messages", "prompt")  # An object whose input has such a name is a request.
_REQUEST_WRAPPERS = ("body", "params")  # In a batch file, they hold a request and nothing else.


def to_row(line: int, value: object, fields: Fields, options: ReadOptions, where: str) -> Row:
    kept = {name: found[0] for name in options.keep_fields if (found := _find(value, name))}
    try:
        contents, settings = _select(value, fields, options, where)
        return Row(line, contents, kept, settings=settings, has_data=_has_data(value))
    except Error as error:
        return options.bad_row(line, error, kept)


def _has_data(value: object) -> bool:
    pending = [value]  # Not by recursion, since JSON may be nested deeply.
    while pending:
        if isinstance(item := pending.pop(), dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif item.strip() if isinstance(item, str) else item is not None:
            return True
    return False


def _select(
    row: object, fields: Fields, options: ReadOptions, where: str
) -> tuple[tuple[Content, ...], dict[str, object]]:
    """The content of each field, and the row's settings. An empty row has no contents."""
    if isinstance(row, dict) and all(cell in ("", None) for cell in row.values()):
        return (), {}
    if options.chat and isinstance(row, dict) and _children(row, "messages"):
        fields = [field or "messages" for field in fields]
    first, *others = (_pick(row, field, where) for field in fields)
    # A null input is a blank line. A null reference is refused, as it would distort a metric.
    found = [_checked(value, options, where) for value in ("" if first is None else first, *others)]
    if not found[0]:
        return tuple(found), {}
    request, has_data = _request(row, fields[0]) if options.version > 1 else ({}, True)
    prompt_fields = {
        name: request[name]
        for name in request_settings.FOR_PROMPT
        if request.get(name) not in (None, "", [], {})
    }
    settings = request_settings.of_request(request, has_data)
    if not options.chat:  # Only a template could follow them, so they count as unknown settings.
        return tuple(found), settings | prompt_fields
    if tools := next(iter(_children(row, "tools")), None):
        prompt_fields = {"tools": tools} | prompt_fields
    if prompt_fields:
        found[0] = {"messages": found[0], **prompt_fields}
    return tuple(found), settings


def _request(row: object, field: str | None) -> tuple[dict[str, object], bool]:
    """The input's sibling fields if the row is a request, and whether some may be plain data."""
    path, _, name = (field or "").strip().casefold().rpartition(".")
    parent = next(iter(_find(row, path)), None) if path else row
    if not isinstance(parent, dict):
        return {}, True
    is_wrapped = path in _REQUEST_WRAPPERS and "model" in parent
    if not (is_wrapped or name in REQUEST_INPUTS):
        return {}, True
    return {key: value for key, value in parent.items() if key.casefold() != name}, not is_wrapped


def is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value


def is_index(field: str | None) -> bool:
    return field is not None and field.isdecimal() and len(field) < 10


def _pick(row: object, field: str | None, where: str) -> object:
    if field is None:
        value = row
        while isinstance(value, dict) and len(value) == 1:
            (value,) = value.values()
        cause = "has several fields"
    elif isinstance(row, dict) or (isinstance(row, list) and is_index(field)):
        found = _find(row, field)
        if len(found) != 1:
            cause = "has several fields" if found else f"has no field {field}"
            raise field_error(where, cause, _field_names(row))
        (value,) = found
        cause = f"has several fields in {field}"
    else:
        return row  # A bare string or list of ids has no fields to choose from.
    if isinstance(value, dict):
        raise field_error(where, cause, _field_names(row))
    return value


def _find(value: object, path: str) -> list[object]:
    """What `path` names: a key, or else keys and indexes joined by dots."""
    if found := _children(value, path):
        return found
    for dot in reversed([index for index, character in enumerate(path) if character == "."]):
        for child in _children(value, path[:dot]):
            if found := _find(child, path[dot + 1 :]):
                return found
    return []


def _children(value: object, name: str) -> list[object]:
    if isinstance(value, dict):
        keys = list(value)
        return [value[keys[index]] for index in matching_names(name, keys)]
    if isinstance(value, list) and is_index(name):
        return value[int(name) : int(name) + 1]
    return []


def _field_names(value: object, depth: int = _LISTED_DEPTH) -> Iterator[str]:
    if isinstance(value, list):
        yield from map(str, range(len(value)))
    elif isinstance(value, dict):
        for key, child in value.items():
            if isinstance(child, dict) and child and depth:
                yield from (f"{key}.{name}" for name in _field_names(child, depth - 1))
            else:
                yield key


def _checked(value: object, options: ReadOptions, where: str) -> Content:
    if isinstance(value, str):
        return value
    remedy = "give text or a list of token ids"
    if isinstance(value, list):
        if all(isinstance(item, int) for item in value):
            return value
        if all(map(is_message, value)):
            if options.chat:
                return cast(Content, value)
            remedy = "add --chat to read a list of messages"
        elif all(isinstance(item, dict) and "from" in item for item in value):  # ShareGPT's.
            remedy = "give each message a role and a content, in place of from and value"
        elif all(isinstance(item, str | dict) for item in value):
            remedy = "pick one of its items by ending field with a number, counted from 0"
    raise Error(f"{where} holds {'null' if value is None else excerpt(value)}; {remedy}.")
