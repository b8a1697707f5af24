"""Fits a draft's vocabulary to the data, so that its output matrix is a small part of its step."""

from collections.abc import Iterable

import numpy as np

from speculative.distillation.examples import Example

MOST_IDS = 16_384
_MULTIPLE = 256


def fit_vocabulary(
    training: Iterable[Example], held_out: Iterable[Example], vocab_size: int, coverage: float
) -> np.ndarray:
    """The ids that the target finds likeliest in the training text, sorted.

    There are enough for that share of the held-out text, where some tokens are new.
    """
    mass = np.zeros(vocab_size)
    is_likeliest = np.zeros(vocab_size, bool)
    for example in training:
        is_known = example.ids < vocab_size
        np.add.at(mass, example.ids[is_known], np.sqrt(example.probabilities[is_known]))
        is_likeliest[example.ids[is_known[:, 0], 0]] = True
    # Ties stay in order: low ids are the frequent ones.
    ranked = np.lexsort((-mass, ~is_likeliest))
    wanted = np.concatenate([example.ids[:, 0] for example in held_out])
    ranks = np.argsort(ranked).take(wanted, mode="clip")
    needed = max(np.quantile(ranks, coverage) + 1, is_likeliest.sum())
    size = min(int(-(-needed // _MULTIPLE)) * _MULTIPLE, MOST_IDS)
    return np.sort(ranked[:size])
