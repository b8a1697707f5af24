"""Whatever a schema's automaton accepts validates, and what it cannot enforce is refused."""

import json
import random
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from speculative import Error
from speculative.constraints import automaton, schemas
from speculative.constraints.automaton import DEAD, START
from speculative.options import Options

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def compiled(**constraint):
    return automaton.automaton_of(Options(**constraint).constraint)


def accepts(machine, text):
    return bool(machine.accepts[machine.after(text.encode())])


def walks(machine, count):
    """Random accepted texts. A step picks a next state first, so that rare bytes get their turn."""
    rng = random.Random(0)
    for _ in range(count):
        state = START
        text = bytearray()
        while following := sorted(set(machine.transitions[state].tolist()) - {DEAD}):
            if machine.accepts[state] and rng.random() < 0.5:
                break
            after = rng.choice(following)
            text.append(rng.choice(np.flatnonzero(machine.transitions[state] == after)))
            state = after
        yield text.decode()


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int | None = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=3, description="In any script.")
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    place: tuple[float, bool]


CHAIN = {f"d{i}": {"properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}, "required": ["a"]}
         for i in range(6)} | {"d6": WHOLE}  # fmt: skip
# A schema, and a value that it must allow. The library by itself gets most of them wrong.
ENFORCED = {
    "pydantic": (Owner.model_json_schema(),
                 {"name": "Зоя", "pet": {"kind": "cat"}, "place": [1.5, True]}),
    "odd names": ({"properties": {'a"\\\n.': WHOLE, "名": {}}, "required": ['a"\\\n.', "more"]},
                  {'a"\\\n.': 1, "名": [None], "more": "a, b:c"}),
    "constants": ({"enum": [{"a.*": [1, "x"]}, "é", None, 2.5]}, {"a.*": [1, "x"]}),
    "typed enum": ({"type": "string", "enum": ["a", 1, "long"], "maxLength": 2}, "a"),
    "pattern": ({"items": {"pattern": r"^.\S[^a]\s|\d\w$"}, "maxItems": 2}, ["é!b ", "1a"]),
    "deep references": ({"$defs": CHAIN, "$ref": "#/$defs/d0"},
                        json.loads('{"a": ' * 6 + "1" + "}" * 6)),
    "siblings": ({"maxLength": 2, "anyOf": [TEXT, {"allOf": [TEXT, {"minLength": 1}]}]}, "ab"),
    "nullable": ({"type": ["object", "null"], "properties": {"a": WHOLE, "b": False}}, None),
    "closed": ({"type": "object", "additionalProperties": False}, {}),
    "map": ({"additionalProperties": {"type": "boolean"}}, {"a": True, "b": False}),
    "tuple": ({"prefixItems": [WHOLE, TEXT, WHOLE], "maxItems": 2.0}, [1, ""]),
    "formats": ({"prefixItems": [{"format": name} for name in schemas.FORMATS]},
                ["2024-02-29", "23:59:59Z", "1999-12-31T00:00:00+01:00",
                 "12345678-1234-1234-1234-123456789abc", "a.b@c-d.org", "https://a.org/b?c=%20"]),
}  # fmt: skip


@pytest.mark.parametrize("name", ENFORCED)
def test_whatever_is_accepted_validates_and_has_one_layout(name):
    schema, value = ENFORCED[name]
    machine = compiled(json_schema=schema)
    text = json.dumps(value, ensure_ascii=False)
    assert accepts(machine, text)
    assert not accepts(machine, f"{text} ")
    assert ", " not in text or not accepts(machine, text.replace(", ", ","))
    draft = jsonschema.Draft202012Validator
    validator = draft(schema, format_checker=draft.FORMAT_CHECKER)
    for text in walks(machine, 60):
        validator.validate(json.loads(text))


def test_a_number_ends():
    machine = compiled(json_schema={"type": "number"})
    assert accepts(machine, str(2**64)) and accepts(machine, "-0.00012345678901234567")
    assert not any(accepts(machine, start + "1" * 23) for start in ("", "0.", "1e+"))


def test_a_date_exists():
    machine = compiled(json_schema={"format": "date"})
    days = "2000-02-29", "1900-02-29", "2023-02-29", "2023-04-31", "2023-05-31"
    assert [accepts(machine, f'"{day}"') for day in days] == [True, False, False, False, True]


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": {"age": WHOLE | {"minimum": 0}}}, "minimum at #/properties/age"),
        ({"items": {"$ref": "#"}}, "recursion through #"),
        ({"$ref": "other.json#/a"}, r"\$ref other.json"),
        ({"$ref": "#/$defs/none"}, "no schema at"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "object", "maxProperties": 1}, "maxProperties"),
        ({"type": "string", "maxlength": 1}, "maxlength"),
        ({"not": TEXT}, "has not at"),
        ({"pattern": "a+", "maxLength": 2}, "maxLength beside pattern"),
        ({"pattern": 'a"b'}, "has a quote"),
        ({"format": "ipv6"}, "format ipv6"),
        ({"oneOf": [WHOLE, {"type": "number"}]}, "oneOf"),
        (
            {"allOf": [{"properties": {"a": TEXT}}, {"additionalProperties": False}]},
            "properties in",
        ),
        ({"prefixItems": [TEXT], "minItems": 2}, "minItems"),
        ({"type": "integer", "enum": ["a"]}, "No value matches"),
        ({"required": ["a"], "additionalProperties": False}, "No value matches"),
        ({"type": "text"}, "not valid at #/type"),
        ('{"type": ', "not JSON"),
        ("missing.json", "Cannot read"),
        (3, "json_schema is 3"),
    ],
)
def test_what_would_not_be_enforced_is_refused_by_name(schema, named):
    with pytest.raises(Error, match=named):
        compiled(json_schema=schema)


