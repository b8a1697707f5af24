import json
import re

import pytest

from speculative.drafters.ngram_table import NgramTable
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
    for output, message in [(texts, "also the input"), (texts / "x", "Cannot write")]:
        run = cli(command, "--target", folders.t5, "--input", texts, "--output", output)
        assert run.status == 1 and message in run.err
    assert texts.read_text() == "\n".join(tiny.TEXTS)


def test_tune_ranks_drafts_and_writes_a_config_that_generate_takes(cli, folders, texts, tmp_path):
    output = tmp_path / "tuned.gin"
    run = cli(
        "tune", "--target", folders.t5, "--draft", folders.t5, "--draft", "random",
        "--input", texts, "--max_gamma=2", "--max_new_tokens=9", "--output", output,
    )  # fmt: skip
    assert run.status == 0, run.err
    own, random = map(float, re.findall(r"α = ([\d.]+)", run.out))
    assert own == 1 and random < 0.2
    assert len(re.findall(r"^ +[12] .*× .*×$", run.out, re.M)) == 4
    (best, name, gamma), (second, *_) = re.findall(r"\d\. ([\d.]+)× (.+) with γ = (\w+)", run.out)
    assert float(best) >= float(second)
    written = output.read_text()
    assert "'none'" in written or (
        repr(name) in written and re.search(f"gamma = '?{gamma}", written)
    )
    assert len(json.loads(cli("generate", "--gin_file", output, "--json", "a").out)["tokens"]) == 9
