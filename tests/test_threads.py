"""Settings for each input, and threads that share one generator."""

import gc
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from speculative import Error
from speculative.engine import programs, sizing, turns
from speculative.engine.batch import Batch
from speculative.engine.prefill import Prefiller
from speculative.engine.rows import Stats, Stopwatch
from tests import processes

USUAL = {"max_new_tokens": 40, "min_new_tokens": 4, "gamma": 2}
OWN = [
    {},
    {"temperature": 1.0, "seed": 5},
    {"temperature": 2.0, "top_k": 3, "seed": 6},
    {"max_new_tokens": 5},
]


@pytest.fixture
def generator(folders, load):
    return load(folders.llama, "none").with_draft(folders.llama_draft)


def tokens(results):
    return [result.tokens for result in results]


def test_an_input_with_its_own_settings_gets_a_lone_call_s_result(generator):
    together = generator.generate(["a fox"] * 4, per_input=OWN, **USUAL)
    alone = [generator.generate(["a fox"], **USUAL | own)[0] for own in OWN]
    assert tokens(together) == tokens(alone) and len({*map(str, tokens(alone))}) == 4
    assert [result.seed for result in together] == [None, 5, 6, None]


def test_a_call_s_seed_is_still_combined_with_each_index(generator):
    sampled = USUAL | {"temperature": 1.0, "seed": 3}
    usual = tokens(generator.generate(["a"] * 3, **sampled))
    mixed = generator.generate(["a"] * 3, per_input=[{}, {"seed": 3}, {"seed": None}], **sampled)
    assert tokens(mixed) == [usual[0], usual[0], usual[2]] and usual[0] != usual[1]


@pytest.mark.slow
def test_an_own_seed_fixes_the_tokens_of_a_verifier_that_depends_on_gamma(generator):
    sampled = {"temperature": 1.0, "verifier": "token", "max_new_tokens": 30}
    crowd = generator.generate(["a"] * 16, per_input=[{}] * 15 + [{"seed": 9}], **sampled)
    assert crowd[-1].tokens == generator.generate(["a"], seed=9, **sampled)[0].tokens


@pytest.mark.parametrize(
    ("per_input", "message"),
    [
        ([{}], "2 inputs, and per_input has 1"),
        ({"seed": 1}, "a list of dictionaries"),
        ([{}, 5], "a list of dictionaries"),
        ([{}, {"temprature": 1}], "no option temprature"),
    ],
)
def test_wrong_per_input(generator, per_input, message):
    with pytest.raises(Error, match=message):
        generator.generate(["a", "b"], per_input=per_input)


@pytest.fixture
def crowd(generator, monkeypatch):
    """Runs each job in a thread. No batch starts until all have added their requests."""

    def run(*jobs):
        scheduler, arrived = generator.shared_scheduler, threading.Barrier(len(jobs), timeout=60)
        submit = scheduler.submit
        with monkeypatch.context() as patch, ThreadPoolExecutor(len(jobs)) as pool:
            patch.setattr(scheduler, "submit", lambda requests: (submit(requests), arrived.wait()))
            return [pool.submit(job) for job in jobs]

    return run


def test_threads_share_passes_and_get_what_they_would_get_alone(generator, crowd):
    def stream():
        pieces = generator.stream("b", **USUAL)
        assert pieces.result is None
        return "".join(pieces), pieces.result.tokens

    jobs = [lambda own=own: tokens(generator.generate(["a"], **USUAL | own)) for own in OWN[:3]]
    together = [future.result() for future in crowd(*jobs, stream)]
    stats = generator.shared_scheduler.stats
    assert stats.live_slots > 0.4 * stats.slots and stats.slots % 4 == 0
    (lone,) = generator.generate(["b"], **USUAL)
    assert together == [*(job() for job in jobs), (lone.text, lone.tokens)]


def test_a_longer_input_joins_a_running_batch(generator):
    stream, long = generator.stream("a", **USUAL), [5, 9, 17] * 60
    first = next(stream)
    joined = generator.generate([long], **USUAL | {"max_new_tokens": 4})
    assert stream.result is None and generator.shared_scheduler.has_requests
    assert first + "".join(stream) == generator.generate(["a"], **USUAL)[0].text
    assert tokens(joined) == tokens(generator.generate([long], **USUAL | {"max_new_tokens": 4}))


def test_a_stream_that_is_closed_or_dropped_leaves(generator):
    closed, dropped = (generator.stream("a", **USUAL) for _ in range(2))
    next(closed), next(dropped)
    closed.close()
    assert generator.shared_scheduler.has_requests and list(closed) == []
    gc.disable()
    del dropped
    gc.enable()
    assert not generator.shared_scheduler.has_requests


def test_one_caller_s_faulty_processor_fails_that_call_alone(generator, crowd):
    def faulty(history, logits):
        raise ValueError("my own fault")

    bad, good = crowd(
        lambda: generator.generate(["a"], processors=[faulty], **USUAL),
        lambda: generator.generate(["a"], **USUAL),
    )
    assert "my own fault" in str(bad.exception())
    assert tokens(good.result()) == tokens(generator.generate(["a"], **USUAL))


