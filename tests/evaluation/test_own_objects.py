"""A run or a job is refused once the user's own code or weights have changed."""

import importlib
import sys

import numpy as np
import pytest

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
