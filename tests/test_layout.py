"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "speculative"
# Each may import only those after it.
LAYERS = [
    "cli", "lm_eval", "distillation", "reproduction", "evaluation", "runs", "profiling", "t5x",
    "exactness", "functional", "generator", "processing", "engine", "policy", "drafters",
    "cost_model", "loading", "models", "text", "formats", "kernels", "decoding", "hardware", "io",
    "results", "traces", "options", "constraints", "theory", "errors",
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


def modules_imported(source):
    """Every name that may be a module, also of imports that are lazy or only for types."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def circle_in(sources):
    """Modules that import each other in turn, or None. `sources` has each one's text."""

    def module_of(name):
        return name if name in sources else name.rpartition(".")[0]

    imports = {name: {*map(module_of, modules_imported(text))} for name, text in sources.items()}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_modules_import_each_other():
    def name_of(path):
        return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        )

    sources = {name_of(path): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
    sources["speculative"] = ""  # It imports the public names lazily.
    assert circle_in(sources) is None
    assert circle_in({"f.a": "from f import b", "f.b": "def g():\n from f.a import x"})


def test_the_top_holds_only_public_modules():
    public = "errors exactness functional generator lm_eval results t5x theory traces"
    assert sorted(path.stem for path in PACKAGE.glob("[a-z]*.py")) == public.split()


def test_every_part_has_a_place():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} - {"__init__", "__main__"} == set(LAYERS)
