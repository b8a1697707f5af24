"""The notebook's first cell, on stand-ins for Colab's runtimes. test_docs.py runs the others."""

import importlib.util
import json
import subprocess
import sys
from unittest import mock

import pytest

from tests.processes import ROOT


@pytest.mark.parametrize(
    ("plugin", "extras"),
    [
        (None, []),
        ("libtpu", ["jax[tpu]"]),
        ("jax_cuda12_plugin", ["jax[cuda12]"]),
        ("jax_cuda13_plugin", ["jax[cuda13]"]),
    ],
)
def test_the_runtime_s_plugin_is_upgraded_with_jax(monkeypatch, tmp_path, plugin, extras):
    cells = json.loads((ROOT / "notebooks/demo.ipynb").read_text("utf-8"))["cells"]
    source = next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    (tmp_path / "speculative-1.whl").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "IPython", mock.Mock())
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == plugin)
    monkeypatch.setattr(subprocess, "run", pip := mock.Mock())
    with pytest.raises(SystemExit, match="Installed"):
        exec(source, {})
    assert pip.call_args.args[0][5:] == ["speculative-1.whl", *extras]
