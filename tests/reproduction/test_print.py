"""The tables and Figure 1 as a reader sees them, from made-up measurements of realistic sizes."""

import dataclasses
import itertools
import json
import re
import shutil
import subprocess

import pytest

from speculative import Error
from speculative.evaluation.table import to_table
from speculative.io.storage import Folder
from speculative.profiling import export, markup
from speculative.profiling.intervals import Estimate
from speculative.reproduction import figures, layout, report, tables
from speculative.reproduction.experiments import Speed
from speculative.reproduction.setting import METHODS, SCALES

TABLES = ["table1", "table2", "table3", "table4", "table5", "beyond"]
LONG = "/runs/my_distilled_draft_with_50%_of_the_layers"
ODD = "<b>a|b_c--$"


class Measured:
    """Answers as `Experiments` does."""

    def __init__(self, **models):
        self.scale = dataclasses.replace(SCALES["laptop"], **models)

    def alpha(self, task, draft, temperature, lenience=1):
        return Estimate(0.877, (0.869, 0.883)), 10_000 + 100 * temperature

    def speeds(self, task, temperature):
        few = Speed(Estimate(1.39, None), None, 8)
        many = Speed(Estimate(2.6, (2.45, 2.78)), Estimate(10.5, (9.9, 11)), 24)
        return dict.fromkeys(self.scale.drafts_of(task), many if task == "EnDe" else few)

    def costs(self, task):
        costs = {"c": 0.08, "v": dict.fromkeys("357", 1.2)}
        return dict.fromkeys(self.scale.drafts_of(task), costs)

    def methods(self, temperature):
        speed = self.speeds("EnDe", temperature)["T5-small"]
        return [
            (name, method._replace(draft=method.draft.format(draft=self.scale.draft[0])), speed)
            for name, method in METHODS.items()
        ]


def csv_of(name, **models):
    return export.to_csv(getattr(tables, name)(Measured(**models)))


def arranged(name, **models):
    return layout.arrange(name, csv_of(name, **models))


def test_our_rows_have_our_names_and_the_paper_s_stand_apart():
    table = arranged("table3")
    ours, papers = ([[cell.text for cell in row] for row in block.rows] for block in table.blocks)
    assert [block.title for block in table.blocks] == ["Ours", "Leviathan et al."]
    assert [column.header for column in table.columns][2:] == ["α (T = 0)", "α (T = 1)"]
    assert (len(ours), len(papers)) == (13, 16)
    assert ours[2] == ["lm1b", "distilgpt2", "0.877", "0.877"]
    assert papers[2] == ["lm1b", "GPT-like-6M", "0.88", "0.89"]
    assert "Our targets: gpt2 on lm1b, t5-large on EnDe and CNNDM, SmolLM2" in table.notes
    assert "distilgpt2 for GPT-like-6M" in table.notes and "model-written" in table.notes


def test_what_rows_repeat_is_in_the_caption():
    caption, body = markup.to_markdown(arranged("table2")).split("\n\n")
    for fact in ("t5-large", "T5-XXL", "10,000 to 10,100", "24 of EnDe, 8 of CNNDM", "10 inputs"):
        assert fact in caption and fact not in body
    assert "| Task | Draft | T | γ | α | Speed-up |" in body
    assert "| EnDe | t5-small | 0 | 7 | 0.877 ± 0.008 | 2.60× ± 0.18 |" in body


def test_decimals_line_up():
    latex = markup.to_latex(arranged("table2"), "table2")
    assert r"0.877 & ${}\pm 0.008$ & 2.60$\times$ & ${}\pm 0.18$ \\" in latex
    assert r"0.8\phantom{0}\phantom{0} &  & 2.8$\times$\phantom{0} &  \\" in latex


@pytest.mark.parametrize("name", TABLES[1:])
def test_an_earlier_release_s_table_reads_the_same(name):
    rows = getattr(tables, name)(Measured())
    earlier = [{k: v for k, v in row.items() if not k.startswith("our_")} for row in rows]
    assert layout.arrange(name, export.to_csv(earlier)) == arranged(name)


def test_names_are_as_short_as_tells_them_apart():
    wanted = {
        "google-t5/t5-small,self": "t5-small,self",
        "/runs/a/draft": "a/draft",
        "/runs/b/draft": "b/draft",
        "/runs/a/draft+copy": "draft+copy",
        "gs://bucket/mine/checkpoint_1000": "mine/checkpoint_1000",
        "copy": "copy",
        "/runs/copy": "runs/copy",
    }
    assert markup.short_names(wanted) == wanted


