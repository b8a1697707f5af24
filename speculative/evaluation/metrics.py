"""BLEU and ROUGE with T5's settings, and error bars."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 2000


def bleu(references: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    import sacrebleu

    scorer = sacrebleu.BLEU(smooth_method="exp", tokenize="intl", force=True)
    return {"bleu": scorer.corpus_score(list(predictions), [list(references)]).score}


def rouge(references: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """Mean F-measures. T5 reports the median of bootstrapped means, which estimates the same."""
    from rouge_score import rouge_scorer, tokenizers

    names = ("rouge1", "rouge2", "rougeLsum")
    scorer = rouge_scorer.RougeScorer(names, tokenizer=tokenizers.DefaultTokenizer())
    scores = [
        scorer.score(*(text.replace(" . ", " .\n") for text in pair))
        for pair in zip(references, predictions, strict=True)
    ]
    return {name: 100 * statistics.fmean(s[name].fmeasure for s in scores) for name in names}


def interval(rows: ArrayLike, statistic: Callable[..., float]) -> tuple[float, float, float]:
    """A statistic of the columns' sums, and its 95% interval from resampling the rows."""
    table, random = np.asarray(rows, float), np.random.default_rng(0)
    sums = (table[random.integers(len(table), size=len(table))].sum(0) for _ in range(_RESAMPLES))
    with np.errstate(invalid="ignore"):
        low, high = np.nanpercentile([statistic(*columns) for columns in sums], [2.5, 97.5])
    return float(statistic(*table.sum(0))), float(low), float(high)


def speedup(tokens: float, seconds: float, plain_tokens: float, plain_seconds: float) -> float:
    """For each token, because samples under two verifiers differ in length."""
    return tokens / seconds / (plain_tokens / plain_seconds)
