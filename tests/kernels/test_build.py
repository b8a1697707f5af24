import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from speculative import Error, host
from speculative.kernels import build, choose_backend

ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, cwd=ROOT,
        capture_output=True, text=True,
    )  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", build.supported_instruction_sets()[1:])
def test_the_other_instruction_sets_with_more_threads_than_cores(name):
    tests = "tests/kernels/test_kernels.py", "tests/models/test_network.py"
    run = python(
        "-m", "pytest", *tests, "-k", "not xla", SPECULATIVE_ISA=name, SPECULATIVE_THREADS="5"
    )
    assert run.returncode == 0, run.stdout


def test_without_a_compiler_xla_is_used_and_that_is_said_once(folders, tmp_path, load):
    command = "-m", "speculative", "generate", "--target", folders.t5, "--draft", folders.t5_draft
    bare = {"CXX": "no-such-compiler", "SPECULATIVE_CACHE": str(tmp_path)}
    run = python(*command, "--json", "--max_new_tokens=9", "a fox", **bare)
    assert run.stderr.count("no C++ compiler") == 1
    (expected,) = load(folders.t5, "none").generate(["a fox"], max_new_tokens=9)
    assert json.loads(run.stdout)["tokens"] == expected.tokens
    assert any((tmp_path / "programs").glob("*/*")), "compiled programs are kept on disk"

    refused = python(*command, "--kernels=native", "a fox", **bare)
    assert refused.returncode == 1 and refused.stderr.count("\n") == 1


def test_the_library_is_cached_by_jaxlib_and_instruction_set(monkeypatch):
    monkeypatch.setattr(build, "_compile", lambda flags, path: None)
    monkeypatch.setattr(host, "cpu_features", lambda: frozenset({"avx2", "fma"}))
    paths = [build.library_path()]
    monkeypatch.setattr(host, "cpu_features", frozenset)
    paths.append(build.library_path())
    monkeypatch.setattr(build.jaxlib, "__version__", "0.0.1")
    assert len({*paths, build.library_path()}) == 3


def test_accelerators_get_xla_in_bfloat16():
    backend = choose_backend("auto", None, "tpu")
    assert (backend.native, backend.dtype) == (False, "bfloat16")
    with pytest.raises(Error, match="kernels=native runs on a CPU"):
        choose_backend("native", None, "gpu")