def test_a_model_s_name_stays_text_in_every_format(tmp_path):
    models = {"target": ODD, "draft": (ODD,)}
    (tmp_path / "table2.csv").write_text(csv_of("table2", **models))
    (tmp_path / "about.json").write_text(json.dumps({"<b>": ODD}))
    page, table = report.page(Folder(tmp_path)), arranged("table2", **models)
    assert "<b>" not in page and "<td>&lt;b&gt;a|b_c--$</td>" in page
    markdown, latex = markup.to_markdown(table), markup.to_latex(table, "table2")
    assert markdown.count(r"\<b\>a\|b\_c--\$") == 6  # Twice in the caption, and in four rows.
    assert latex.count(r"\textless{}b\textgreater{}a\textbar{}b\_c-{}-\$") == 6


def test_a_damaged_table_is_named(tmp_path):
    (tmp_path / "table2.csv").write_text(csv_of("table2").replace("0.869", "low"))
    with pytest.raises(Error, match="table2.csv is damaged"):
        report.page(Folder(tmp_path))


def test_figure_1_cuts_no_word():
    words = ["committee", "of", "inquiry,", "notwithstanding", "a", "recommendation"] * 5
    lines = [[("accepted", f" {w[:3]}"), ("rejected", "xx"), ("own", w[3:])] for w in words]
    rows = figures.trace_rows({"prompt": "The", "lines": lines})
    for count, ((_, context), *pieces) in enumerate(rows):
        shown = context.removeprefix("… ").split()
        assert shown and shown == ["The", *words[:count]][-len(shown) :]
        assert len(context) + sum(len(text) for _, text in pieces) <= 76
    assert rows[-1][0][1].startswith("… ")


def compared(names, groups=()):
    """`evaluate`'s table for drafts of these names."""
    values = {"tokens_per_call": 3.41, "alpha": 0.812, "speedup": 2.05, "bleu": 27.3}
    values |= {"tokens_per_call_difference": -0.42, "alpha_difference": 0.031}
    values |= {"speedup_difference": -0.11}
    found = values | {f"{name}_interval": [v - 0.02, v + 0.03] for name, v in values.items()}
    drafts = [found | {"draft": name, "groups": dict.fromkeys(groups, found)} for name in names]
    summary = drafts[0] | {"drafts": drafts, "examples": 3000, "hardware": {"device": "1 × H100"}}
    settings = {"target": "t5-large", "temperature": 0, "gamma": 4, "batch_size": 1}
    return to_table(summary, settings | {"task": "wmt_ende"})


def typeset(folder, page, tables):
    """pdflatex's output. It says which kind of float each table became."""
    body = "".join(markup.to_latex(table, str(i)) + r"\clearpage" for i, table in enumerate(tables))
    assert not re.search(r"resizebox|scalebox|\\small|size\b(?! 1)|\\tiny", body)
    hooks = r"\AddToHook{env/table/begin}{\typeout{FLOAT column}}"
    hooks += r"\AddToHook{env/table*/begin}{\typeout{FLOAT page}}"
    preamble = rf"{page}\usepackage{{booktabs}}\sloppy{hooks}"
    (folder / "page.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "page.tex"]
    run = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", check=False)
    assert run.returncode == 0, run.stdout
    return run.stdout


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize(
    ("page", "in_a_column"),
    [
        (r"\documentclass[twocolumn]{article}", 2),  # Table 1, twice.
        (r"\documentclass[twocolumn,11pt,a4paper]{article}\textwidth=16cm\columnsep=6mm", 2),
        (r"\documentclass{article}\textwidth=5.5in", 15),
    ],
)
def test_every_table_fits_the_page_at_the_body_s_size(tmp_path, page, in_a_column):
    models = [{}, {"target": "/runs/FINE-TUNED-ON-NEWS-2024", "draft": (LONG, ODD)}]
    made = [arranged(name, **each) for name, each in itertools.product(TABLES, models)]
    made += [compared(["copy"]), compared([LONG, ODD]), compared(["a", "[b]"], ["qa", ODD])]
    output = typeset(tmp_path, page, made)
    assert not re.search("Overfull|too large", output), output
    assert output.count("FLOAT column") == in_a_column == len(made) - output.count("FLOAT page")


def test_the_report_names_every_device_that_measured_for_it(tmp_path):
    for device in ("one CPU", "a TPU", "one CPU"):
        report.record_set_up(Folder(str(tmp_path)), {"device": device})
    assert "device: one CPU and a TPU<" in report.page(Folder(str(tmp_path)))
