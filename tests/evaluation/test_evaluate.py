import json
import shutil
import signal
import sys
import time

import numpy as np
import pytest

import speculative
from speculative.options import Options
from speculative.profiling import intervals
from speculative.profiling.alpha import measure_overlaps
from speculative.runs.run_folder import RunFolder
from tests import processes, tiny, toy

ROWS = [{"en": " ".join(tiny.WORDS[i : i + 3]), "de": tiny.WORDS[i]} for i in range(7)]
PREFIX = "translate English to German: "


@pytest.fixture
def flags(folders, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return [
        "evaluate", "--target", folders.t5, "--draft", folders.t5_draft, "--task=wmt_ende",
        "--input", tmp_path / "rows.jsonl", "--max_new_tokens=12", "--temperature=1", "--gamma=2",
        "--batch_size=2", "--output_dir", tmp_path / "run",
    ]  # fmt: skip


@pytest.fixture
def evaluate(cli, flags):
    def run(*more):
        """A draft in `more` replaces the usual one, and is not compared with it."""
        has_draft = any(str(flag).startswith("--draft=") for flag in more)
        return cli(*flags[:3], *flags[5 if has_draft else 3 :], *more)

    return run


@pytest.fixture
def expected(folders, load):
    inputs = [PREFIX + row["en"] for row in ROWS]
    return [
        r.tokens
        for r in load(folders.t5, "none").generate(inputs, max_new_tokens=12, temperature=1, seed=0)
    ]


def predicted(folder):
    records = [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
    assert [record["index"] for record in records] == list(range(len(records)))
    return [record["tokens"] for record in records]


def test_a_run_and_its_repeat_from_the_operative_config(evaluate, cli, expected, tmp_path):
    run = evaluate()
    found = json.loads((tmp_path / "run/metrics.json").read_text())
    assert json.loads(run.out) == found and predicted(tmp_path / "run") == expected
    assert (found["identical"], found["examples"], found["bleu"] >= 0) == (1, 7, True)
    assert 0.2 < found["alpha"] < 1 < found["tokens_per_call"] and found["c"] > 0
    assert found["expected_speedup"] == speculative.theory.speedup(found["alpha"], 2, found["c"])
    assert found["speedup_interval"] is found["bleu_interval"] is None
    assert "Intervals need at least 10 inputs" in run.err
    assert "tok:intl" in found["bleu_signature"] and found["models"][found["draft"]]["weights"]
    assert found["versions"]["jax"] and found["hardware"]["kernels"] == "native"
    cli("evaluate", "--gin_file", tmp_path / "run/config.gin", "--output_dir", tmp_path / "again")
    assert predicted(tmp_path / "again") == expected


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.99, 1])
def test_a_log_that_is_cut_anywhere_resumes(evaluate, expected, tmp_path, share):
    evaluate()
    log = tmp_path / "run/predictions.jsonl"
    kept = log.read_bytes()[: int(share * log.stat().st_size)]
    log.write_bytes(kept)
    (tmp_path / "run/metrics.json").unlink()
    assert evaluate().status == 0 and predicted(tmp_path / "run") == expected
    assert log.read_bytes().startswith(kept.rpartition(b"\n")[0])


@pytest.mark.slow
def test_a_full_disk_and_then_a_kill_lose_nothing(flags, evaluate, expected, tmp_path):
    limited = processes.after("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (2500, 2500))")
    command, log = ("-m", "speculative", *flags), tmp_path / "run/predictions.jsonl"
    _, err = processes.run(*limited, *flags, status=1, environment={"PYTHONDONTWRITEBYTECODE": "1"})
    assert "Cannot write" in err and "Traceback" not in err and log.stat().st_size == 2500
    process = processes.start(*command)
    while log.stat().st_size <= 2500 and process.poll() is None:
        time.sleep(0.001)
    process.kill()
    processes.finish(process, -signal.SIGKILL)
    assert evaluate().status == 0 and predicted(tmp_path / "run") == expected


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--seed=1", "seed is 0, not 1"),
        ("--draft=copy", "not 'copy'"),
        ("--field=de", "field is None"),
    ],
)
def test_another_configuration_is_refused(evaluate, expected, tmp_path, flag, message):
    evaluate()
    run = evaluate(flag)
    assert run.status == 1 and message in run.err and predicted(tmp_path / "run") == expected


