import csv
import json
import os
import re

import pytest

from speculative.drafters.ngram_table import NgramTable
from speculative.profiling import benchmark
from tests import tiny


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(tiny.TEXTS))
    return tmp_path / "texts.txt"


def test_a_counted_table_drafts(cli, folders, load, tmp_path):
    (plain,) = load(folders.t5, "none").generate(["a fox"], max_new_tokens=30)
    source, table = tmp_path / "ids.jsonl", tmp_path / "table"
    source.write_text(json.dumps(plain.tokens))
    assert cli("ngram", "--target", folders.t5, "--input", source, "--output", table).status == 0
    (result,) = load(folders.t5, str(table)).generate(["a fox"], max_new_tokens=30)
    assert result.tokens == plain.tokens and result.accepted > 5

    refused = cli("generate", "--target", folders.gpt2, "--draft", table, "a")
    assert refused.status == 1 and "another tokenizer" in refused.err


@pytest.mark.parametrize("order", [1, 2])
def test_text_is_counted_with_eos(cli, folders, texts, tmp_path, order):
    output = tmp_path / "table.npz"
    cli("ngram", "--target", folders.t5, "--input", texts, "--output", output, "--order", order)
    table = NgramTable.load(output)
    assert table.unigrams[1] == 3
    assert table.pair_counts.sum() == (order - 1) * table.unigrams.sum()


@pytest.mark.parametrize("command", ["ngram", "tune"])
def test_an_output_that_cannot_be_written_is_refused_first(cli, folders, texts, command):
    os.mkfifo(pipe := texts.with_name("pipe"))
    for output, message in [
        (texts, "also the input"),
        (texts / "x", "Cannot write"),
        (pipe, "a pipe"),
    ]:
        run = cli(command, "--target", folders.t5, "--input", texts, "--output", output)
        assert run.status == 1 and message in run.err
    assert texts.read_text() == "\n".join(tiny.TEXTS)


@pytest.mark.parametrize("drafting_pays", [True, False])
@pytest.mark.slow
def test_tune_ranks_drafts_and_writes_a_config_that_generate_takes(
    cli, folders, texts, tmp_path, monkeypatch, drafting_pays
):
    def counted(engine, batch, options, time_once=benchmark.time_once):
        """A clock that counts the target's calls, so that the winner is known."""
        found = time_once(engine, batch, options)
        price = 1 if drafting_pays or options.gamma == 0 else 9
        return found._replace(seconds=price * found.calls, prefill_seconds=0)

    monkeypatch.setattr(benchmark, "time_once", counted)
    output, table, chart = tmp_path / "tuned.gin", tmp_path / "all.csv", tmp_path / "all.png"
    run = cli(
        "tune", "--target", folders.t5, "--draft", "random", "--draft", folders.t5,
        "--input", texts, "--gamma=2", "--gamma=1", "--max_new_tokens=9", "--repeats=1",
        "--output", output, "--table", table, "--chart", chart,
    )  # fmt: skip
    assert run.status == 0, run.err
    random, own = map(float, re.findall(r"α = ([\d.]+)", run.out))
    assert own == 1 and random < 0.2
    assert re.search(r"1\. [\d.]+× (.+) with γ = (\w+)", run.out).groups() == (folders.t5, "2")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["draft"], row["gamma"]) for row in rows[2:]] == [(folders.t5, g) for g in "12"]
    assert float(rows[3]["tokens_per_call"]) == 3 and rows[3]["speedup_low"] == ""  # Too few.
    assert all(float(row["v"]) >= 1 for row in rows) and chart.read_bytes()[1:4] == b"PNG"
    result = json.loads(cli("generate", "--gin_file", output, "--json", "a").out)
    wanted = (folders.t5, 3) if drafting_pays else ("none", 9)
    assert (result["draft"], result["target_calls"]) == wanted


@pytest.mark.slow
def test_tune_sweeps_the_default_s_candidates_temperatures_and_verifiers(
    cli, folders, texts, tmp_path
):
    run = cli(
        "tune", "--target", folders.t5, "--input", texts, "--gamma=2", "--max_new_tokens=6",
        "--temperature=0", "--temperature=1", "--verifier=token", "--verifier=block",
        "--repeats=1", "--output", tmp_path / "tuned.gin", "--table", tmp_path / "all.json",
    )  # fmt: skip
    assert run.status == 0, run.err
    rows = json.loads((tmp_path / "all.json").read_text())
    assert {(row["draft"], row["temperature"], row["verifier"]) for row in rows} == {
        (draft, *sampling)
        for draft in ("copy", "copy,self")
        for sampling in [(0, "token"), (1, "token"), (1, "block")]
    }


@pytest.mark.slow
def test_a_tuned_config_turns_off_the_beams_that_were_not_timed(cli, texts, tmp_path):
    target, output = tiny.write_t5(tmp_path / "model"), tmp_path / "tuned.gin"
    tiny.reconfigure(tmp_path / "model/generation_config.json", num_beams=3)
    short = "--draft=copy", "--gamma=2", "--max_new_tokens=4", "--repeats=1"
    assert cli("tune", "--target", target, "--input", texts, "--output", output, *short).status == 0
    assert not json.loads(cli("generate", "--gin_file", output, "--json", "a").out).get("beams")
