"""A run or a job is refused once the user's own code or weights have changed."""

import ast
import importlib
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import speculative
from speculative.profiling import tuning
from speculative.profiling.intervals import Estimate
from speculative.runs import replay
from speculative.runs.object_digests import digests

SOURCE = """
import gin, jax, jax.numpy as jnp, numpy as np, speculative

SHIFT = np.load("shift.npy")

@jax.jit
def shifted(tokens):
    return tokens + SHIFT

class Mine:
    def __init__(self):
        self.table = {"token": jnp.asarray(int(open("token.txt").read()))}

    def init(self, inputs, capacity):
        return inputs.source_length

    def propose(self, state, context):
        tokens = jnp.full((len(state), context.gamma), shifted(self.table["token"]), jnp.int32)
        return speculative.Proposal(tokens, jnp.full(len(state), context.gamma)), state

with gin.config.interactive_mode():
    gin.register(Mine)
"""


@pytest.fixture
def reloaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_drafter.py").write_text(SOURCE)
    np.save("shift.npy", 0)
    (tmp_path / "token.txt").write_text("5")

    def reload():
        sys.modules.pop("own_drafter", None)
        return importlib.import_module("own_drafter")

    return reload


def test_digests_follow_the_code_and_weights_wherever_they_are(reloaded, tmp_path):
    seen = [digests(reloaded().Mine())]
    assert digests(reloaded().Mine()) == seen[0]
    (tmp_path / "token.txt").write_text("7")
    seen.append(digests(reloaded().Mine()))
    np.save("shift.npy", 7)
    seen.append(digests(reloaded().Mine()))
    assert len({each["weights"] for each in seen}) == 3 and seen[0]["code"] == seen[2]["code"]
    (tmp_path / "own_drafter.py").write_text(SOURCE.replace("tokens + SHIFT", "SHIFT + tokens * 2"))
    assert digests(reloaded().Mine())["code"] != seen[0]["code"]


def test_evaluate_refuses_a_drafter_that_was_trained_again(reloaded, cli, folders, tmp_path):
    reloaded()
    (tmp_path / "in.txt").write_text("a fox\n")
    command = (
        "evaluate", "--target", folders.t5, "--gin.load.draft=@Mine()", "--gamma=2",
        "--input=in.txt", "--max_new_tokens=4", "--output_dir=run",
    )  # fmt: skip
    first = cli(*command)
    assert first.status == 0 and cli(*command).out == first.out, first.err
    (tmp_path / "token.txt").write_text("6")
    run = cli(*command)
    assert run.status == 1 and "The weights of your draft changed" in run.err


GUESSER = """
import gin, jax.numpy as jnp, speculative

class Guesser:
    def __init__(self, path, name=None):
        self.token = int(open(path).read())
        self.name = name

    def init(self, inputs, capacity):
        return inputs.source_length

    def propose(self, state, context):
        tokens = jnp.full((len(state), context.gamma), self.token, jnp.int32)
        return speculative.Proposal(tokens, jnp.full(len(state), context.gamma)), state

with gin.config.interactive_mode():
    gin.register(Guesser)
"""
SHORT = {"gamma": 2, "max_new_tokens": 4}


