import jax.numpy as jnp

from speculative.decoding.loop import Decoder
from speculative.policy import GammaController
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


def test_blocks_narrow_as_the_batch_grows():
    widths = [toy.costs(0.06, 9).best_gamma(batch) for batch in (1, 4, 64)]
    assert widths[0] > widths[1] > widths[2] == 0


def test_where_unused_slots_cost_time_a_poor_draft_gets_fewer_or_none():
    decoder = Decoder(None, None, None, 6, costs=toy.costs(0.1, 6, skips_unused=False))
    controllers = {tokens: GammaController(decoder) for tokens in (5.0, 2.0, 1.05)}
    for tokens_per_call, controller in controllers.items():
        controller.observe(1, 16, 16 * tokens_per_call, 16)
    good, poor, useless = (controller.gamma for controller in controllers.values())
    assert 6 == good > poor > useless == 0


def test_a_draft_that_was_left_out_is_tried_again_ever_more_rarely():
    decoder = Decoder(None, None, None, 6, costs=toy.costs(0.1, 6, skips_unused=False))
    controller, spells = GammaController(decoder), []
    for tokens_per_call in (1, 1, 1, 1, 5, 5):  # The last inputs suit it.
        blocks = controller.blocks_until_review
        spells.append((controller.gamma > 0, blocks))
        controller.observe(1, blocks, blocks * tokens_per_call, blocks)
    assert spells == [(True, 16), (False, 64), (True, 16), (False, 128), (True, 16), (True, 16)]
