"""`generate --output` and `--keep_field`."""

import io
import json
import shutil
import signal
import sys
import time

import jax.numpy as jnp
import pytest

from speculative.loading.checkpoint import Checkpoint
from speculative.runs.output_file import OutputFile
from tests import processes

TEXTS = ["a fox", "the lazy dog", "a", "a dog jumps"] * 5  # Two windows.
SAMPLED = "--temperature=1", "--num_return_sequences=2"


@pytest.fixture
def source(tmp_path):
    rows = [{"id": n, "en": text} for n, text in enumerate(TEXTS)]
    (path := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def flags(folders, source):
    return (
        "generate", "--target", folders.t5, "--draft=none", "--max_new_tokens=12",
        "--input", source, "--field=en", "--keep_field=id",
    )  # fmt: skip


@pytest.fixture
def job(cli, flags, out):
    return lambda *more: cli(*flags, "--output", out, *more)


def lines(text, without=()):
    without = {*without, "seconds", "cached_tokens"}  # A new process has an empty prefix cache.
    return [
        {name: value for name, value in json.loads(line).items() if name not in without}
        for line in text.splitlines()
    ]


def refuses(job, out, message, *more):
    before = out.read_bytes()
    run = job(*more)
    assert (run.status, run.err.count("\n")) == (1, 1) and message in run.err, run.err
    assert out.read_bytes() == before


def test_the_file_has_what_is_otherwise_printed(job, cli, flags, out, monkeypatch):
    run = job()
    assert (run.status, run.out) == (0, "") and "complete: 20 lines" in run.err
    found = lines(out.read_text(), ("job_format", "job", "input_hash"))
    assert found == lines(cli(*flags).out)
    assert [line["kept"] for line in found] == [{"id": n} for n in range(20)]
    assert {path.name for path in out.parent.iterdir()} == {"in.jsonl", "out.jsonl"}

    whole = out.read_bytes()
    monkeypatch.delattr(Checkpoint, "load")
    assert job().status == 0 and out.read_bytes() == whole


@pytest.mark.parametrize(
    "more",
    [(), SAMPLED, (*SAMPLED, "--verifier=token", "--draft=copy")],
    ids=["greedy", "coupled", "token"],
)
@pytest.mark.slow_after_first
def test_a_file_that_is_cut_anywhere_resumes_to_the_same_rows(job, out, more):
    job(*more)
    whole = out.read_bytes()
    for size in (0, 5, 200, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1):
        out.write_bytes(whole[:size])
        run = job(*more)
        assert run.status == 0 and lines(out.read_text()) == lines(whole.decode())
        assert out.read_bytes().startswith(whole[:size].rpartition(b"\n")[0])
        assert run.err.count("Resuming") == (b"\n" in whole[:size])


def test_another_job_s_file_is_refused_before_weights_load(job, out, source, folders, monkeypatch):
    job()
    out.write_text(out.read_text()[:3000])
    monkeypatch.delattr(Checkpoint, "load")
    refuses(job, out, "max_new_tokens is 12, not 5", "--max_new_tokens=5")
    refuses(job, out, "prefix is None, not 'a '", "--prefix=a ")
    refuses(job, out, "dtype is 'float32'", "--dtype=int8")
    refuses(job, out, "whose target is", "--target", folders.flan)
    source.write_text(source.read_text().replace('"id": 19', '"id": 91'))
    refuses(job, out, "other inputs")


def test_replaced_weights_are_refused(job, out, folders, tmp_path):
    target = shutil.copytree(folders.t5, tmp_path / "model")
    job("--target", target)
    shutil.copy(f"{folders.t5_draft}/model.safetensors", target)
    refuses(job, out, f"The weights of {target} changed", "--target", target)


@pytest.mark.slow
def test_only_settings_that_leave_the_output_alone_may_change(job, out):
    job()
    whole = out.read_text()
    out.write_text(whole[:3000])
    assert job("--batch_size=2", "--draft=copy").status == 0
    assert [a["tokens"] for a in lines(out.read_text())] == [b["tokens"] for b in lines(whole)]
    out.unlink()
    job(*SAMPLED, "--verifier=token")
    refuses(job, out, "draft is 'none'", *SAMPLED, "--verifier=token", "--draft=copy")


def test_a_pipe_resumes_and_is_checked_row_by_row(job, out, source, monkeypatch):
    def piped(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return job("--input=-")

    text = source.read_text()
    first = "".join(text.splitlines(keepends=True)[:16])
    assert piped(first).status == piped(text).status == 0
    assert [line["kept"]["id"] for line in lines(out.read_text())] == list(range(20))
    refuses(piped, out, "differ at line 2", text.replace("lazy", "hazy"))
    refuses(piped, out, "it has more rows", first)


def test_a_file_that_is_foreign_damaged_newer_or_in_use_is_left_alone(job, out):
    for content in ("notes", "notes\n", "\n", '{"line": 1, "text": "from --json"}\n'):
        out.write_text(content)
        refuses(job, out, "is not a job's output")
    out.unlink()
    job()
    first, second, *rest = out.read_text().splitlines(keepends=True)
    for content, message in [
        ([first, "{\n", *rest], "Line 2 of"),
        ([first, "notes"], "Line 2 of"),
        ([second, *rest], "damaged at 'job'"),
        ([first, *rest], "differ at line 2"),
        ([first.replace('"job_format": 1', '"job_format": 2')], "upgrade"),
    ]:
        out.write_text("".join(content))
        refuses(job, out, message)
    out.write_text(first)
    with OutputFile(str(out)):
        refuses(job, out, "Another job is writing")
        assert job("--output", out.with_name("beside.jsonl")).status == 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--output={source}", "also the input"),
        ("--output={source.parent}", "Cannot write"),
        ("--output={source.parent}/a/b.jsonl", "Cannot write"),
        ("--output={source}.csv", "end its name with .jsonl"),
        ("--output=-", "Standard output"),
        ("--compare", "compare does not go with output"),
        ("--field=fr", "has no field fr"),
        ("--keep_field=key", "No input has a field key"),
        ("--chat", "no chat template"),
    ],
)
def test_a_wrong_flag_writes_nothing(job, out, source, flag, message):
    run = job(flag.format(source=source))
    assert (run.status, run.err.count("\n")) == (1, 1) and message in run.err
    assert not out.exists()