def test_references_that_multiply_are_refused():
    levels = {f"d{i}": {"prefixItems": [{"$ref": f"#/$defs/d{i + 1}"}] * 9} for i in range(12)}
    with pytest.raises(Error, match="subschemas"):
        Options(json_schema={"$defs": levels | {"d12": WHOLE}, "$ref": "#/$defs/d0"})


def test_a_schema_is_the_same_in_every_form(tmp_path):
    schema = Owner.model_json_schema()
    (path := tmp_path / "owner.json").write_text(json.dumps(schema, indent=2), "utf-8-sig")
    forms = Owner, schema, json.dumps(schema), path, str(path)
    assert len({Options(json_schema=form).constraint for form in forms}) == 1


def test_a_whole_text_matches_by_any_alternative():
    machine = compiled(regex="^(a|ab|c+?)$")
    texts = "a", "ab", "ccc", "", "abc", "ba"
    assert [accepts(machine, text) for text in texts] == [True] * 3 + [False] * 3
    assert set(walks(compiled(choices=["a", "a.", "(é"]), 40)) == {"a", "a.", "(é"}


@pytest.mark.parametrize(
    ("constraint", "named"),
    [
        ({"regex": "a)(b"}, "unbalanced"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "No text matches"),
        ({"regex": "a", "choices": ["a"]}, "regex or choices"),
    ],
)
def test_a_faulty_expression_is_refused(constraint, named):
    with pytest.raises(Error, match=named):
        compiled(**constraint)


@pytest.mark.parametrize(
    ("limit", "value", "regex", "named"),
    [
        ("MAX_STATES", 100, "a{200}", "100 states"),
        ("MAX_SECONDS", 1, "[ab]*a[ab]{30}", "1 seconds"),
        ("MAX_MEMORY", 2**27, "a{99999999}", "GB"),
    ],
)
def test_a_large_automaton_is_refused(monkeypatch, limit, value, regex, named):
    monkeypatch.setattr(automaton, limit, value)
    with pytest.raises(Error, match=f"past the limit of .*{named}"):
        compiled(regex=regex)
