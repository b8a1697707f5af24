import jax
import jax.numpy as jnp
import numpy as np
import pytest

import speculative
from speculative import Error, Proposal
from speculative.drafters.copy import CopyDrafter, CopyOr
from speculative.drafters.model import ModelDrafter
from speculative.drafters.random import RandomDrafter
from tests import toy


def proposal(source, tokens, gamma=3, start=1):
    """Of the copy drafter, with padding after both sequences. The output begins at `start`."""
    padded = lambda ids: jnp.array([[*ids, 7, 8, 9]])  # noqa: E731
    inputs = speculative.Inputs(padded(source), jnp.array([len(source)]), None, jnp.array([start]))
    context = speculative.Context(
        tokens=padded(tokens), length=jnp.array([len(tokens)]), limit=jnp.array([gamma]),
        gamma=gamma, vocab_size=99, eos=1, key=None, draw=None, pays=lambda *_: jnp.array([True]),
    )  # fmt: skip
    return jax.jit(lambda: CopyDrafter().propose(CopyDrafter().init(inputs, 99), context)[0])()


def copied(source, tokens):
    draft = proposal(source, tokens)
    return draft.tokens[0, : draft.count[0]].tolist()


@pytest.mark.parametrize(
    ("source", "tokens", "expected"),
    [
        ([2, 3, 4, 5, 6], [0, 2], [3, 4, 5]),
        ([3, 9, 9, 2, 3, 4, 5, 6, 3, 8], [0, 2, 3], [4, 5, 6]),  # The longest match wins.
        ([], [2, 5, 2, 6, 4, 3, 2], [6, 4, 3]),  # Of equals in the output, the latest.
        ([2, 3, 4], [0, 3], [4]),  # A copy stops at the end of the source,
        ([2, 3], [0, 7], []),  # and padding is not text.
        ([2, 3], [5, 3], []),  # The source does not run on into the output.
        ([2, 3, 4, 5], [0], [2, 3, 4]),  # The first guess is the source's opening,
        ([], [2], []),  # if there is a source.
    ],
)
@pytest.mark.slow_after_first
def test_copy(source, tokens, expected):
    assert copied(source, tokens) == expected


RUN = list(range(10, 20))
EDITED = [30, 50, 32, 51, *RUN, 30, 31, 32, 33, 34, 35]  # 30 and 32 also occur before the run.


@pytest.mark.parametrize(
    ("edit", "expected"),
    [([60], [31, 32, 33]), ([60, 61, 30], [31, 32, 33]), ([32], [33, 34, 35])],
    ids=["substitution", "insertion", "deletion"],
)
@pytest.mark.slow_after_first
def test_a_copy_picks_up_after_an_edit(edit, expected):
    assert copied(EDITED, [0, 70, *RUN, *edit]) == expected


@pytest.mark.slow
def test_a_short_match_is_trusted_only_where_a_copy_is_expected():
    def confidence(tokens):
        return float(proposal(EDITED, tokens).confidence[0, 0])

    opening, after_edit, elsewhere = [0, 33], [0, 70, *RUN, 33], [0, 70, 71, 33]
    assert min(confidence(opening), confidence(after_edit)) > 0.5 > confidence(elsewhere)


@pytest.mark.slow
def test_a_long_copy_with_an_edit_is_drafted_as_far_as_pays():
    source = list(range(2, 102))
    script = [*source[:60], 110, *source[61:]]
    target, options = (
        toy.scripted(script, vocab=111),
        {"length": 100, "source": source, "gamma": 64},
    )
    assert toy.decode(target, CopyDrafter(), **options).calls[0] == 2
    free, dear = (
        toy.decode(target, CopyDrafter(), costs=toy.costs(0, free_rows), **options)
        for free_rows in (256, 2)
    )
    assert toy.outputs(free) == toy.outputs(dear) == [tuple(script)]
    assert free.calls[0] <= 3 and dear.calls[0] > 10


@pytest.mark.slow
def test_model_and_copy_take_turns():
    quoted = list(range(2, 26))
    script = [30, 31, *quoted, *range(39, 31, -1)]
    target = toy.scripted(script, vocab=40)
    draft = toy.scripted([30, 31, 2, 3, *[0] * 22, *script[-8:]], vocab=40)  # Lost in the quote.
    options = {"length": len(script), "source": quoted, "gamma": 4}
    calls = [
        toy.decode(target, drafter, **options).calls[0]
        for drafter in (CopyOr(ModelDrafter(draft, 0.1), long_match=2), draft, CopyDrafter())
    ]
    assert calls[0] == 8 < min(calls[1:])


def test_random_drafts_are_spread_over_the_vocabulary_when_greedy():
    final = toy.decode(toy.scripted([2], vocab=4), RandomDrafter(), length=2, rows=4000, gamma=1)
    _, counts = np.unique(final.origin[:, 1], return_counts=True)
    np.testing.assert_allclose(counts / 4000, [0.25] * 4, atol=0.03)


class Fixed:
    """A user's drafter, and not a pytree."""

    def __init__(self, token, extra_rows=0):
        self.token, self.extra_rows = token, extra_rows

    def init(self, inputs, capacity):
        return None

    def propose(self, state, context):
        tokens = jnp.full((len(context.length) + self.extra_rows, context.gamma), self.token)
        return Proposal(tokens, jnp.full(len(tokens), 99)), state


@pytest.mark.parametrize("token", [5, -3, 10**6])
@pytest.mark.slow_after_first
def test_a_user_s_drafter_cannot_change_the_output(folders, load, token):
    (plain,) = load(folders.t5, "none").generate(["a fox"], max_new_tokens=12)
    (result,) = speculative.load(folders.t5, Fixed(token)).generate(["a fox"], max_new_tokens=12)
    assert result.tokens == plain.tokens and (result.drafted > 0) == (token == 5)


def test_a_faulty_drafter_is_told_what_is_wrong(folders):
    with pytest.raises(Error, match="pass an instance"):
        speculative.load(folders.t5, Fixed)
    with pytest.raises(Error, match="init and propose"):
        speculative.load(folders.t5, 3)
    with pytest.raises(Error, match=r"Proposal.count the shape \(2,\); it must be \(1,\)"):
        speculative.load(folders.t5, Fixed(5, extra_rows=1)).generate(["a"], gamma=2)
