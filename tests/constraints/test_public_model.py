"""Real weights, and a real vocabulary."""

import json

import jsonschema
import pytest

TEXT = {"type": "string", "maxLength": 12}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


SCHEMAS = [
    record(person=record(name=TEXT, adult={"type": "boolean"})),
    record(places={"type": "array", "items": TEXT, "minItems": 1, "maxItems": 2}),
    record(["year"], topic={"enum": ["science", "sport", None]}, year={"type": "integer"}),
    record(город=TEXT, 言語={"enum": ["日本語", "русский", "العربية"]}),
    {"type": "array", "maxItems": 1, "items": record(["on"], who=TEXT, on={"format": "date"})},
]
SENTENCES = [
    "Marie Curie moved to Paris in 1891.",
    'Pelé said "goal" in Mexico City.',
    "Юрий Гагарин родился под Смоленском.",
    "村上春樹は京都で生まれた。",
    "Ada wrote from London on 10 July 1843.",
    "ولد نجيب محفوظ في القاهرة.",
    "Serena won in Melbourne 🎾.",
    "Tesla left Graz for Prague.",
    "Frida painted in Coyoacán.",
    "Saved by Tim in C:\\Geneva.",
]


def validated(generator, sentences):
    """How many outputs there were, greedy and sampled. All share a batch."""
    cases = [(s, schema, t) for s in sentences for schema in SCHEMAS for t in (0.0, 1.0)]
    results = generator.generate(
        [f"As JSON: {sentence}" for sentence, _, _ in cases],
        per_input=[{"json_schema": schema, "temperature": t} for _, schema, t in cases],
        chat=True,
        max_new_tokens=128,
    )
    for result, (_, schema, _) in zip(results, cases, strict=True):
        assert result.finish_reason == "eos"
        jsonschema.validate(
            json.loads(result.text), schema, format_checker=jsonschema.FormatChecker()
        )
        assert result.text == generator.to_text(result.tokens)
    return len(results)


@pytest.mark.slow
def test_a_chat_model_s_outputs_validate(load, hub):
    generator = load(hub("HuggingFaceTB/SmolLM2-135M-Instruct"), "copy")
    assert validated(generator, SENTENCES[2:3]) == 10
