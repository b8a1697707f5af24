"""Reads a JSON schema, and narrows it to one that outlines-core enforces to the letter.

That library reads only the first keyword that it knows in each subschema, and silently drops the
rest. So each keyword is either rewritten to a form that it does enforce, or refused by name.
"""

import functools
import itertools
import json
import os
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from speculative.errors import Error, excerpt, first_line, require_extra, shortened

MAX_BYTES = 1_000_000  # The limit for a schema, an expression, or all choices together.
MAX_SUBSCHEMAS = 10_000  # They are counted with each reference expanded.

_MAX_EXCLUSIVE = 500  # The most parts of a oneOf, since every pair of them is compared.
_ANNOTATIONS = {
    "$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description",
    "discriminator", "example", "examples", "readOnly", "title", "writeOnly",
}  # fmt: skip
_KEYWORDS_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# The keywords in each of these sets change each other's meaning.
_LINKED = ({"properties", "additionalProperties"}, {"items", "prefixItems"})
# The library leaves a bare {} without brackets around its alternatives.
_ANY: dict[str, Any] = {"anyOf": [{}]}

# The library's own formats allow 31 February, and quotes inside an address.
_DATE = (
    "(?:[1-9][0-9]{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)|(?:[1-9][0-9](?:0[48]|[2468][048]|[13579][26])"
    "|(?:[2468][048]|[13579][26])00)-02-29)"
)
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_MINUTE})"
_HOST = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": rf"[\w+-]+(?:\.[\w+-]+)*@{_HOST}",
    "uri": rf"https?://{_HOST}(?::[0-9]{{1,4}})?(?:/(?:[\w./?=&+,:~-]|%[0-9A-F]{{2}})*)?",
}

_CHARACTER_SET = re.compile(r"\\[pP]\{\w+\}|\\.|\[(?:\\.|[^\]\\])+\]|\.", re.DOTALL)
_UNESCAPED = r'[^"\\\x00-\x1f]'  # What a JSON string holds as it is.
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # Their meanings in a schema.


class Narrowed(NamedTuple):
    schema: str  # As JSON. Whatever matches it matches the original.
    patterns: dict[str, str]  # The expressions in it, each with the place where it stands.
    literals: tuple[str, ...]  # Its names and constant strings.


