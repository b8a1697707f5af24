"""Other work on the machine does not distort the passes' times, which are kept for later runs."""

import collections

import pytest

from speculative.cost_model.passes import fit_passes

CALL, PADDING = 1e-4, 3e-5


def true_seconds(tokens):
    return 0.03 + 0.0015 * tokens


def machine(delay):
    """`delay(width, count, round)` is the time that other work adds."""
    calls = collections.Counter()

    def seconds_for(case):
        width, count, passes = case
        calls[case] += 1
        work = (true_seconds(count) if count else 0) + PADDING * (width - count)
        return CALL + passes * work + delay(width, count, calls[case])

    return seconds_for, calls


def test_a_quiet_machine_is_timed_in_three_rounds():
    seconds_for, calls = machine(lambda *_: 0)
    passes = fit_passes(seconds_for)
    assert passes.padding == pytest.approx(PADDING)
    for tokens in (1, 2, 8, 64, 256):
        assert passes.decoding(tokens) == pytest.approx(true_seconds(tokens), rel=1e-3)
    assert set(calls.values()) == {3}


def test_one_disturbed_count_does_not_raise_the_larger_ones():
    passes = fit_passes(machine(lambda width, count, round: 0.08 * (count == 2))[0])
    for tokens in (2, 4):
        assert passes.decoding(tokens) == pytest.approx(true_seconds(4), rel=1e-3)


def test_a_disturbance_that_outlasts_three_rounds_is_waited_out():
    passes = fit_passes(machine(lambda width, count, round: 0.08 * (count > 1 and round < 6))[0])
    assert passes.decoding(2) == pytest.approx(true_seconds(2), rel=1e-3)


def test_timing_ends_though_the_disturbance_does_not():
    seconds_for, calls = machine(lambda width, count, round: 0.08 * (count > 1))
    fit_passes(seconds_for)
    assert set(calls.values()) == {9}