def test_changed_data_and_another_precision_are_refused(evaluate, tmp_path, monkeypatch):
    evaluate("--gin.evaluate.prefix=a: ")
    assert "evaluate.prefix = 'a: '" in (tmp_path / "run/config.gin").read_text()
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[::-1]))
    assert "examples' SHA-256" in evaluate("--prefix=a: ").err
    monkeypatch.setattr("speculative.kernels.default_dtype", lambda: "bfloat16")
    assert "dtype is 'float32', not 'bfloat16'" in evaluate("--prefix=a: ").err


@pytest.mark.parametrize("role", ["target", "draft"])
def test_replaced_weights_are_refused_by_name(evaluate, folders, tmp_path, role):
    folder = shutil.copytree(folders.t5, tmp_path / "model")
    assert evaluate(f"--{role}={folder}").status == 0
    shutil.copy(f"{folders.t5_draft}/model.safetensors", folder)
    run = evaluate(f"--{role}={folder}")
    assert (run.status, run.out) == (1, "") and f"The weights of {folder} changed" in run.err


def test_a_setting_that_the_folder_lacks_is_compared_with_its_default(evaluate, tmp_path):
    evaluate()
    manifest = json.loads((path := tmp_path / "run/run.json").read_text())
    del manifest["settings"]["repetition_penalty"]
    path.write_text(json.dumps(manifest))
    assert "repetition_penalty is 1.0, not 2.0" in evaluate("--repetition_penalty=2").err
    assert evaluate().status == 0


@pytest.mark.parametrize(
    ("name", "content"), [("run.json", '{"format": 1}'), ("predictions.jsonl", "[]\n")]
)
def test_a_damaged_folder_gets_one_line(evaluate, tmp_path, name, content):
    evaluate()
    (tmp_path / "run" / name).write_text(content)
    run = evaluate()
    assert run.status == 1 and f"{name} is damaged" in run.err.splitlines()[-1]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("predictions.jsonl", "seconds", 0),
        ("predictions.jsonl", "seconds", "1"),
        ("predictions.jsonl", "plain_seconds", float("nan")),
        ("predictions.jsonl", "tokens", []),
        ("metrics.json", "alpha", float("inf")),
        ("run.json", "models", []),
    ],
)
def test_a_damaged_field_is_named(evaluate, tmp_path, name, field, value):
    evaluate("--limit=1")
    path = tmp_path / "run" / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}) + "\n")
    run = evaluate("--limit=1")
    assert run.status == 1 and f"{name} is damaged at '{field}'" in run.err.splitlines()[-1]


