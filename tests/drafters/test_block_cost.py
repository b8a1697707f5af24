"""A user's drafter that makes a whole block in one pass, and says what the block costs."""

import jax.numpy as jnp
import pytest

import speculative
from speculative import theory
from speculative.evaluation import figures
from speculative.options import Options
from speculative.profiling import measures, tuning

TEXTS = ["a fox", "the dog"]


class Constant:
    def __init__(self, **costs):
        vars(self).update(costs)

    def init(self, inputs, capacity):
        return inputs.source_length

    def propose(self, state, context):
        tokens = jnp.full((len(state), 8), 5, jnp.int32)
        return speculative.Proposal(tokens, jnp.full(len(state), 8)), state


@pytest.fixture
def priced(folders, load):
    return lambda **costs: load(folders.t5, "none").with_draft(Constant(**costs))


@pytest.fixture
def even_times(monkeypatch):
    """Every part takes one step of the target."""
    timed = measures._timed
    monkeypatch.setattr(measures, "_timed", lambda *call: (1.0, timed(*call)[1]))


def test_auto_drafts_further_when_the_cost_is_the_block_s(priced):
    def first_block(generator):
        (result,) = generator.generate(TEXTS[:1], max_new_tokens=4)
        return result.drafted / result.target_calls

    assert first_block(priced(block_cost=0.4)) > first_block(priced(cost=0.4))


@pytest.mark.parametrize(
    ("stated", "c", "block"),
    [({}, 0.25, 0), ({"block_cost": 0.1}, 0, 1), ({"block_cost": 0.4, "cost": 0.1}, 0.125, 0.5)],
)
def test_the_measured_time_is_divided_as_stated(priced, even_times, stated, c, block):
    generator = priced(**stated)
    costs = measures.measure_costs(generator, generator.prompts(TEXTS, Options()), Options(), ())
    assert (costs.c, costs.block) == pytest.approx((c, block))


def test_tune_and_evaluate_charge_a_block_once(priced, folders, even_times, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_with_prefill", lambda gain, *runs: gain)
    settings = {"gamma": 2, "max_new_tokens": 4, "batch_size": 1}
    (trial,) = tuning.tune(priced(block_cost=0.1), TEXTS, [Options(**settings)], repeats=1)
    assert trial.predicted == pytest.approx(theory.expected_tokens(trial.alpha.value, 2) / 2)
    found = speculative.evaluate(folders.t5, Constant(block_cost=0.1), TEXTS, tmp_path, **settings)
    assert (found["c"], found["expected_speedup"]) == pytest.approx((0.5, trial.predicted))


def test_the_expectation_under_auto_is_at_the_best_gamma():
    best = theory.speedup(0.8, theory.optimal_gamma(0.8, 0.1), 0.1)
    assert figures.expectation(0.8, 0.1, 0, "auto") == {"c": 0.1, "expected_speedup": best}
    assert figures.expectation(0.5, 0, 0.25, "auto")["expected_speedup"] == pytest.approx(2 / 1.25)
    assert figures.expectation(0.1, 0.5, 0, "auto")["expected_speedup"] == 1


@pytest.mark.parametrize("value", [-1, float("nan"), "0.1", None, [0.1]])
@pytest.mark.parametrize("name", ["cost", "block_cost"])
def test_a_cost_that_is_no_share_of_a_step_is_refused(priced, name, value):
    with pytest.raises(speculative.Error, match=f"The drafter's {name} is .* from 0 up"):
        priced(**{name: value})
