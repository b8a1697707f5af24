"""Constrained decoding equals a plain loop that asks another library what may follow."""

import collections
import json
import re

import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest
import regex
from scipy.special import log_softmax

import speculative
from speculative import Error
from speculative.decoding.constraint import TokenAutomata
from speculative.decoding.rules import Rules
from speculative.engine import programs
from tests import tiny

PROMPTS = ["the quick brown fox", "a lazy dog"]
FORM = r"name: [a-e]{2,4}, (é|ü)+ lives in (Bern|Berlin|Rome), [0-9]{1,3} km"
WORDS = r"my (fox|dog|lazy dog)( jumps over the (sphinx|wizards)){1,2}"  # The tiny T5 spells these.
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 3},
        "都市": {"enum": ["東京", "Київ"]},
        "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["name", "都市"],
}


def tokens_of(results):
    return [result.tokens for result in results]


def may_follow(generator, pattern, tokens):
    """By partial matches, for text that is ASCII or that the pattern spells out byte by byte."""
    tokenizer = generator.tokenizer
    eos = generator.target.special.eos
    pattern = regex.compile(b" ?" * tokenizer.strips_first_space + pattern.encode())
    text = b"".join(map(tokenizer.bytes_of, tokens))
    pieces = map(tokenizer.bytes_of, range(generator.target.vocab_size))
    allowed = np.array([bool(p and pattern.fullmatch(text + p, partial=True)) for p in pieces])
    allowed[eos] = bool(pattern.fullmatch(text))
    return allowed


@pytest.mark.parametrize(
    ("family", "pattern"), [("llama", FORM), ("t5", WORDS)], ids=["bytes", "pieces"]
)
def test_greedy_tokens_are_the_likeliest_that_may_follow(load, folders, family, pattern):
    generator = load(getattr(folders, family), "none")
    results = generator.generate(PROMPTS, regex=pattern, max_new_tokens=70)
    inputs = generator.to_inputs(PROMPTS, tokens_of(results))
    for result, logits, end in zip(
        results, np.asarray(generator.target.forward(inputs)[0]), inputs.prefix_length, strict=True
    ):
        for i, token in enumerate(result.tokens):
            allowed = may_follow(generator, pattern, result.tokens[:i])
            own = logits[end - len(result.tokens) - 1 + i]
            assert token == np.where(allowed, own, -np.inf).argmax()
        assert result.finish_reason == "length" or re.fullmatch(pattern, result.text)


def test_sampled_logprobs_are_over_the_tokens_that_may_follow(load, folders):
    generator = load(folders.llama, "copy")
    settings = {"temperature": 0.7, "seed": 0, "gamma": 3, "max_new_tokens": 16}
    (result,) = generator.generate(PROMPTS[:1], regex=FORM, logprobs="sampled", **settings)
    inputs = generator.to_inputs(PROMPTS[:1], [result.tokens])
    first = inputs.prefix_length[0] - len(result.tokens) - 1
    logits = np.asarray(generator.target.forward(inputs)[0])[0, first:] / 0.7
    expected = []
    for i, token in enumerate(result.tokens):
        allowed = may_follow(generator, FORM, result.tokens[:i])
        expected.append(log_softmax(np.where(allowed, logits[i], -np.inf))[token])
    assert result.logprobs == pytest.approx(expected, abs=1e-4)
    assert result.accepted and min(expected) < -0.1


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("draft", "how", "options"),
    [
        ("copy,self", {}, {"gamma": 7, "temperature": 1.0, "seed": 1}),
        ("{}", {}, {"gamma": 4, "draft_nodes": 9}),
        ("{}+copy", {"kernels": "xla"}, {"gamma": 5, "repetition_penalty": 1.3}),
        ("{}", {}, {"gamma": 3, "num_beams": 3, "draft_beams": 4, "num_return_sequences": 3}),
    ],
)
def test_a_draft_changes_no_token(load, folders, draft, how, options):
    generator = load(folders.llama, draft.format(folders.llama_draft), **how)
    drafted = generator.generate(PROMPTS, json_schema=RECORD, **options)
    plain = generator.generate(PROMPTS, json_schema=RECORD, **options | {"gamma": 0})
    assert tokens_of(drafted) == tokens_of(plain)
    for result in drafted:
        jsonschema.validate(json.loads(result.text), RECORD)
        assert result.finish_reason == "eos"
        assert result.target_calls < len(result.tokens) / 2


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("draft", "options"),
    [("auto", {}), ("random", {"gamma": 7, "temperature": 1.0, "verifier": "block"})],
)
def test_forced_text_is_drafted(load, folders, draft, options):
    text = "Nothing here is in the prompt, or known to a draft."
    (result,) = load(folders.llama, draft).generate(["a"], choices=[text], **options)
    assert result.text == text
    assert result.accepted == result.drafted > len(text) * 0.7


def test_other_constraints_share_a_batch_and_a_program(load, folders, monkeypatch):
    generator = load(folders.llama, "none")
    own = [{"json_schema": RECORD}, {"choices": ["yes", "no"]}]
    alone = [generator.generate(PROMPTS, **each)[i] for i, each in enumerate(own)]
    compiled = generator.programs.count
    batches = []
    join = TokenAutomata.of
    monkeypatch.setattr(
        TokenAutomata, "of", lambda *given: batches.append(given[0]) or join(*given)
    )
    mixed = generator.generate(PROMPTS, regex="replaced", per_input=own)
    assert tokens_of(mixed) == tokens_of(alone)
    assert len(set(batches[0])) == 2
    assert generator.programs.count == compiled