def test_a_bad_row_gets_its_error_and_the_job_goes_on(job, out, source):
    job()
    expected, rows = lines(out.read_text()), source.read_text().splitlines()
    bad = {
        1: ('{"id": 1, "en": [5, 99999]}', "token id 99999"),
        2: ('{"id": 2, "en": 7}', "holds 7"),
        3: ('{"id": 3, "en": ', "not valid JSON"),
        4: ('{"id": 4}', "has no field en"),
        17: (json.dumps({"id": 17, "en": [5] * 20_000}), "has 20000 tokens"),
    }
    source.write_text("\n".join(bad[n][0] if n in bad else row for n, row in enumerate(rows)))
    out.unlink()
    for run in (job(), job()):
        assert run.status == 2 and "5 of its 20 lines" in run.err and "Line 2 " in run.err
    for n, (line, good) in enumerate(zip(lines(out.read_text()), expected, strict=True)):
        assert line["line"] == n + 1 and line["kept"] == {"id": None if n == 3 else n}
        if n in bad:
            assert bad[n][1] in line["error"] and "text" not in line
        else:
            assert line["tokens"] == good["tokens"] and "error" not in line


def fails_after_token_5(history, logits):
    return jnp.where(history.tokens[:, :1] == 5, jnp.nan, logits)


@pytest.mark.slow
def test_a_fault_in_the_loop_is_its_row_s_error(job, out, source, folders):
    import gin

    gin.register(fails_after_token_5)
    source.write_text('{"id": 0, "en": [5, 6]}\n{"id": 1, "en": [6, 5]}\n')
    run = job("--target", folders.gpt2, "--gin.generate.processors=@fails_after_token_5")
    failed, decoded = lines(out.read_text())
    assert run.status == 2 and "not numbers" in failed["error"] and decoded["tokens"]


def test_kept_cells_blank_rows_and_a_bad_row_in_a_table(job, out, tmp_path):
    (path := tmp_path / "in.csv").write_text('en,ID,note\n"a, fox",007,x\n,008,y\na,b,c,d\ndog,9\n')
    assert job("--input", path, "--keep_field=note", "--keep_blank_lines").status == 2
    first, blank, bad, short = lines(out.read_text())
    assert first["kept"] == {"id": "007", "note": "x"} and "4 cells" in bad["error"]
    assert (blank["kept"]["id"], blank["text"]) == ("008", "")
    assert short["kept"] == {"id": "9", "note": None} and short["tokens"]


def test_no_inputs_give_an_empty_file(job, out, source):
    source.write_text('{"id": null, "en": ""}\n')
    run = job()
    assert (run.status, out.read_text()) == (0, "") and "no inputs" in run.err


def test_any_value_of_a_parquet_column_is_kept(job, out, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    import datetime

    import pyarrow

    columns = {"id": [{"day": datetime.date(2020, 1, 2), "n": [1]}], "en": ["a"], "other": [0]}
    parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet")
    job("--input", tmp_path / "in.parquet", "--keep_field=id.n")
    assert lines(out.read_text())[0]["kept"] == {"id": {"day": "2020-01-02", "n": [1]}, "id.n": [1]}


def test_a_job_in_a_bucket_resumes(job, out, bucket):
    job(f"--output={bucket.url}/out.jsonl")
    whole = out.read_text()
    out.write_text(whole[:3000])
    assert job(f"--output={bucket.url}/out.jsonl").status == 0
    assert lines(out.read_text()) == lines(whole)


@pytest.mark.slow
def test_a_full_disk_and_then_a_kill_lose_nothing(job, flags, out, source):
    source.write_text(source.read_text() * 50)
    job()
    expected, command = lines(out.read_text()), (*flags, "--output", out)
    out.unlink()
    limited = processes.after("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (9000, 9000))")
    _, err = processes.run(
        *limited, *command, status=1, environment={"PYTHONDONTWRITEBYTECODE": "1"}
    )
    assert "Cannot write" in err and "Traceback" not in err and out.stat().st_size == 9000
    process = processes.start("-m", "speculative", *command)
    while out.stat().st_size <= 9000 and process.poll() is None:
        time.sleep(0.001)
    process.kill()
    processes.finish(process, -signal.SIGKILL)
    assert job().status == 0 and lines(out.read_text()) == expected


@pytest.mark.slow
def test_two_hosts_resume_what_one_began(job, flags, out, folders):
    more = "--target", folders.wide, "--limit=18"
    job(*more)
    whole = out.read_text()
    out.write_text("".join(whole.splitlines(keepends=True)[:17]))
    processes.run_on_two_hosts(*flags, *more, "--output", out, devices=1)
    assert [a["tokens"] for a in lines(out.read_text())] == [b["tokens"] for b in lines(whole)]
