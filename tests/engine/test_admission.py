"""Admission and sizing under random traffic, with a stand-in for the device."""

import random

import pytest

from speculative.engine import admission, sizing
from speculative.engine.request import Prompt, Request
from speculative.hardware import profiles
from speculative.options import Options

NATIVE = sizing.Geometry(profiles.native_cpu(), replicas=1, has_encoder=False, max_positions=8192)
XLA = sizing.Geometry(profiles.xla_cpu(cores=2), replicas=1, has_encoder=True, max_positions=8192)
OPTIONS = {n: Options(max_new_tokens=n) for n in (3, 60, 250, 1000, 5000)}


def call(lengths, limit=60, **fields):
    caller = object()
    prompts = (Prompt(i, [0] * length, False) for i, length in enumerate(lengths))
    return [Request(prompt, OPTIONS[limit], caller=caller, **fields) for prompt in prompts]


def admit(group, *calls):
    for requests in calls:
        for request in admission.longest_first(requests):
            group.add(request)
    admission.admit([group])
    for roster in group.rosters:
        roster.is_started = True
    return [len(roster.requests) for roster in group.rosters]


@pytest.fixture
def group():
    return admission.Group(OPTIONS[60], None, None, NATIVE)


def test_callers_with_like_requests_share_a_batch(group):
    assert admit(group, call([20]), call([90], 250)) == [2]
    assert admit(group, call([30] * 6), call([300], 3)) == [9]


def test_a_long_prompt_does_not_widen_the_rows_of_short_ones(group):
    admit(group, call([20], is_streamed=True), call([20] * 62))
    assert admit(group, call([1500])) == [63, 1]
    assert [roster.footprint.prefix for roster in group.rosters] == [128, 2048]


def test_a_call_does_not_queue_behind_another_s_file(group):
    assert admit(group, call([20] * 500)) == [64]
    assert admit(group) == [128]
    assert admit(group, call([20], 3), call([20] * 500)) == [128, 1, 1]


def test_only_streams_join_streams_that_nobody_reads(group):
    admit(group, call([20], is_streamed=True, is_paused=True))
    assert admit(group, call([20], is_streamed=True, is_paused=True), call([20])) == [2, 1]


def test_a_new_caller_does_not_join_caches_that_have_grown_long(group):
    admit(group, call([20], 5000))
    group.rosters[0].capacity = 4096
    assert admit(group, call([20], 5000)) == [1, 1]


def test_a_mesh_keeps_a_row_for_each_replica():
    mesh = XLA._replace(replicas=4)
    assert sizing.stragglers(mesh, 4, 640, 160) == 0
    assert sizing.next_size(mesh, 16, live=1, wanted=0, may_shrink=True) == 4


@pytest.mark.parametrize("geometry", [NATIVE, XLA], ids=["native", "xla"])
@pytest.mark.parametrize("seed", range(4))
def test_no_caller_waits_for_another_and_memory_follows_the_live_rows(geometry, seed):
    rng, group = random.Random(seed), admission.Group(OPTIONS[60], None, None, geometry)
    calls, sizes, shared = [], {}, 0
    for _ in range(150):
        is_stream = rng.random() < 0.4
        count = 1 if is_stream else rng.choice([1, 1, 1, 5, 150])
        lengths = [rng.choice([5, 20, 20, 100, 400, 1500, 6000]) for _ in range(count)]
        arrived = call(lengths, rng.choice([*OPTIONS]), is_streamed=is_stream)
        cancelled = calls.pop(rng.randrange(len(calls))) if len(calls) > 12 else []
        calls.append(arrived)
        seated = [r for roster in group.rosters for r in seats(roster)]
        ended = {request for request in seated if not request.is_paused and rng.random() < 0.3}
        group.remove(ended | set(cancelled))
        for request in ended:
            request.unfinished = 0
        admit(group, arrived)
        for first, *_ in calls:
            first.is_paused = first.is_streamed and rng.random() < 0.5

        running = {request.caller for roster in group.rosters for request in seats(roster)}
        assert running == {r.caller for each in calls for r in each if not r.is_finished}
        for roster in group.rosters:
            assert len(roster.callers) == 1 or len(roster.requests) <= roster.footprint.max_size
            shared += len(roster.callers) > 1
            live = seats(roster)
            size = max(sizes.get(roster, 0), sizing.padded_size(geometry, len(live)))
            slots = roster.footprint.slots
            if len(live) <= sizing.stragglers(geometry, size, slots, roster.least_need):
                size = sizing.next_size(geometry, size, len(live), 0, may_shrink=True)
            sizes[roster] = size
            need = sum(admission.footprint_of(geometry, request).slots for request in live)
            assert len(live) <= size and size * slots <= 16 * need
    assert shared > 10


def seats(roster):
    """Those of its requests that run now."""
    return list(roster.requests)[: roster.footprint.max_size]