@pytest.mark.slow
def test_waiting_rows_keep_their_constraints_as_slots_refill(load, folders):
    texts = [f"{number}: " + "x" * (number * 7 % 11) for number in range(9)]
    own = [{"choices": [text]} for text in texts]
    own[6] = {"regex": r"6: x{9}[a-z]{0,9000}?", "max_new_tokens": 12}  # Its table is larger.
    results = load(folders.llama, "copy").generate(["a"] * 9, per_input=own, batch_size=2, gamma=2)
    assert [result.text for result in results] == texts


def test_the_default_limit_holds_a_bounded_output_and_a_cut_says_so(load, folders, caplog):
    generator = load(folders.llama, "none")
    whole, cut = generator.generate(PROMPTS, regex="é{150}", per_input=[{}, {"max_new_tokens": 5}])
    assert (whole.text, whole.finish_reason) == ("é" * 150, "eos")
    assert (cut.text, cut.finish_reason) == ("éé", "length")
    assert "input 2 was cut short, and may not match regex" in caplog.text


def test_a_stream_and_a_prefix_are_part_of_the_match(load, folders):
    generator = load(folders.llama, "none")
    stream = generator.stream(PROMPTS[0], json_schema=RECORD, output_prefix='{"name": "Z')
    pieces = list(stream)
    assert len(pieces) > 1
    assert json.loads("".join(pieces))["name"].startswith("Z")
    assert "".join(pieces) == stream.result.text
    with pytest.raises(Error, match="begins with output_prefix"):
        generator.generate(PROMPTS, json_schema=RECORD, output_prefix="[")


@pytest.mark.slow
@pytest.mark.parametrize("search", ["t5x", "transformers"])
def test_beams_outnumber_the_choices(load, folders, search):
    options = {"num_beams": 4, "num_return_sequences": 4, "beam_search": search}
    results = load(folders.llama, "none").generate(["a"], choices=["yes", "no"], **options)
    assert sorted(result.text for result in results) == ["", "", "no", "yes"]


@pytest.mark.slow
def test_forced_special_tokens_neither_break_a_match_nor_hide_a_cut(folders, tmp_path):
    folder = tiny.write_bart(
        tmp_path / "bart", vocab_size=260, forced_bos_token_id=258, forced_eos_token_id=256,
        eos_token_id=256,
    )  # fmt: skip
    generator = speculative.load(folder, "copy", vocabulary=folders.llama)
    whole, cut = generator.generate(PROMPTS, regex="a .", per_input=[{}, {"max_new_tokens": 3}])
    assert whole.tokens[0] == 258
    assert re.fullmatch("a .", whole.text)
    assert (cut.text, cut.finish_reason) == ("a ", "length")


@pytest.mark.slow
def test_samples_are_exact_unless_the_mask_lags(load, folders, monkeypatch, tmp_path):
    def is_exact(pattern):
        how = {"inputs": ["a"], "length": 5, "samples": 1000, "regex": pattern}
        target = load(folders.llama, folders.llama_draft)
        return speculative.check_exactness(target=target, **how).exact

    def lagging(rules, state, drafted, count, logits):
        states = rules.states_after(state, drafted, jnp.maximum(count - 1, 0))
        return rules.process(state.history.extended(drafted, count), logits, states)

    # A late mask lets a banned token through the first. In the second it only shifts the odds.
    patterns = "([ab][cd]|[ab]{2}xy)+", "[ab][a-d]{9}"
    assert all(map(is_exact, patterns))
    monkeypatch.setattr(Rules, "process_after", lagging)
    monkeypatch.setattr(programs, "_compiled", collections.OrderedDict())
    monkeypatch.setenv("SPECULATIVE_CACHE", str(tmp_path))  # No other test may load that program.
    assert not any(map(is_exact, patterns))


def test_a_file_s_requests_are_followed(cli, folders, tmp_path):
    formats = [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": RECORD},
            }
        },
        {"structured_outputs": {"choice": ["only"]}},
        {"response_format": {"type": "text"}},
        {"guided_json": {"type": "integer", "maximum": 3}},
        {"guided_json": str(tmp_path / "schema.json")},
    ]
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    rows = (json.dumps({"prompt": "a lazy dog"} | each) + "\n" for each in formats)
    (tmp_path / "in.jsonl").write_text("".join(rows))
    run = cli(
        "generate", "--target", folders.llama, "--draft=none", "--field=prompt", "--input",
        tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", "--choices=yes", "--choices=no",
    )  # fmt: skip
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text("utf-8").splitlines()]
    jsonschema.validate(json.loads(lines[0]["text"]), RECORD)
    assert lines[1]["text"] == "only"
    assert lines[2]["text"] in ("yes", "no")
    assert "maximum" in lines[3]["error"]
    assert "guided_json" in lines[4]["error"]
    assert run.status != 0


@pytest.mark.parametrize("flags", [["a"], ["--input=in.txt", "--output=out.jsonl"]])
def test_braces_are_refused_before_t5_is_loaded(cli, folders, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("speculative.generator.load_generators", None)
    (tmp_path / "in.txt").write_text("a\n")
    run = cli("generate", "--target", folders.t5, "--json_schema", '{"properties": {}}', *flags)
    assert run.status != 0
    assert "cannot spell '{}'" in run.err


@pytest.mark.slow
def test_evaluate_follows_a_constraint_and_resumes_only_under_the_same(cli, folders, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    command = (
        "evaluate", "--target", folders.llama, "--draft", folders.llama_draft, "--gamma=2",
        "--input", tmp_path / "in.txt", "--output_dir", tmp_path / "run",
    )  # fmt: skip
    run = cli(*command, "--choices=the only text")
    assert run.status == 0, run.err
    assert (tmp_path / "run/predictions.jsonl").read_text().count("the only text") >= 2
    assert json.loads(run.out)["alpha"] == pytest.approx(1)
    assert "whose choices is" in cli(*command, "--choices=another").err
