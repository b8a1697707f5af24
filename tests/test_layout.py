"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "speculative"
# Each may import only those after it.
LAYERS = [
    "cli", "lm_eval", "distillation", "reproduction", "evaluation", "runs", "profiling", "t5x",
    "exactness", "functional", "generator", "processing", "engine", "policy", "drafters",
    "cost_model", "loading", "models", "text", "formats", "kernels", "decoding", "hardware", "io",
    "results", "traces", "options", "theory", "errors",
]  # fmt: skip


def imported(source):
    """The parts of the package that it imports, in any form."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Imports are absolute."
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{base}{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "speculative" and name[1:])


def test_every_form_of_import_is_seen():
    source = "import speculative.a.x\nfrom speculative import b\nfrom speculative.c.y import z"
    assert list(imported(source)) == ["a", "b", "c"]


@pytest.mark.parametrize("part", LAYERS)
def test_imports_point_one_way(part):
    paths = list((PACKAGE / part).rglob("*.py")) or [PACKAGE / f"{part}.py"]
    found = {name for path in paths for name in imported(path.read_text("utf-8"))}
    assert found <= set(LAYERS[LAYERS.index(part) :])


def test_every_part_has_a_place():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} - {"__init__", "__main__"} == set(LAYERS)