def test_any_files_with_several_references_and_metrics(cli, folders, load, tmp_path, monkeypatch):
    texts = [" ".join(tiny.WORDS[i : i + 2]) for i in range(12)]
    outputs = [r.text for r in load(folders.t5, "none").generate(texts, max_new_tokens=4)]
    files = {
        "in.txt": texts,
        "a.txt": outputs[:6] + ["wrong"] * 6,
        "b.txt": ["wrong"] * 9 + outputs[9:],
        "lengths.py": ["import gin", "@gin.register", "def most(t, p): return max(map(len, p))"],
        "own.gin": ["import lengths", "evaluate.metric = ['exact_match', 'chrf', @most]"],
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    run = cli(
        "evaluate", "--target", folders.t5, "--gamma=0", "--max_new_tokens=4", "--input=in.txt",
        "--references=a.txt", "--references=b.txt", "--gin_file=own.gin", "--output_dir=run",
    )  # fmt: skip
    assert run.status == 0, run.err
    found = json.loads(run.out)
    low, high = found["exact_match_interval"]
    assert low < found["exact_match"] == 75 < high and "nrefs:2" in found["chrf_signature"]
    assert found["most"] == max(map(len, outputs))
    assert json.loads(cli("evaluate", "--gin_file=run/config.gin").out) == found


@pytest.mark.slow
def test_a_row_without_an_input_is_not_decoded_as_the_prefix_alone(evaluate, expected, tmp_path):
    rows = [*ROWS[:2], {"en": None, "de": "a"}, {"en": " ", "de": "a"}, *ROWS[2:]]
    (tmp_path / "rows.jsonl").write_text(json.dumps(rows))
    assert "Skipping 2 rows" in evaluate().err and predicted(tmp_path / "run") == expected


def test_a_saved_length_is_among_a_run_s_settings(cli, folders, tmp_path):
    folder = shutil.copytree(folders.gpt2, tmp_path / "model")
    (tmp_path / "in.txt").write_text("a fox")
    tiny.reconfigure(folder / "generation_config.json", max_length=12, min_length=9)
    flags = "--input", tmp_path / "in.txt", "--output_dir", tmp_path / "run", "--draft=none"
    assert cli("evaluate", "--target", folder, *flags).status == 0
    assert cli("evaluate", "--gin_file", tmp_path / "run/config.gin").status == 0
    tiny.reconfigure(folder / "generation_config.json", max_length=20)
    assert "max_length is 12, not 20" in cli("evaluate", "--target", folder, *flags).err


def test_a_folder_in_use_or_of_another_program_is_refused(evaluate, tmp_path):
    with RunFolder(str(tmp_path / "run"), "predictions.jsonl") as folder:
        folder.resume({}, {}, {}, dict)
        assert "Another run is writing" in evaluate().err
    (tmp_path / "run/config.gin").write_text("# T5X's")
    assert "another program's config.gin" in evaluate().err


def test_a_run_in_a_bucket_resumes(evaluate, cli, expected, bucket, tmp_path):
    assert evaluate(f"--output_dir={bucket.url}/remote").status == 0
    log = tmp_path / "remote/predictions.jsonl"
    log.write_bytes(log.read_bytes()[:1500])
    assert cli("evaluate", f"--gin_file={bucket.url}/remote/config.gin").status == 0
    assert predicted(tmp_path / "remote") == expected


@pytest.mark.slow
def test_on_eight_devices_and_then_two_processes(flags, expected, tmp_path):
    processes.run("-m", "speculative", *flags, "--model_parallel=4", devices=8)
    found = json.loads((tmp_path / "run/metrics.json").read_text())
    assert predicted(tmp_path / "run") == expected and found["hardware"]["mesh"] == {
        "data": 2,
        "model": 4,
    }
    log = tmp_path / "run/predictions.jsonl"
    log.write_bytes(log.read_bytes()[:1500])
    first, second = processes.run_on_two_hosts(*flags, "--model_parallel=4", devices=4)
    assert predicted(tmp_path / "run") == expected and second == ""
    assert json.loads(first)["alpha"] == pytest.approx(found["alpha"], abs=1e-4)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--task=wmt", "no task wmt"),
        ("--limit=0", "limit is 0"),
        ("--input=missing", "Cannot read the input missing"),
        ("--reference_field=fr", "has no field fr"),
        ("--output_dir=", "No output_dir"),
        ("--gin.evaluate.field=1", "field is 1"),
        ("stray", "only flags"),
    ],
)
def test_bad_input(evaluate, tmp_path, flag, message):
    run = evaluate(flag)
    assert (run.status, run.err.count("\n")) == (1, 1) and message in run.err
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.slow
def test_alpha_is_the_mean_overlap_along_the_target_s_text(folders, load):
    generator = load(folders.t5, folders.t5_draft, kernels="native")
    options, source = {"temperature": 1.0, "max_new_tokens": 9, "seed": 0}, [5, 9, 1]
    (result,) = generator.generate([source], **options)
    batch = generator.prompts([source], Options())
    (((sums, count),),) = measure_overlaps([generator], batch, Options(**options), [1.0, 0.3])
    p, q = (
        np.array(
            [
                toy.standardise(row)
                for row in tiny.forced_logits(m, [source], [[0, *result.tokens]])[0]
            ]
        )[:count]
        for m in (generator.target, generator.drafter.model)
    )
    assert count == min(8, len(result.tokens))
    np.testing.assert_allclose(
        sums[0], [np.minimum(p / lenience, q).sum() for lenience in (1, 0.3)], 1e-4
    )


def test_an_interval_has_the_normal_width():
    rows = np.c_[np.random.default_rng(1).normal(size=400), np.ones(400)]
    low, high = intervals.estimate(rows, intervals.ratio).interval
    assert high - low == pytest.approx(2 * 1.96 * rows[:, 0].std() / 20, rel=0.1)
