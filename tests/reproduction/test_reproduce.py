import csv
import json
import re

import pytest

from speculative import progress, theory
from speculative.io.storage import Folder
from speculative.reproduction import materials, report
from speculative.reproduction.setting import METHODS, published
from tests import tiny


def table(folder, name):
    return list(csv.DictReader((folder / f"{name}.csv").read_text().splitlines()))


@pytest.mark.slow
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
    texts = [" ".join(tiny.WORDS[i : i + 5]) for i in range(4)]
    rows = [dict.fromkeys(["en", "de", "article", "highlights", "text"], text) for text in texts]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = [f"--{task}={tmp_path}/rows.json" for task in ("wmt", "cnn", "lm1b")]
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
    monkeypatch.delattr(materials, "load_generators")
    assert cli("reproduce", *flags).status == 0 and (out / "report.html").read_text() == page
    assert "whose target is" in cli("reproduce", *flags, "--target", folders.flan).err


def test_a_draft_is_needed(cli, tmp_path):
    assert "none cannot be one" in cli("reproduce", "--draft=none", "--output_dir", tmp_path).err
