import numpy as np
import pytest

from speculative import theory


@pytest.mark.parametrize(
    ("alpha", "gamma", "operations", "speed"),
    [(0.6, 2, 1.53, 1.96), (0.7, 3, 1.58, 2.53), (0.8, 2, 1.23, 2.44), (0.8, 5, 1.63, 3.69),
     (0.9, 2, 1.11, 2.71), (0.9, 10, 1.60, 6.86)],
)  # fmt: skip
def test_the_paper_s_table_1(alpha, gamma, operations, speed):
    assert round(theory.operations(alpha, gamma), 2) == operations
    assert round(theory.speedup(alpha, gamma), 2) == speed


@pytest.mark.filterwarnings("error")
def test_the_ends_of_alpha():
    assert theory.expected_tokens([0, 1], 4).tolist() == [1, 5]
    assert theory.speedup([0, 1], 4, c=0.25).tolist() == [0.5, 2.5]
    assert theory.operations([0, 1], 4, c_hat=0.5).tolist() == [7, 1.4]
    assert theory.oracle_tokens([0, 0.75, 1]).tolist() == [1, 4, np.inf]
    assert theory.optimal_gamma([0, 1], 0.1, max_gamma=20).tolist() == [0, 20]


def test_drafting_gains_exactly_when_alpha_exceeds_c():
    assert theory.optimal_gamma([0.29, 0.31], 0.3).tolist() == [0, 1]
    assert theory.speedup(0.5, 1, 0.2) == pytest.approx(1.5 / 1.2)
    assert theory.speedup(0.5, 1, 0.2, v=1.3) == pytest.approx(1)


def test_alpha_and_divergence():
    p, q = [[0.5, 0.5], [1, 0], [0.2, 0.8]], [[0.5, 0.5], [0, 1], [0.6, 0.4]]
    np.testing.assert_allclose(theory.acceptance_rate(p, q), [1, 0, 0.6])
    np.testing.assert_allclose(theory.divergence(p, q), [0, 1, 0.4])
