"""The controller on a simulated device, whose true times the profile does not know."""

import dataclasses
import gc

import pytest

from speculative import theory
from speculative.decoding.rules import Rules
from speculative.drafters.registry import parse_draft
from speculative.kernels import XlaBackend
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.names import open_checkpoint
from speculative.loading.target import Target
from speculative.options import Options
from speculative.policy import controller
from speculative.policy.policy import Policy
from speculative.policy.strategies import PLAIN, Workload

pytestmark = pytest.mark.timed
STEP, COMPILING = 0.02, 2.0
WRONG_PROFILES = {
    "right": {},
    "tokens seem free": {"multiply_adds": dict.fromkeys((32, 16, 8, 4), 140e9)},
    "tokens seem dear": {"bandwidth": 240e9, "call_seconds": 3e-6},
    "drafts seem dear": {"call_seconds": 300e-6},
}


@dataclasses.dataclass
class Device:
    alpha: float
    c: float
    extra_token: float  # In steps.

    def block(self, gamma):
        return STEP * (1 + gamma * (self.c + self.extra_token))

    def speedup(self, gamma):
        return theory.expected_tokens(self.alpha, gamma) * STEP / self.block(gamma)


SLOW, FAST = Device(0.6, 0.3, 0.6), Device(0.85, 0.05, 0.05)


@pytest.fixture
def new_policy(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECULATIVE_CACHE", str(tmp_path))
    target = Target(open_checkpoint("t5_base"), None)
    model, drafts = target.checkpoint.abstract(XlaBackend()), [parse_draft("t5_small", target)]
    return lambda: Policy(model, drafts, is_default=True, load=Checkpoint.abstract)


def simulate(policy, device, seconds, **options):
    """The speed-up over plain decoding, and each call's strategy."""
    elapsed, tokens, strategies = 0, 0, []
    while elapsed < seconds:
        control = controller.control(policy, Options(**options), Rules(), Workload(1, 1))
        left = 40
        while left > 0:
            strategy = control.choose(1, 1).strategy
            per_block = float(theory.expected_tokens(device.alpha, strategy.gamma))
            blocks = min(control.blocks_in(0.8) or 40, int(left / per_block) + 1)
            spent, added = blocks * device.block(strategy.gamma), blocks * per_block
            control.observe(controller.LoopCall(spent, [added], [blocks], 0, COMPILING))
            elapsed, tokens, left = elapsed + spent, tokens + added, left - added
            strategies.append(strategy)
    return tokens * STEP / elapsed, strategies


@pytest.mark.parametrize("figures", WRONG_PROFILES.values(), ids=WRONG_PROFILES)
def test_with_a_profile_wrong_by_ten_times_the_default_keeps_up_with_plain_decoding(
    new_policy, profile, figures
):
    profile(**figures)
    assert simulate(new_policy(), SLOW, seconds=40)[0] > 0.97


def test_the_first_guess_alone_would_not(new_policy, profile):
    profile(**WRONG_PROFILES["tokens seem free"])
    assert simulate(new_policy(), SLOW, 10, temperature=1, verifier="token")[0] < 0.7


@pytest.mark.parametrize("figures", WRONG_PROFILES.values(), ids=WRONG_PROFILES)
def test_it_comes_within_three_percent_of_the_best_fixed_gamma(new_policy, profile, figures):
    profile(**figures)
    simulate(policy := new_policy(), FAST, seconds=300)
    assert simulate(policy, FAST, seconds=40)[0] > 0.97 * max(map(FAST.speedup, range(64)))


def test_a_draft_is_dropped_within_seconds_and_comes_back_when_it_improves(new_policy):
    policy, useless = new_policy(), dataclasses.replace(FAST, alpha=0.05)
    assert simulate(policy, FAST, seconds=20)[0] > 1.5
    assert PLAIN in simulate(policy, useless, seconds=8)[1]
    assert simulate(policy, useless, seconds=20)[0] > 0.97
    simulate(policy, FAST, seconds=30)
    assert simulate(policy, FAST, seconds=10)[0] > 1.5


def test_long_runs_of_accepted_tokens_widen_the_block(new_policy):
    assert simulate(new_policy(), Device(0.995, 0, 0.01), seconds=30)[1][-1].gamma > 24


def test_a_stopped_process_does_not_condemn_a_good_draft(new_policy):
    simulate(policy := new_policy(), FAST, seconds=20)
    control = controller.control(policy, Options(), Rules(), Workload(1, 1))
    control.choose(1, 1)
    control.observe(controller.LoopCall(3600, [32], [8], 0, 0))
    assert simulate(policy, FAST, seconds=10)[0] > 1.5


def test_a_draft_that_helps_only_the_row_that_ends_first_is_dropped(new_policy, profile):
    profile(**WRONG_PROFILES["tokens seem free"])
    policy, strategies = new_policy(), []
    for _ in range(20):
        control = controller.control(policy, Options(), Rules(), Workload(2, 2))
        strategies.append(control.choose(2, 2).strategy)
        seconds, calls = (48, [48, 48]) if strategies[-1] == PLAIN else (58, [8, 36])
        control.observe(controller.LoopCall(seconds * STEP, [48, 48], calls, 0, COMPILING))
    assert set(strategies) != {PLAIN} and strategies.count(PLAIN) > 15


def test_a_later_run_starts_informed(new_policy, profile):
    profile(**WRONG_PROFILES["tokens seem free"])
    assert simulate(new_policy(), SLOW, seconds=3)[1][0] != PLAIN
    gc.collect()
    assert set(simulate(new_policy(), SLOW, seconds=1)[1]) == {PLAIN}


@pytest.mark.parametrize(
    "options", [{"gamma": 9}, {"lenience": 0.5}, {"temperature": 1, "verifier": "block"}]
)
def test_the_clock_overrules_no_number_and_changes_no_seed_s_tokens(new_policy, options):
    simulate(policy := new_policy(), SLOW, seconds=5)
    on_slow, on_fast = (set(simulate(policy, each, 5, **options)[1]) for each in (SLOW, FAST))
    (strategy,) = on_slow
    assert on_slow == on_fast and strategy.gamma == options.get("gamma", strategy.gamma) > 0
