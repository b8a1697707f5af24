import csv
import json
import re
import shutil

import pytest

from speculative import theory
from speculative.io import progress
from speculative.io.storage import Folder
from speculative.reproduction import loader, report
from speculative.reproduction.setting import METHODS, published
from tests import tiny
from tests.processes import ROOT


def table(folder, name):
    return list(csv.DictReader((folder / f"{name}.csv").read_text().splitlines()))


def data_flags(folder):
    texts = [" ".join(tiny.WORDS[i : i + 5]) for i in range(4)]
    rows = [dict.fromkeys(["en", "de", "article", "highlights", "text"], text) for text in texts]
    (folder / "rows.json").write_text(json.dumps(rows))
    return [f"--{task}={folder}/rows.json" for task in ("wmt", "cnn", "lm1b")]


def test_the_formulas_need_no_model_and_give_the_paper_s_table_1(cli, tmp_path):
    assert cli("reproduce", "table1", "figure2", "--output_dir", tmp_path).status == 0
    assert cli("reproduce", "figure3", "figure4", "--output_dir", tmp_path).status == 0
    assert table(tmp_path, "table1") == published("table1")
    page = (tmp_path / "report.html").read_text()
    assert re.findall("<h2>(.*?)<", page) == ["Table 1", "Figure 2", "Figure 3", "Figure 4"]
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_model_output_is_escaped(tmp_path):
    (tmp_path / "figure1.png").write_bytes(b"")
    trace = {"prompt": "<script>", "lines": [[["own", "<script>"]]]}
    (tmp_path / "figure1.json").write_text(json.dumps(trace))
    page = report.page(Folder(tmp_path))
    assert "<script" not in page and page.count("&lt;script&gt;") == 2


def test_an_unknown_item(cli, tmp_path):
    assert "did you mean table" in cli("reproduce", "table6", "--output_dir", tmp_path).err


@pytest.mark.slow
def test_everything_on_tiny_models_and_again_without_them(cli, folders, tmp_path, monkeypatch):
    flags = data_flags(tmp_path)
    flags += ["--target", folders.t5, "--draft", folders.t5_draft, "--lm_target", folders.gpt2]
    flags += ["--lm_draft", folders.gpt2_draft, "--output_dir", out := tmp_path / "out"]
    flags += ["--chat_target", folders.llama, "--chat_draft", folders.llama_draft]
    monkeypatch.setattr(progress.TimeLeft, "_QUIET_SECONDS", 0)
    assert (run := cli("reproduce", *flags)).status == 0, run.err
    assert run.err.count("% trace, lm1b") == 1  # The figure and the report share it.

    tables = {name: table(out, name) for name in ("table2", "table3", "table4", "table5")}
    assert {name: len(rows) for name, rows in tables.items()} == {
        n: len(published(n)) for n in tables
    }
    for row in tables["table3"]:
        runs = row["draft"] in ("unigram", "bigram", "T5-small", "GPT-like-6M", "LaMDA-100M")
        assert (row["alpha"] != "") == runs == ("paper's alone" not in row["measured_on"])
    first = tables["table4"][0]
    expected = theory.speedup(float(first["alpha"]), 7, float(first["c"]))
    assert float(first["expected"]) == pytest.approx(expected, abs=0.02)
    lenient = [float(row["alpha"]) for row in tables["table5"] if row["draft"] == "T5-small"]
    assert lenient == sorted(set(lenient)) and lenient[0] == float(tables["table2"][3]["alpha"])

    page = (out / "report.html").read_text()
    assert (page.count("<img"), page.count("<table")) == (5, 6)
    assert {row["method"] for row in table(out, "beyond")} == set(METHODS)
    assert (out / "figure5.pdf").read_bytes().startswith(b"%PDF")
    assert r"\begin{tabular}" in (out / "table2.tex").read_text()
    ours = (out / "table3.md").read_text().partition("\n\n")[2].partition("Leviathan")[0]
    assert "| dialog | llama\\_draft |" in ours and "LaMDA" not in ours
    monkeypatch.delattr(loader, "load_generators")
    assert cli("reproduce", *flags).status == 0 and (out / "report.html").read_text() == page
    assert "whose target is" in cli("reproduce", *flags, "--target", folders.flan).err

    log = out / "measurements.jsonl"
    records = [json.loads(line) for line in log.read_text().splitlines()]
    earlier = {}  # As earlier releases logged `beyond`: all methods of an input in one piece.
    for record in records:
        is_method = record["key"].startswith("methods")
        key = record["key"].partition(f" {folders.t5_draft} [")[0].partition(" self [")[0]
        value = earlier.get(key, {}) | record["value"] if is_method else record["value"]
        earlier[key] = {n: v for n, v in value.items() if n != "adaptive γ"} if is_method else value
    log.write_text("".join(json.dumps({"key": k, "value": v}) + "\n" for k, v in earlier.items()))
    assert cli("reproduce", *flags).status == 0
    assert {row["method"] for row in table(out, "beyond")} == set(METHODS) - {"adaptive γ"}

    for record in {record["key"].split()[0]: record for record in records}.values():
        empty = type(record["value"])()
        lines = [json.dumps(r | {"value": empty} if r is record else r) + "\n" for r in records]
        log.write_text("".join(lines))
        run = cli("reproduce", *flags)
        assert run.status == 1 and f"{record['key']!r} in {log} is damaged" in run.err


@pytest.mark.slow
def test_beyond_takes_any_draft_and_adds_one_to_a_run(cli, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("speculative.reproduction.tables.TEMPERATURES", (0,))  # Fewer programs.
    head = shutil.copytree(ROOT / "tests/data/head_format_1", tmp_path / "head")
    out = tmp_path / "out"
    flags = ["beyond", *data_flags(tmp_path), "--target", folders.t5, "--output_dir", out]
    assert (run := cli("reproduce", *flags, "--draft", head)).status == 0, run.err
    before = table(out, "beyond")
    assert [(row["method"], row["our_draft"]) for row in before] == [
        ("Algorithm 1", str(head)), ("adaptive γ", str(head)), ("tree", str(head)),
        ("self-draft", "self"),
    ]  # fmt: skip
    assert "| Algorithm 1 | head |" in (out / "beyond.md").read_text()

    assert (run := cli("reproduce", *flags, "--draft", head, "--draft=copy")).status == 0, run.err
    after = table(out, "beyond")
    assert [row for row in after if row["our_draft"] != "copy"] == before and len(after) == 6
    tiny.reconfigure(head / "draft.json", alpha=0.5)
    assert f"draft of {head} changed" in cli("reproduce", *flags, "--draft", head).err


def test_the_paper_s_tables_need_fixed_drafts(cli, tmp_path):
    assert "only beyond takes" in cli("reproduce", "--draft=auto", "--output_dir", tmp_path).err
    assert "at most three" in cli("reproduce", *["--draft=copy"] * 4, "--output_dir", tmp_path).err
    many = ["--chat_draft=copy"] * 4
    assert "at most three" in cli("reproduce", *many, "--output_dir", tmp_path).err
    assert "none cannot be one" in cli("reproduce", "--draft=none", "--output_dir", tmp_path).err
