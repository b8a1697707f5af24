import json

import jax
import pytest

from speculative.cli import plan
from speculative.hardware import tpus
from speculative.profiling import hlo


def operation(name, count, scope="step"):
    attributes = (
        f'metadata={{op_name="run/{scope}/x"}}, backend_config={{"estimated_cycles":"{count}"}}'
    )
    return f"  %{name} = f32[8]{{0}} add(%a, %b), {attributes}"


def loop(name, body, scope="step"):
    return f'  %{name} = (f32[8]) while(%a), body=%{body}, metadata={{op_name="run/{scope}/while"}}'


def computation(header, *lines):
    return "\n".join([f"{header} (a: f32[8]) -> f32[8] {{", *lines, "}", ""])


def test_cycles_are_summed_for_the_draft_the_target_and_the_loop_s_entry():
    block = (
        loop("w1", "lagging", "draft/catch_up"),
        loop("w2", "drafting", "draft"),
        operation("t", 900),
    )
    program = hlo.HloModule(
        computation("%lagging", operation("l", 5000))
        + computation("%drafting", operation("d", 20))
        + computation("%block", *block)
        + computation("ENTRY %main", operation("e", 3), loop("w3", "block"))
    )
    assert program.loop_costs(hlo.tpu_cycles, gamma=7) == (900, 140, 3)
    assert program.loop_costs(hlo.gpu_launches, gamma=7) == (1, 7, 1)
    assert program.loop_costs(hlo.gpu_host_waits, gamma=7) == (1, 7, 0)


@pytest.mark.slow
def test_without_the_compiler_s_cycles_a_pass_takes_the_time_to_read_its_weights(
    cli, folders, monkeypatch
):
    """A CPU stands in for the chip, and its programs carry no estimates."""
    monkeypatch.setattr(plan, "require_extra", lambda *needed: None)
    monkeypatch.setattr(tpus, "compile_only", lambda: None)
    monkeypatch.setattr(tpus, "devices", lambda tpu: jax.devices())
    flags = "--target", folders.t5, "--draft", folders.t5_draft, "--tpu=v4-2", "--gamma=3"
    flags += ("--kernels=xla",)  # A TPU's back end, where a CPU would get the native one.
    estimate = json.loads(cli("plan", *flags, "--alpha=0.5", "--json").out)["estimate"]
    seconds = estimate["compiler_seconds"]
    assert seconds["plain_step"] == seconds["target_pass"] == seconds["bandwidth_step"] > 0
    assert estimate["speedup"] == pytest.approx(1 + 0.5 + 0.25 + 0.125)
    assert "Estimated speed-up with the encoders" in cli("plan", *flags).out
