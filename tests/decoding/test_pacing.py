import jax.numpy as jnp
import numpy as np

from speculative.decoding import pacing
from speculative.decoding.costs import Costs, PassTime
from tests import toy

COSTS = toy.costs(0.25, free_rows=9)
ADAPTIVE = {"length": 200, "gamma": 8, "costs": COSTS}


def test_a_good_draft_is_given_long_blocks():
    model = toy.scripted([2, 3, 4])
    assert toy.decode(model, model, **ADAPTIVE).calls[0] < 200 / 4


def test_a_confident_but_useless_draft_is_mostly_left_out():
    final = toy.decode(toy.scripted([2]), toy.scripted([3]), **ADAPTIVE)
    assert final.calls[0] == 200 and 0 < final.drafted[0] < 200 / 3


def test_a_draft_that_gets_better_is_taken_up_again():
    target = toy.random_table(0, vocab=8, positions=200)
    target = toy.Table(target.logits * 20)
    draft = toy.Table(target.logits.at[:60].multiply(-1))
    assert toy.accepted(toy.decode(target, draft, eos=-1, **ADAPTIVE))[0] > 80


def test_drafting_stops_after_a_doubtful_token():
    target = toy.scripted([2])
    doubtful = toy.Table(target.logits * jnp.array([1e-3]))
    final = toy.decode(target, doubtful, blocks=1, **ADAPTIVE)
    assert final.drafted[0] == toy.accepted(final)[0] == 1


def test_a_step_in_the_time_of_a_pass_does_not_keep_a_draft_from_starting():
    def first_pays(seconds):
        costs = Costs(PassTime.of(seconds), PassTime.of(np.zeros_like), padding=0.0)
        pays = pacing.payoff_rule(costs, pacing.AcceptanceStats.empty(1), jnp.ones(1, bool), 7)
        return pays(0, jnp.ones(1), jnp.full(1, 0.3))[0]

    assert first_pays(lambda tokens: 1 + 0.3 * (tokens > 1))
    assert not first_pays(lambda tokens: 1 + 0.3 * (tokens - 1))


def test_a_block_cost_is_paid_once_however_many_tokens_are_drafted():
    by_token = toy.costs(0.5, free_rows=32)
    by_block = toy.costs(0, free_rows=32).replace(draft_block=by_token.draft, max_gamma=9)

    def paying(costs):
        pays = pacing.payoff_rule(costs, pacing.AcceptanceStats.empty(1), jnp.ones(1, bool), 9)
        return pacing.paying_count(pays, jnp.full(1, 0.75), 9)[0]

    assert (paying(by_token), paying(by_block)) == (1, 9)
    assert by_block.first_gamma(1) == by_block.gammas[-1] == 9
    assert paying(by_block.replace(draft_block=toy.costs(4, free_rows=32).draft)) == 0


def test_blocks_narrow_as_the_batch_grows():
    widths = [toy.costs(0.06, 9, skips_unused=False).first_gamma(batch) for batch in (1, 2, 64)]
    assert widths[0] > widths[1] > widths[2]


def test_a_verifier_with_noise_of_its_own_drafts_on_through_an_open_choice():
    """Two equal models always agree, though none of their eight tokens has a lead."""
    even = toy.constant([0, 0, *[1 / 8] * 8])
    paced = ADAPTIVE | {"costs": toy.costs(0.12, free_rows=1e4)}
    assert toy.decode(even, even, rows=64, blocks=1, temperature=1, **paced).drafted.min() >= 2