def read(given: Any) -> str:
    """The JSON text of a file, JSON text, a dictionary or a pydantic model."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    try:
        if not isinstance(given, Mapping):
            given = json.loads(_content(given))
        text = json.dumps(given, ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise Error(f"json_schema is not JSON ({first_line(error)}); correct it.") from error
    require_small("json_schema", size)
    if not isinstance(given, dict):
        raise Error(f"json_schema is {excerpt(given)}; give a JSON object.")
    return text


def _content(given: str | os.PathLike) -> str | bytes:
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):
        return given
    try:
        with open(os.path.expanduser(given), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Error(
            f"Cannot read the json_schema {excerpt(os.fspath(given))} ({error.strerror}); give a "
            "local file, or JSON text."
        ) from error
    require_small("json_schema", len(content))
    return content


def require_small(option: str, size: int) -> None:
    if size > MAX_BYTES:
        raise Error(f"{option} has over {MAX_BYTES} bytes; give less.")


@functools.lru_cache(256)
def narrowed(text: str) -> Narrowed:
    require_extra("constraints", "json_schema", "jsonschema")
    from jsonschema import Draft202012Validator, exceptions

    root = json.loads(text)
    narrower = _Narrower(root)
    try:
        faults = Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(root)
        if fault := exceptions.best_match(faults):
            place = "/".join(["#", *map(str, fault.absolute_path)])
            raise Error(
                f"json_schema is not valid at {shortened(place)} ({shortened(fault.message)}); "
                "correct it."
            )
        schema = json.dumps(narrower.narrow(root, "#", ()))
    except RecursionError as error:
        raise Error("json_schema is nested too deeply; flatten it.") from error
    return Narrowed(schema, narrower.patterns, tuple(narrower.literals))


def without_anchors(pattern: str) -> str:
    """A whole text is matched anyway, and the library takes no anchor at the start."""
    return re.sub(r"\A(?:\^|\\A)|(?<!\\)(?:\$|\\Z)\Z", "", pattern)


def _refuse(keyword: str, place: str, remedy: str) -> NoReturn:
    raise Error(
        f"json_schema has {shortened(keyword)} at {shortened(place)}, which would not be "
        f"enforced; {remedy}."
    )


class _Narrower:
    """A `place` is a JSON pointer for messages, and `references` are those being expanded."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.patterns: dict[str, str] = {}
        self.literals: list[str] = []
        self._root = root
        self._count = itertools.count(1)

    def narrow(self, schema: Any, place: str, references: tuple[str, ...]) -> dict[str, Any]:
        if next(self._count) > MAX_SUBSCHEMAS:
            raise Error(f"json_schema has over {MAX_SUBSCHEMAS} subschemas; give a smaller one.")
        if schema is not self._root and isinstance(schema, dict) and "$id" in schema:
            _refuse("$id", place, "keep it only at the top")
        rest = _assertions(schema, place)
        if (reference := rest.pop("$ref", None)) is not None:
            if reference in references:
                _refuse(f"recursion through {reference}", place, "write out a fixed depth")
            merged = _merged(rest, self._resolve(reference, place), place)
            return self.narrow(merged, place, (*references, reference))
        if parts := rest.pop("allOf", None):
            merged = functools.reduce(lambda a, b: _merged(a, b, place), parts, rest)
            return self.narrow(merged, place, references)
        for keyword in ("anyOf", "oneOf"):
            if parts := rest.pop(keyword, None):
                options = [
                    self.narrow(_merged(rest, part, place), f"{place}/{keyword}/{i}", references)
                    for i, part in enumerate(parts)
                ]
                if keyword == "oneOf":
                    self._require_exclusive(parts, rest, place)
                return {"anyOf": options}
        if "const" in rest or "enum" in rest:
            return self._enumeration(rest, place)
        return self._typed(rest, place, references)

    def _resolve(self, reference: str, place: str) -> Any:
        anchor, *steps = urllib.parse.unquote(reference).split("/")
        if anchor != "#":
            _refuse(f"the $ref {reference}", place, "copy what it names into $defs")
        found: Any = self._root
        for step in steps:
            children = {str(i): v for i, v in enumerate(found)} if type(found) is list else found
            step = step.replace("~1", "/").replace("~0", "~")
            found = children.get(step) if isinstance(children, dict) else None
        if not isinstance(found, dict | bool):
            raise Error(f"json_schema has no schema at {excerpt(reference)}; correct that $ref.")
        return found

    def _require_exclusive(self, parts: list, shared: dict[str, Any], place: str) -> None:
        """`oneOf` is `anyOf` only where no value can match two of its parts."""

        def plain(schema: Any) -> dict[str, Any]:
            while isinstance(schema, dict) and "$ref" in schema:
                schema = self._resolve(schema["$ref"], place)
            return schema if isinstance(schema, dict) else {}

        def kinds(schema: dict[str, Any]) -> set[str]:
            names = _listed(schema.get("type", shared.get("type", [])))
            return {"number" if name == "integer" else name for name in names}

        def values(schema: dict[str, Any]) -> list:
            return [schema["const"]] if "const" in schema else schema.get("enum", [])

        def differ(a: dict[str, Any], b: dict[str, Any]) -> bool:
            if kinds(a) and kinds(b) and kinds(a).isdisjoint(kinds(b)):
                return True
            if values(a) and values(b):
                return not any(value in values(b) for value in values(a))
            own, others = (part.get("properties", {}) for part in (a, b))
            tags = set(own).intersection(others, a.get("required", []), b.get("required", []))
            are_objects = kinds(a) == kinds(b) == {"object"}
            return are_objects and any(differ(plain(own[t]), plain(others[t])) for t in tags)

        pairs = itertools.combinations(map(plain, parts), 2)
        if len(parts) > _MAX_EXCLUSIVE or not all(itertools.starmap(differ, pairs)):
            _refuse("a oneOf whose parts may overlap", place, "use anyOf")

    def _enumeration(self, schema: dict[str, Any], place: str) -> dict[str, Any]:
        from jsonschema import Draft202012Validator

        simple = {"const", "enum", "type", "minLength", "maxLength", *_BOUNDS}
        if others := schema.keys() - simple:
            _refuse(f"{min(others)} beside enum or const", place, "remove it")
        listed = [schema["const"]] if "const" in schema else schema["enum"]
        rest = Draft202012Validator({k: v for k, v in schema.items() if v is not listed})
        if not (values := [value for value in listed if rest.is_valid(value)]):
            _refuse_as_empty(place)
        return {"anyOf": [self._constant(value, place) for value in values]}

    def _constant(self, value: Any, place: str) -> dict[str, Any]:
        if isinstance(value, dict):  # The library would take its keys for expressions.
            return self._record({k: self._constant(v, place) for k, v in value.items()}, [*value])
        if isinstance(value, list):
            return {"prefixItems": [self._constant(item, place) for item in value]}
        if isinstance(value, int) and abs(value) >= 2**63:
            _refuse("a constant of over 63 bits", place, "make it a string")
        if isinstance(value, str):
            self.literals.append(_escaped(value))
        return {"const": value}

    def _typed(self, schema: dict, place: str, references: tuple[str, ...]) -> dict[str, Any]:
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        if bounds := schema.keys() & _BOUNDS:
            _refuse(min(bounds), place, "remove it, or list the numbers in an enum")
        if unknown := schema.keys() - {"type"}.union(*_KEYWORDS_BY_TYPE.values()):
            _refuse(min(unknown), place, "remove it")
        implied = [name for name, own in _KEYWORDS_BY_TYPE.items() if own & schema.keys()]
        options = []
        for name in _listed(schema.get("type", implied)):
            if name == "object":
                options.append(self._object(schema, place, references))
            elif name == "array":
                options.append(self._array(schema, place, references))
            else:
                options.append(self._string(schema, place) if name == "string" else {"type": name})
        return {"anyOf": options} if options else _ANY

    def _object(self, schema: dict, place: str, references: tuple[str, ...]) -> dict[str, Any]:
        required = schema.get("required", [])
        others = schema.get("additionalProperties", True)
        named = schema.get("properties", {})
        named = named | {name: others for name in required if name not in named}
        if named or others is False:
            values = {
                name: self.narrow(value, f"{place}/properties/{name}", references)
                for name, value in named.items()
                if value is not False or name in required
            }
            return self._record(values, required)
        if others is True:
            return {"type": "object"}
        values = self.narrow(others, f"{place}/additionalProperties", references)
        return {"type": "object", "additionalProperties": values}

    def _record(self, values: dict[str, Any], required: list[str]) -> dict[str, Any]:
        self.literals += map(_escaped, values)
        properties = {_escaped(name): value for name, value in values.items()}
        return {"properties": properties, "required": [*map(_escaped, required)]}

    def _array(self, schema: dict, place: str, references: tuple[str, ...]) -> dict[str, Any]:
        least, most = _limits(schema, "minItems", "maxItems", place)
        items = schema.get("items", True)
        if "prefixItems" in schema or items is False:
            first = schema.get("prefixItems", [])[:most]
            if least > len(first):
                _refuse("minItems past its prefixItems", place, "list every item in prefixItems")
            places = (f"{place}/prefixItems/{i}" for i in itertools.count())
            return {"prefixItems": [self.narrow(item, next(places), references) for item in first]}
        array = {"type": "array", "minItems": least, "maxItems": most}
        if items is True:
            return array
        return array | {"items": self.narrow(items, f"{place}/items", references)}

    def _string(self, schema: dict[str, Any], place: str) -> dict[str, Any]:
        given = sorted(schema.keys() & _KEYWORDS_BY_TYPE["string"])
        if not schema.keys() & {"format", "pattern"}:
            least, most = _limits(schema, "minLength", "maxLength", place)
            lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
            return {"type": "string"} | lengths
        if len(given) > 1:
            _refuse(" beside ".join(given[:2]), place, "say both in one pattern")
        if (pattern := schema.get("pattern", FORMATS.get(schema.get("format", "")))) is None:
            remedy = f"remove it, or use a pattern or one of {', '.join(FORMATS)}"
            _refuse(f"the format {schema['format']}", place, remedy)
        pattern = _CHARACTER_SET.sub(_within_a_string, without_anchors(pattern))
        if "pattern" in schema:
            self.patterns[pattern] = place
        return {"type": "string", "pattern": f"(?:{pattern})"}


