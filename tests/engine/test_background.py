"""Compiling on spare cores, which these tests claim to have, and what a call of the loop costs."""

import itertools
import json
import threading

import jax
import pytest

from speculative.engine import loop_program, programs
from speculative.engine.batch import Batch
from speculative.hardware import clock, spare_cores
from speculative.loading.checkpoint import Checkpoint
from speculative.policy import controller
from speculative.policy.strategies import PLAIN
from speculative.profiling import benchmark
from tests import processes

ENDLESS = {"max_new_tokens": 100, "min_new_tokens": 100}


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """No program is in memory or on disk, and cores are spare."""
    monkeypatch.setenv("SPECULATIVE_CACHE", str(tmp_path))
    monkeypatch.setattr(programs, "_compiled", type(programs._compiled)())
    monkeypatch.setattr(spare_cores, "count", lambda platform: 4)


@pytest.fixture
def traced(monkeypatch):
    """For each loop that is traced, whether the main thread had to do that."""
    found, lower = [], programs.Call._lower

    def recorded(call):
        if call.function is loop_program._run:
            found.append(threading.current_thread() is threading.main_thread())
        return lower(call)

    monkeypatch.setattr(programs.Call, "_lower", recorded)
    return found


@pytest.fixture
def plain(folders, load):
    return load(folders.llama, "none", kernels="xla").with_draft(None)


def test_a_run_s_programs_compile_side_by_side(plain, fresh, monkeypatch):
    together, build = threading.Barrier(4, timeout=60), jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *a: (together.wait(), build(*a))[1])
    plain.prefix_cache_bytes = 0
    assert plain.generate(["a fox"], max_new_tokens=4)[0].tokens  # Start, two prefills, the loop.


def test_a_failed_compilation_is_raised_to_its_caller_and_then_tried_again(
    plain, fresh, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(jax.stages.Lowered, "compile", lambda *_: 1 / 0)
        plain.programs.run(abs, -1)
    assert plain.programs.run(abs, -1) == 1


def test_other_strategies_and_longer_caches_compile_while_one_decodes(
    plain, folders, fresh, traced, profile, monkeypatch
):
    profile(first_capacity=64)
    generator, observe = plain.with_draft(folders.llama_draft), controller.Timed.observe
    strategies, may_compile, start = [], threading.Event(), spare_cores.start

    def observed(control, call):
        """A block takes a fifth of a second, and the background is held up for twelve of them."""
        strategies.append(control._choice.strategy)
        observe(control, call._replace(seconds=0.2 * max(call.calls)))
        if len(strategies) == 12:
            may_compile.set()
            generator.background.finish_all()

    def held_up(work):
        return start(lambda: may_compile.wait(60) and work())

    monkeypatch.setattr(controller.Timed, "observe", observed)
    monkeypatch.setattr(Batch, "_blocks_in", lambda *_: 1)
    monkeypatch.setattr(
        "speculative.engine.background.spare_cores", type("", (), {"start": held_up})
    )
    monkeypatch.setattr("speculative.engine.background._MOST_JOBS", 2)
    monkeypatch.setattr(
        type(generator.policy.planner), "strategies", lambda *_: [PLAIN, chain_of(folders)]
    )
    monkeypatch.setattr(
        type(generator.policy.planner),
        "first_guess",
        lambda _, options, work: chain_of(folders) if options.gamma else PLAIN,
    )
    (result,) = generator.generate(["a fox"], max_new_tokens=60, min_new_tokens=60, batch_size=1)
    assert set(strategies[:12]) == {chain_of(folders)} and PLAIN in strategies[12:]
    assert traced == [True, False]
    longer = plain.generate(["a fox"], **ENDLESS, gamma=0)[0]
    assert traced == [True, False, False] and longer.tokens[:60] == result.tokens


def chain_of(folders):
    return PLAIN._replace(draft=folders.llama_draft, gamma=2)


def test_the_command_s_programs_are_traced_before_the_weights_are_read(
    cli, folders, fresh, traced, monkeypatch
):
    before, load = [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda *a: before.append(len(traced)) or load(*a))
    flags = "--kernels=xla", "--gamma=2", "--max_new_tokens=5"
    run = cli("generate", "--target", folders.t5, "--draft", folders.t5_draft, *flags, "a", "fox")
    assert run.status == 0 and before == [1] and len(traced) == 1


@pytest.fixture
def slow_first_runs(monkeypatch):
    """Every program seems new, and the clock jumps by an hour in its first run."""
    ticks = itertools.count()
    monkeypatch.setattr(clock, "now", lambda: next(ticks) * 1e-3 + 3600 * programs.first_runs())

    def forget():
        for program in programs.in_memory().values():
            program.has_run = False

    forget()
    return forget


def test_compare_counts_no_first_run(cli, folders, slow_first_runs):
    command = "generate", "--target", folders.llama, "--draft=none", "--kernels=xla", "--json"
    assert json.loads(cli(*command, "--max_new_tokens=4", "a fox").out)["seconds"] > 3600
    slow_first_runs()
    found = json.loads(cli(*command, "--max_new_tokens=4", "--compare", "a fox").out)
    assert found["seconds"] == pytest.approx(found["plain_seconds"]) and found["seconds"] < 1


def test_a_benchmark_and_a_trial_count_no_first_run(plain, slow_first_runs, monkeypatch):
    generator, seen = plain.with_draft("copy"), []
    observe = controller.Timed.observe
    monkeypatch.setattr(controller.Timed, "observe", lambda *a: seen.append(a[1]) or observe(*a))
    monkeypatch.setattr(controller.Timed, "observe_prefill", lambda _, s, n: seen.append([s] * 4))
    options = generator.source.options(ENDLESS)
    assert benchmark.time_once(generator, generator.prompts(["a"], options), options).seconds < 1
    assert len(seen) > 2 and all(call[0] < 1 and call[3] < 1 for call in seen)


def test_a_stream_runs_one_block_for_its_first_piece_and_then_many(plain, monkeypatch):
    calls, step = [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda *a: calls.append(None) or step(*a))
    stream, stats = plain.stream("a", **ENDLESS), plain.shared_scheduler.stats
    first = next(stream)
    blocks = stats.live_slots
    assert blocks == len(calls) < 5
    assert first + "".join(stream) == stream.result.text and len(calls) < blocks + 10


def test_a_later_call_walks_no_weights(plain):
    class Watched(dict):
        walks = 0

    def flatten(params):
        Watched.walks += 1
        return list(params.values()), tuple(params)

    jax.tree_util.register_pytree_node(Watched, flatten, lambda k, v: dict(zip(k, v, strict=True)))
    model = type(plain.target)(
        Watched(plain.target.params), plain.target.config, plain.target.backend
    )
    for _ in range(3):
        key = programs.Call(abs, (model, 1), (), {}, model.backend).key
    assert (
        Watched.walks == 1
        and key != programs.Call(abs, (plain.target, 1), (), {}, model.backend).key
    )


@pytest.mark.slow
def test_the_command_does_not_wait_for_a_compilation_that_it_no_longer_needs():
    setup = (
        "import atexit, threading; from speculative.hardware import spare_cores; "
        "atexit.register(print, 'saved'); spare_cores.start(threading.Event().wait)"
    )
    assert processes.run(*processes.after(setup), "--version")[0].endswith("saved\n")
