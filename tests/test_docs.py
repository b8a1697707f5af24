"""Runs the manual's examples, with tiny models in place of the public ones, and the notebook."""

import json
import re
import shlex
import sys
from importlib import import_module

import pytest

from speculative.cli import flags
from speculative.cli.main import COMMANDS
from tests import tiny
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ELSEWHERE = (
    "gs://",
    "--tpu",
    "--gpu",
    "--module_import",
    "--coordinator",
    "paper/",
    "--lm1b",
    "drafts/",
    "spec_bench",
)  # Parsed only.


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture
def shrink(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    rows = [dict.fromkeys(["en", "de"], " ".join(tiny.WORDS[i : i + 4])) for i in range(2)]
    for name in ("news.jsonl", "newstest2013.jsonl", "newstest2014.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name in ("german.txt", "test.en", "test.de"):
        (tmp_path / name).write_text("\n".join(filter(None, tiny.TEXTS)))
    (tmp_path / "pairs").mkdir()  # Gin looks here before the packaged configs.
    pair = f"load.target = '{folders.t5}'\nload.draft = '{folders.t5_draft}'\n"
    (tmp_path / "pairs/t5_large_small.gin").write_text(pair)
    return lambda text: text.replace("google-t5/t5-large", folders.t5).replace(
        "google-t5/t5-small", folders.t5_draft
    )


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    # `lm_eval` takes the harness's flags, and has tests of its own.
    return [line for line in lines if re.match("speculative (?!lm_eval)", line)]


WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python") or commands(page)]


def test_the_pages_that_should_have_examples_have_them():
    wanted = {"README.md", "usage.md", "python.md", "research.md", "evaluation.md", "configs.md"}
    assert wanted <= {page.name for page in WITH_EXAMPLES}


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_run(page, shrink, cli, tmp_path):
    """A block whose first line is a comment with a file's name is saved under that name."""
    names = {}
    for block in map(shrink, blocks(page, "(?:python|gin)")):
        if saved := re.match(r"# (\w+\.(py|gin))\n", block):
            (tmp_path / saved[1]).write_text(block)
            sys.path.append(str(tmp_path))
        else:
            exec(block, names)
    for line in commands(page):
        command, *arguments = shlex.split(shrink(line), comments=True)[1:]
        assert flags.parse(arguments, import_module(f"speculative.cli.{command}").FLAGS, "")
        if not any(mark in line for mark in ELSEWHERE):
            run = cli(command, *arguments)
            assert run.status == 0, (line, run.err)
            if "--compare" in arguments:
                assert re.search(r"Identical to plain decoding: (\d+) of \1\.", run.err)


def anchors(page):
    """GitHub's names for the page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text("utf-8")):
            path, _, anchor = link.partition("#")
            linked = page.parent / path if path else page
            assert linked.exists(), (page.name, link)
            assert not anchor or anchor in anchors(linked), (page.name, link)


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    names = {flag.name for c in COMMANDS for flag in import_module(f"speculative.cli.{c}").FLAGS}
    assert names - set(re.findall(r"--(\w+)", manual)) == set()


@pytest.mark.slow
def test_the_notebook_runs(hub, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("DEMO_PAIR", f"{hub('google/flan-t5-small')} {hub('google-t5/t5-small')}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "notebooks/demo.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=900, kernel_name="python3").execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert any("line-through" in data.get("text/html", "") for data in shown)
    assert any("image/png" in data for data in shown)
