"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "speculative"
BASICS = {"errors", "host", "input_files", "options", "progress", "results", "storage",
          "theory", "traces"}  # fmt: skip
# Each may import those after it.
LAYERS = ["cli", "reproduction", "evaluation", "t5x", "loading", "generator", "running",
          "checkpoints", "drafters", "models", "kernels", "decoding"]  # fmt: skip


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "speculative":
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


@pytest.mark.parametrize("part", [*LAYERS, *sorted(BASICS)])
def test_imports_point_one_way(part):
    paths = list((PACKAGE / part).glob("*.py")) or [PACKAGE / f"{part}.py"]
    allowed = BASICS | set(LAYERS[LAYERS.index(part) :] if part in LAYERS else [])
    assert {name for path in paths for name in imported(path)} <= allowed


def test_every_part_has_a_place():
    parts = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "py."))}
    assert parts == BASICS | set(LAYERS)