def test_an_interrupted_call_does_not_spoil_another_s_stream(generator, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    stream = generator.stream("a", **USUAL)
    first = next(stream)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Batch, "step", interrupt)
        generator.generate(["b"], **USUAL)
    assert first + "".join(stream) == generator.generate(["a"], **USUAL)[0].text


def test_an_interruption_while_requests_are_sorted_loses_none(generator, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    scheduler, options = generator.shared_scheduler, generator.source.options(USUAL)
    request = scheduler.add(*generator.prompts(["a"], options), options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("speculative.engine.scheduler._join_group", interrupt)
        scheduler.wait(request)
    assert scheduler.has_requests
    scheduler.wait(request)
    assert request.completions[0].tokens == generator.generate(["a"], **USUAL)[0].tokens


ENDLESS = {"max_new_tokens": 200, "min_new_tokens": 200, "gamma": 0}


@pytest.fixture
def plain(folders, load):
    return load(folders.llama, "none").with_draft(None)


def batches(generator):
    return [batch for batch in generator.shared_scheduler._batches.values() if batch]


def test_a_stream_that_nobody_reads_is_not_decoded_and_delays_no_call(plain):
    unread = [plain.stream("a", **ENDLESS | {"min_new_tokens": 200 - n}) for n in range(5)]
    for stream in unread:
        next(stream)
    stats = plain.shared_scheduler.stats
    before = stats.live_slots
    (result,) = plain.generate([[5] * 700], **ENDLESS | {"max_new_tokens": 3, "min_new_tokens": 3})
    assert stats.live_slots - before == len(result.tokens) == 3


def test_a_short_call_does_not_wait_for_a_long_one_that_fills_the_batch(plain):
    scheduler, options = plain.shared_scheduler, plain.source.options(ENDLESS | {"batch_size": 1})
    long = scheduler.add(*plain.prompts(["a"], options), options)
    scheduler.step(stream=True)
    stream = plain.stream("b", **ENDLESS | {"batch_size": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Batch, "_blocks_in", lambda *_: 1)
        next(stream)
    assert not long.is_finished


@pytest.fixture
def memory(monkeypatch):
    """Makes a prefill fail as XLA does, if its caches have more than so many slots."""
    prefill = Prefiller.prefill

    def limit(slots):
        def limited(self, model, prompts, inputs, capacity, *rest):
            if len(inputs.prefix) * capacity > slots:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory.")
            return prefill(self, model, prompts, inputs, capacity, *rest)

        monkeypatch.setattr(Prefiller, "prefill", limited)

    return limit


def test_a_request_that_cannot_fit_fails_alone(plain, memory):
    (expected,), stream = plain.generate(["a"], **ENDLESS), plain.stream("a", **ENDLESS)
    first = next(stream)
    memory(500)
    with pytest.raises(Error, match="Out of memory for an input of 300 tokens"):
        next(plain.stream([5] * 300, **ENDLESS))  # It joins the other's batch.
    assert first + "".join(stream) == expected.text
    with pytest.raises(Error, match="Out of memory while scoring"):
        plain.score([[5] * 700], ["a"])


def test_a_call_that_is_too_large_for_one_batch_goes_on_in_smaller_ones(plain, memory, caplog):
    expected = tokens(plain.generate(["a", "b", "c"], **ENDLESS))
    memory(500)
    assert tokens(plain.generate(["a", "b", "c"], **ENDLESS)) == expected
    assert "goes on in batches of 1" in caplog.text
    with pytest.raises(Error, match="Out of memory with batch_size 4"):
        plain.generate(["a", "b", "c"], batch_size=4, **ENDLESS)


def test_a_signal_s_exception_stays_in_the_main_thread(plain, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    step, main, sent = Batch.step, threading.get_ident(), threading.Event()

    def signalled(batch, *arguments):
        if not sent.is_set():
            sent.set()
            signal.pthread_kill(main, signal.SIGUSR1)
        return step(batch, *arguments)

    (expected,), other = plain.generate(["a"], **ENDLESS), plain.stream("a", **ENDLESS)
    first, before = next(other), signal.signal(signal.SIGUSR1, time_out)
    (batch,) = batches(plain)
    monkeypatch.setattr(Batch, "step", signalled)
    with pytest.raises(TimeoutError):
        list(plain.stream("b", **ENDLESS))
    signal.signal(signal.SIGUSR1, before)
    assert batches(plain) == [batch]  # The other's work was not lost.
    with ThreadPoolExecutor(1) as pool:
        assert first + pool.submit("".join, other).result() == expected.text


def test_another_thread_may_close_a_stream_that_is_being_read(plain, monkeypatch):
    stream, step = plain.stream("a", **ENDLESS), Batch.step

    def closed_meanwhile(batch, *arguments):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(stream.close).result()
        return step(batch, *arguments)

    monkeypatch.setattr(Batch, "step", closed_meanwhile)
    assert list(stream) == [] and stream.result is None
    assert plain.shared_scheduler.stats.live_slots == 1 and not plain.shared_scheduler.has_requests


@pytest.mark.slow
def test_a_stream_that_is_left_open_ends_quietly_at_the_exit(folders):
    code = f"""
import speculative
stream = speculative.load({folders.llama!r}, None).stream("a", min_new_tokens=40)
for piece in stream:
    break
"""
    assert processes.run("-c", code) == ("", "")


def test_another_thread_s_compiling_is_neither_left_out_of_a_timing_nor_waited_for(plain):
    watch = Stopwatch(plain.programs, Stats())
    with watch.timing() as elapsed, ThreadPoolExecutor(1) as pool:
        pool.submit(plain.programs.run, lambda x: x + 1, 1).result()
    assert elapsed() >= plain.programs.seconds > 0 == plain.programs.thread_seconds

    plain.programs.run(abs, -1)
    with ThreadPoolExecutor(1) as pool, programs._compiling:
        assert pool.submit(plain.programs.run, abs, -1).result(timeout=60) == 1


@pytest.mark.parametrize("name", ["target", "tokenizer", "drafter"])
def test_a_generator_s_parts_cannot_be_assigned(generator, name):
    with pytest.raises(Error, match=f"{name} cannot be assigned"):
        setattr(generator, name, None)


def test_calls_under_way_end_on_the_weights_that_they_began_with(plain, folders, load):
    other = load(folders.llama_draft, "none")
    old, new = (each.generate(["a"], **ENDLESS)[0] for each in (plain, other))
    before = plain.stream("a", **ENDLESS)
    first = next(before)
    plain._models.policy = other.policy
    assert "".join(plain.stream("a", **ENDLESS)) == new.text != old.text
    assert first + "".join(before) == old.text
    assert plain.score(["a"], ["b"]) == other.score(["a"], ["b"])


def test_with_draft_carries_the_seeds_and_the_prefix_cache_s_size_over(plain):
    plain.prefix_cache_bytes = 0
    other, sampled = plain.with_draft(None), {"temperature": 1.0, "max_new_tokens": 2}
    seeds = [each.generate(["a"], **sampled)[0].seed for each in (plain, other, plain)]
    assert len(set(seeds)) == 3 and other.prefix_cache_bytes == 0


def test_generators_on_a_mesh_run_one_at_a_time():
    class OnMesh:
        partitioner = object()

    inside, most = [], []

    def run(_):
        with turns.alone_on_mesh(OnMesh()):
            inside.append(None)
            time.sleep(0.001)
            most.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(20)))
    assert max(most) == 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow_after_first
def test_random_traffic_keeps_memory_bounded_and_callers_apart(plain, monkeypatch, seed):
    """Streams arrive, are read, left unread or closed, among calls of which some cannot fit."""
    rng, streams, step = random.Random(seed), {}, Batch.step
    prompts = [[5, 9], [7] * 30, [9, 4] * 100]
    settings = ENDLESS | {"max_new_tokens": 60, "min_new_tokens": 3, "bad_words": [[256]]}
    alone = [plain.generate([prompt], **settings)[0] for prompt in prompts]
    plain.prefix_cache_bytes = 0

    def is_bounded(batch):
        roster = batch._roster
        need = sum(own.slots for own in roster.requests.values())
        return batch._rows.state.tokens.size <= sizing.MEMORY_FACTOR * need

    def checked(batch, *arguments):
        assert not batch._roster.is_paused
        assert all(is_bounded(other) for other in batches(plain) if other is not batch)
        finished = step(batch, *arguments)
        assert is_bounded(batch) or batch._straggling_blocks  # It is about to shrink.
        assert batch._straggling_blocks <= sizing.BLOCKS_BEFORE_SHRINKING
        return finished

    monkeypatch.setattr(Batch, "step", checked)
    prefill = Prefiller.prefill

    def no_room_for_the_longest(self, model, given, *rest):
        if any(len(prompt.tokens) == 201 for prompt in given):
            raise MemoryError
        return prefill(self, model, given, *rest)

    monkeypatch.setattr(Prefiller, "prefill", no_room_for_the_longest)
    for _ in range(60):
        action, number = rng.choice("sssrrcgx"), rng.randrange(len(prompts))
        if action == "s":
            stream = plain.stream(prompts[number], **settings)
            streams[stream] = number, next(stream, "")
        elif action == "g":
            limit, count = rng.choice([3, 60]), rng.choice([1, 3, 12])
            found = plain.generate(
                [prompts[number]] * count, **settings | {"max_new_tokens": limit}
            )
            assert tokens(found) == [alone[number].tokens[:limit]] * count
        elif action == "x":
            with pytest.raises(Error, match="Out of memory for an input of 201"):
                next(plain.stream([3] * 201, **settings))
        elif streams:
            number, first = streams.pop(stream := rng.choice([*streams]))
            if action == "r":
                assert first + "".join(stream) == alone[number].text
            stream.close()
    for stream, (number, first) in streams.items():
        assert first + "".join(stream) == alone[number].text
    assert not plain.shared_scheduler.has_requests
