import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speculative.decoding.sampling import Sampling, argmax
from tests import toy

distribution = jax.jit(Sampling.distribution)
LOGITS = jnp.array([1.0, 3.0, -2.0, 2.5])


@settings(deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.2, 5),
    top_k=st.none() | st.integers(1, 80),
    top_p=st.none() | st.floats(0.01, 0.99),
)
def test_the_search_agrees_with_sorting(seed, temperature, top_k, top_p):
    logits = np.random.default_rng(seed).normal(-40, 2, 50).astype(np.float32)
    found = distribution(Sampling(temperature, top_k or 0, top_p or 1.0), logits)
    np.testing.assert_allclose(found, toy.standardise(logits, temperature, top_k, top_p), atol=1e-5)


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(1e-6), Sampling(1e-45), Sampling(1.0, 1), Sampling(1.0, 0, 1e-9),
     Sampling(1.0, 0, 1e-45)],
)  # fmt: skip
def test_extreme_settings_leave_the_best_token(sampling):
    assert distribution(sampling, LOGITS * 1e4).tolist() == [0, 1, 0, 0]


def test_top_k_over_the_vocabulary_keeps_all():
    np.testing.assert_allclose(distribution(Sampling(1.0, 99), LOGITS), jax.nn.softmax(LOGITS))


def test_tokens_tied_at_the_cut_stay_together():
    found = distribution(Sampling(1.0, 1), jnp.array([2.0, 0.0, 2.0]))
    assert found.tolist() == [0.5, 0, 0.5]


def test_argmax_takes_the_first_of_equals():
    assert argmax(jnp.array([[0.0, 7, 7], [-jnp.inf, -jnp.inf, -1]])).tolist() == [1, 2]
