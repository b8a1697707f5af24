"""Settings for each input, and threads that share one generator."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from speculative import Error
from speculative.engine.batch import Batch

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
