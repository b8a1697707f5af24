"""Groups, the figures of acceptance, and Spec-Bench."""

import json
import shutil

import numpy as np
import pytest

from speculative.evaluation import figures
from speculative.evaluation.config import EvalConfig
from speculative.evaluation.datasets import read_dataset
from speculative.loading.target import Target
from speculative.options import Options
from speculative.processing.input_processor import InputProcessor
from speculative.traces import Block
from tests import tiny

QUESTIONS = [
    {"question_id": 1, "category": "writing", "turns": ["a quick brown fox", "again"]},
    {"question_id": 2, "category": "writing", "turns": ["a lazy dog", "why?"]},
    {"question_id": 3, "category": "math", "turns": ["seven wizards", "and more"]},
    {"question_id": 4, "category": "math_reasoning", "turns": ["my sphinx"], "reference": [["a"]]},
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def chat_model(folders, tmp_path):
    folder = shutil.copytree(folders.llama, tmp_path / "model")
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}>"
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture
def spec_bench(cli, chat_model, tmp_path):
    questions = write(tmp_path / "question.jsonl", QUESTIONS)
    flags = "--task=spec_bench", "--input", questions, "--output_dir", tmp_path / "run"
    return lambda *more: cli("evaluate", "--target", chat_model, *flags, *more)


def test_a_position_is_reached_if_it_is_drafted_and_all_before_it_are_accepted():
    first = [Block([1, 2], None, 3), Block([], 4, 5), Block([], None, 6)]
    second = [Block([1], 2, 3), Block([1, 2], 3, 4), Block([1], None, None)]
    records = [figures.block_counts(blocks) for blocks in (first, second)]
    assert figures.acceptance(records) == {
        "acceptance_by_position": [4 / 5, 2 / 3, 0],
        "reached_by_position": [5, 3, 1],
        "accepted_lengths": {"1": 3, "2": 1, "3": 2},
    }
    assert set(figures.acceptance([*records, figures.block_counts([])]).values()) == {None}


def test_spec_bench_weighs_questions_alike_and_other_tasks_weigh_tokens():
    names = "index", "tokens", "seconds", "plain_length", "plain_seconds", "target_calls"
    rows = [(0, [0] * 10, 1, 10, 2, 2), (1, [0] * 30, 15, 20, 20, 18)]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    found = figures.spec_bench_speed(records)
    assert (found["tokens_per_second"], found["plain_tokens_per_second"]) == (6, 3)
    assert (found["speedup"], found["mean_accepted_tokens"]) == (2, 2)
    assert figures.speed(records, 1)["speedup"] == pytest.approx((40 / 16) / (30 / 22))


def test_each_group_has_the_figures_of_its_own_rows(cli, folders, tmp_path):
    kinds = [{"meta": {"kind": kind}} for kind in ("a", 7, "a")] + [{}]
    rows = [{"en": " ".join(tiny.WORDS[i : i + 3]), "de": "a"} | k for i, k in enumerate(kinds)]
    flags = [
        "evaluate", "--target", folders.t5, "--draft", folders.t5_draft, "--task=wmt_ende",
        "--max_new_tokens=12", "--temperature=1", "--gamma=2", "--batch_size=2", "--metric=chrf",
        "--input", write(tmp_path / "rows.jsonl", rows), "--output_dir", tmp_path / "run",
    ]  # fmt: skip
    assert "No row of" in cli(*flags, "--group_by=kind").err
    run = cli(*flags, "--group_by=meta.kind")
    found, records = json.loads(run.out), read(tmp_path / "run/predictions.jsonl")
    assert "1 rows have no field meta.kind, from line 4" in run.err
    assert [record["kept"]["meta.kind"] for record in records] == ["a", 7, "a", None]
    assert list(found["groups"]) == ["a", "7", "null"]
    for name, own in [*found["groups"].items(), (None, found)]:
        members = [record for record in records if name in (record["group"], None)]
        lengths = np.repeat(
            [*map(int, own["accepted_lengths"])], [*own["accepted_lengths"].values()]
        )
        accepted = np.dot(own["acceptance_by_position"], own["reached_by_position"])
        assert own["examples"] == len(members) and own["chrf"] >= 0
        assert len(lengths) == sum(record["target_calls"] for record in members)
        assert lengths.mean() == pytest.approx(own["tokens_per_call"])
        assert accepted == pytest.approx(sum(record["accepted"] for record in members))
    assert len({group["chrf"] for group in found["groups"].values()}) > 1
    assert len(found["acceptance_by_position"]) == 2
    assert "group_by is 'meta.kind', not None" in cli(*flags).err