@pytest.fixture
def leave(tmp_path, monkeypatch):
    """Enters a project with a drafter. Calling it moves to a folder with a module of that name."""
    for name in ("project", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/guesser.py").write_text("raise ImportError('the wrong module')")
    paths = [*sys.path]
    monkeypatch.setattr(sys, "path", [*paths, str(tmp_path / "project")])
    monkeypatch.chdir(tmp_path / "project")
    files = {
        "guesser.py": GUESSER,
        "token.txt": "5",
        "in.txt": "a fox\nthe dog\n",
        "own.gin": "import guesser\nGuesser.path = 'token.txt'\nb/Guesser.name = 'mine'\n"
        "load.draft = [@Guesser(), @b/Guesser(), @Guesser()]",
    }
    for name, content in files.items():
        (tmp_path / "project" / name).write_text(content)

    def go():
        monkeypatch.chdir(tmp_path / "elsewhere")
        sys.path[:] = [str(tmp_path / "elsewhere"), *paths]
        del sys.modules["guesser"]

    yield go
    sys.modules.pop("guesser", None)


def test_a_run_of_gin_s_objects_replays_from_anywhere(leave, cli, folders, tmp_path):
    flags = "--input=in.txt", "--gamma=2", "--max_new_tokens=4", "--output_dir=run"
    first = cli("evaluate", "--target", folders.t5, "--gin_file=own.gin", *flags)
    assert first.status == 0, first.err
    names = [each["draft"] for each in json.loads(first.out)["drafts"]]
    assert names == ["Guesser", "mine", "Guesser (2)"]
    run = tmp_path / "project/run"
    code = json.loads((run / "run.json").read_text())["code"]
    assert code == {"guesser": str(tmp_path / "project/guesser.py")}
    assert f"IMPORT_PATHS = ['{tmp_path}/project']\n" in (run / "config.gin").read_text()
    leave()
    again = cli("evaluate", "--gin_file", run / "config.gin")
    assert again.out == first.out, again.err
    assert sys.path[0] == str(tmp_path / "elsewhere")
    (tmp_path / "project/token.txt").write_text("6")
    assert "of your draft 1 changed" in cli("evaluate", "--gin_file", run / "config.gin").err


def test_a_run_of_python_s_objects_replays_too(leave, cli, folders, tmp_path):
    drafter = importlib.import_module("guesser").Guesser("token.txt")
    found = speculative.evaluate(folders.t5, drafter, Path("in.txt"), "run", **SHORT)
    drafter.unpicklable = lambda: None
    speculative.evaluate(folders.t5, drafter, ["a fox"], "other", **SHORT)
    leave()
    again = cli("evaluate", "--gin_file", tmp_path / "project/run/config.gin")
    assert again.status == 0 and json.loads(again.out) == found, again.err
    refused = cli("evaluate", "--gin_file", tmp_path / "project/other/config.gin")
    assert refused.status == 1 and "guesser.Guesser, which could not be pickled" in refused.err


class Fields(NamedTuple):
    most: int


def test_a_named_tuple_is_an_object_and_not_a_list_of_drafts(tmp_path):
    text, pickles = replay.to_gin({"load": {"draft": Fields(3)}}, replay.Origin(), f"{tmp_path}/")
    for name, content in pickles.items():
        (tmp_path / name).write_bytes(content)
    written = ast.literal_eval(text.partition("load.draft = ")[2])
    restored = replay.with_stored_objects({"load": {"draft": written}})["load"]["draft"]
    assert (type(restored), restored.most) == (Fields, 3)


def test_a_run_that_recorded_gin_s_lines_as_typed_resumes(leave, cli, folders, tmp_path):
    command = (
        "evaluate", "--target", folders.t5, "--gin_file=own.gin", "--gin.load.draft=@Guesser()",
        "--input=in.txt", "--gamma=2", "--max_new_tokens=4", "--output_dir=run",
    )  # fmt: skip
    first = cli(*command)
    manifest = json.loads(Path("run/run.json").read_text())
    assert manifest["format"] == 2
    manifest["settings"]["draft"] = [
        "import guesser", "Guesser.path = 'token.txt'", "b/Guesser.name = 'mine'",
        "load.draft = @Guesser()",
    ]  # fmt: skip
    Path("run/run.json").write_text(json.dumps(manifest))
    again = cli(*command)
    assert again.out == first.out, again.err


def test_tune_names_its_winner_so_that_any_folder_finds_it(
    leave, cli, folders, tmp_path, monkeypatch
):
    def mine_wins(generator, inputs, settings, repeats):
        speedup = Estimate(2.0 if generator.draft_name == "mine" else 1.5, None)
        return [trial._replace(speedup=speedup) for trial in tune(generator, inputs, settings, 1)]

    tune = tuning.tune
    monkeypatch.setattr(tuning, "tune", mine_wins)
    flags = "--input=in.txt", "--gamma=2", "--max_new_tokens=4"
    run = cli("tune", "--target", folders.t5, "--gin_file=own.gin", *flags)
    assert run.status == 0 and "1. 2.00× mine with γ = 2" in run.out, run.err
    assert "load.draft = @b/Guesser()\n" in Path("tuned.gin").read_text()
    leave()
    run = cli("generate", "--gin_file", tmp_path / "project/tuned.gin", "--json", "a fox")
    assert run.status == 0 and json.loads(run.out)["drafted"] > 0, run.err


@pytest.mark.slow
def test_reproduce_takes_gin_s_objects(leave, cli, folders, monkeypatch):
    monkeypatch.setattr("speculative.reproduction.tables.TEMPERATURES", (0,))  # Fewer programs.
    Path("wmt.json").write_text(json.dumps([{"en": "a fox", "de": "a"}] * 2))
    command = (
        "reproduce", "beyond", "--wmt=wmt.json", "--output_dir=out", "--gin_file=own.gin",
        f"--gin.load.target={folders.t5}", "--gin.load.draft=@b/Guesser()",
    )  # fmt: skip
    assert (run := cli(*command)).status == 0, run.err
    assert "| adaptive γ | mine |" in Path("out/beyond.md").read_text()
    assert "guesser" in json.loads(Path("out/run.json").read_text())["code"]
    assert "leave generate.gamma out" in cli(*command, "--gin.generate.gamma=3").err
    Path("token.txt").write_text("6")
    assert "The weights of your draft mine changed" in cli(*command).err
