"""A run that is stopped ends cleanly, and keeps what it had finished."""

import io
import json
import re
import subprocess
import sys

import pytest

from speculative.cli import inputs, main
from speculative.engine.scheduler import Scheduler
from speculative.io import progress
from tests import processes


@pytest.mark.parametrize("as_json", [True, False])
def test_an_interruption_prints_the_finished_batches_in_their_places(
    cli, folders, monkeypatch, as_json
):
    step, finished = Scheduler.step, []

    def interrupted(scheduler):
        if finished:
            raise KeyboardInterrupt
        finished.extend(step(scheduler))

    monkeypatch.setattr(Scheduler, "step", interrupted)
    monkeypatch.setattr(inputs.Source, "windows", lambda source, items, *_: [list(items)])
    flags = ["--target", folders.t5, "--draft=none", "--batch_size=2", "--max_new_tokens=4"]
    run = cli("generate", *flags, *["--json"] * as_json, "a", "a lazy dog jumps", "a", "a lazy dog")
    assert (run.status, run.err) == (130, "error: Interrupted.\n")
    if as_json:
        assert [json.loads(line)["line"] for line in run.out.splitlines()] == [2, 4]
    else:
        assert [bool(line) for line in run.out.splitlines()] == [False, True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("status", [130, 143, 141], ids=["ctrl-c", "sigterm", "closed pipe"])
def test_a_signal_leaves_whole_lines_and_no_traceback(folders, tmp_path, status):
    (tmp_path / "in.txt").write_text("a fox\n" * 100_000)
    flags = "--target", folders.t5, "--draft=none", "--json", "--input", tmp_path / "in.txt"
    flags += ("--max_new_tokens=256",)
    # A job in the background inherits an ignored Ctrl-C.
    command = processes.after("import signal as s; s.signal(s.SIGINT, s.default_int_handler)")
    process = processes.start(*command, "generate", *flags)
    assert json.loads(process.stdout.readline())["line"] == 1
    if status != 141:
        process.send_signal(status - 128)
        assert all(json.loads(line)["tokens"] for line in process.stdout)
    process.stdout.close()
    assert process.wait(120) == status
    endings = {130: "error: Interrupted.\n", 143: "error: Terminated.\n", 141: ""}
    assert re.sub(r".*Decoding.*\n", "", process.stderr.read()) == endings[status]


SIGNAL_IN_A_COLLECTION = """
import gc, signal, sys, time
from speculative.cli import main

def work(argv):
    gc.callbacks.append(lambda *_: gc.callbacks.clear() or signal.raise_signal(int(sys.argv[1])))
    gc.collect()
    time.sleep(20)

signal.signal(signal.SIGINT, signal.default_int_handler)
main._dispatch = work
sys.exit(main.main())
"""


@pytest.mark.parametrize("number", [2, 15], ids=["ctrl-c", "sigterm"])
def test_a_signal_during_garbage_collection_is_not_lost(number):
    _, err = processes.run("-c", SIGNAL_IN_A_COLLECTION, number, status=128 + number)
    assert err.startswith("error: ") and err.count("\n") == 1


@pytest.mark.slow
def test_standard_input_is_answered_while_it_is_held_open(folders):
    flags = "--target", folders.t5, "--draft=none", "--json", "--max_new_tokens=4"
    process = processes.start("-m", "speculative", "generate", *flags, stdin=subprocess.PIPE)
    for line in (1, 2):
        print("a fox", file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["line"] == line
    assert processes.finish(process)[0] == ""


def test_the_results_before_a_bad_line_are_printed(cli, folders, monkeypatch):
    lines = b"[5, 6, 1]\n" * 20 + b"[5, 99999]\n[5]\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(lines))))
    run = cli("generate", "--target", folders.t5, "--draft=none", "--json", "--max_new_tokens=4")
    assert (run.status, len(run.out.splitlines())) == (1, 20) and "Line 21 " in run.err


def test_closed_standard_output_gets_one_line(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        run = cli("--version")
    assert run.status == 1 and run.err.startswith("error: Standard output is closed")


def test_a_huge_or_raw_value_is_cut_and_escaped(cli):
    run = cli("generate", "--target=a", "--kernels", "\x1b[2J\u2028" + "x" * 500_000, "a")
    assert run.status == 1 and len(run.err) < 1100 and run.err[:-1].isprintable()


def test_a_long_job_shows_its_progress_in_a_log(cli, folders, monkeypatch):
    monkeypatch.setattr(progress.TimeLeft, "_QUIET_SECONDS", 0)
    run = cli("generate", "--target", folders.t5, "--draft=none", "--max_new_tokens=4", "a", "a")
    assert " 50% Decoding" in run.err


def test_only_a_broken_pipe_closes_the_caller_s_output(capfd, monkeypatch):
    def fail(_):
        raise PermissionError("Not yours")

    monkeypatch.setattr(main, "_dispatch", fail)
    assert main.main(["generate"]) == 1
    print("Still open", flush=True)
    assert capfd.readouterr() == ("Still open\n", "error: Not yours.\n")


def test_a_full_disk_leaves_an_earlier_file_whole(tmp_path):
    (path := tmp_path / "tuned.gin").write_text("earlier")
    code = (
        "import resource as r, sys; r.setrlimit(r.RLIMIT_FSIZE, (99, 99)); "
        "from speculative.io.storage import write_file; write_file(sys.argv[1], 'x' * 999)"
    )
    _, err = processes.run("-Bc", code, path, status=1)
    assert f"Cannot write {path}" in err and path.read_text() == "earlier"