def test_the_limit_is_for_each_subtask_and_spreads_over_mt_bench(chat_model, tmp_path):
    path = str(write(tmp_path / "question.jsonl", QUESTIONS))
    processor = InputProcessor.of(Target.open(chat_model))

    def groups(**settings):
        config = EvalConfig(task="spec_bench", input=path, **settings)
        examples = read_dataset(config, processor, Options(chat=True)).examples
        return {example.kept["question_id"]: example.group for example in examples}

    assert groups(limit=2) == {1: "mt_bench", 3: "mt_bench", 4: "math_reasoning"}
    assert groups(limit=1, group_by="category") == {1: "writing", 4: "math_reasoning"}


@pytest.mark.slow
def test_spec_bench_plays_every_turn_and_resumes(spec_bench, chat_model, load, folders, tmp_path):
    tiny.reconfigure(chat_model / "generation_config.json", do_sample=True, eos_token_id=256)
    flags = "--draft", folders.llama_draft, "--gamma=2", "--max_new_tokens=8", "--batch_size=2"
    found, log = json.loads(spec_bench(*flags).out), tmp_path / "run/predictions.jsonl"
    records, generator = read(log), load(str(chat_model), "none")
    for question, record in zip(QUESTIONS, records, strict=True):
        so_far = ""
        for text, turn in zip(question["turns"], record["turns"], strict=True):
            so_far += f"u:{text};"
            assert bytes(turn["input_tokens"]).decode() == so_far + ">"
            (plain,) = generator.generate([so_far + ">"], max_new_tokens=8, temperature=0)
            assert (turn["tokens"], turn["cached_tokens"]) == (plain.tokens, 0)
            so_far += f"a:{plain.text.strip()};"
        assert record["seconds"] == sum(turn["seconds"] for turn in record["turns"])
    sizes = {name: group["examples"] for name, group in found["groups"].items()}
    assert sizes == {"mt_bench": 3, "math_reasoning": 1} and found["identical"] == 1
    lengths = [length for record in records for length in record["accepted_lengths"]]
    assert found["mean_accepted_tokens"] == pytest.approx(np.mean(lengths)) and max(lengths) > 1
    speeds = [
        (len(r["tokens"]) / r["seconds"], r["plain_length"] / r["plain_seconds"]) for r in records
    ]
    assert found["speedup"] == pytest.approx(np.divide(*np.mean(speeds, 0)))

    write(log, records[:1])
    assert spec_bench("--gin_file", tmp_path / "run/config.gin").status == 0
    assert [r["tokens"] for r in read(log)] == [r["tokens"] for r in records]
    assert read(log)[0] == records[0]
    write(
        tmp_path / "question.jsonl",
        [QUESTIONS[0] | {"turns": ["a quick brown fox", "no"]}, *QUESTIONS[1:]],
    )
    assert "examples' SHA-256" in spec_bench(*flags).err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--input=", "add --input with the path"),
        ("--nochat", "always uses the chat template"),
        ("--metric=bleu", "leave metric out"),
        ("--group_by=topic", "correct group_by"),
    ],
)
def test_spec_bench_refuses(spec_bench, flag, message):
    run = spec_bench(flag)
    assert (run.status, run.err.count("\n")) == (1, 1) and message in run.err


@pytest.mark.parametrize(
    "line", ["{", '{"category": "qa", "turns": "a"}', '{"category": "qa", "turns": ["a", 1]}']
)
def test_a_line_that_is_no_question_is_named(spec_bench, tmp_path, line):
    (tmp_path / "question.jsonl").write_text(f"{json.dumps(QUESTIONS[0])}\n\n{line}\n")
    assert "Line 3 of" in (err := spec_bench().err) and "not a Spec-Bench question" in err