def _assertions(schema: Any, place: str) -> dict[str, Any]:
    if schema is False:
        _refuse_as_empty(place)
    given = {} if schema is True else schema
    return {k: v for k, v in given.items() if k not in _ANNOTATIONS and not k.startswith("x-")}


def _merged(first: dict[str, Any], other: Any, place: str) -> dict[str, Any]:
    """One schema that asks for both."""
    second = _assertions(other, place)
    clashes = {name for name in first.keys() & second.keys() if first[name] != second[name]}
    for linked in _LINKED:
        if linked & first.keys() and linked & second.keys():
            clashes |= linked & first.keys()
    if clashes:
        _refuse(f"{min(clashes)} in two schemas for one value", place, "merge them into one")
    return first | second


def _refuse_as_empty(place: str) -> NoReturn:
    raise Error(f"No value matches json_schema at {shortened(place)}; correct it.")


def _limits(schema: dict[str, Any], low: str, high: str, place: str) -> tuple[int, int | None]:
    least = int(schema.get(low, 0))
    most = int(schema[high]) if high in schema else None
    if most is not None and least > most:
        _refuse_as_empty(place)
    if max(least, most or 0) >= 2**31:  # The library drops a number that it cannot hold.
        _refuse(f"a huge {low if most is None else high}", place, "lower it")
    return least, most


def _within_a_string(match: re.Match[str]) -> str:
    """Narrows a character class to the characters that a JSON string holds without an escape."""
    found = match[0]
    if found == ".":
        return _UNESCAPED
    if not found.startswith("[^"):
        found = re.sub(r"\\.", lambda escape: _ASCII.get(escape[0], escape[0]), found)
    is_set = found.startswith(("[", r"\p{", r"\P{")) or found in (r"\s", r"\S", r"\D", r"\W")
    return f"[{found}&&{_UNESCAPED}]" if is_set else found


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names
