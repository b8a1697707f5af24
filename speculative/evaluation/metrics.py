"""Scores of predictions against references, each with its interval."""

import collections
import functools
import math
import numbers
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import regex

from speculative.errors import Error, excerpt, first_line
from speculative.options.validation import require_choice
from speculative.profiling import intervals

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric as SacrebleuMetric

References = Sequence[Sequence[str]]  # Each example has one or more.
Scores = dict[str, object]  # Fields of metrics.json.
Metric = Callable[[References, Sequence[str]], Scores]

_UNSPACED = r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
# In a script without spaces, each character counts as a word.
_WORD = regex.compile(
    rf"(?P<han>\p{{Han}})|(?P<unspaced>[[{_UNSPACED}]&&\p{{L}}]\p{{M}}*)"
    rf"|(?P<spaced>[[\p{{L}}\p{{Nd}}]--[\p{{Han}}{_UNSPACED}]]"
    rf"[[\p{{L}}\p{{M}}\p{{Nd}}]--[\p{{Han}}{_UNSPACED}]]*)",
    regex.VERSION1,
)
_MAX_KANA_SHARE = 0.05  # Chinese text may hold this much kana, as in a quoted name.
_FUNCTION_RESAMPLES = 200  # Fewer than usual, since each is a call of the user's function.


def bleu(
    references: References, predictions: Sequence[str], tokenizer: str | None = None
) -> Scores:
    """BLEU with T5's settings. Scripts without spaces between words get another tokenizer."""
    import sacrebleu

    tokenizer = tokenizer or _bleu_tokenizer_for(" ".join(texts[0] for texts in references))
    scorer = sacrebleu.BLEU(smooth_method="exp", tokenize=tokenizer, force=True)
    return _with_sacrebleu("bleu", scorer, references, predictions)


def check_bleu_tokenizer(name: str) -> None:
    """Fails before any decoding if the tokenizer lacks a package or a download."""
    import sacrebleu

    require_choice("bleu_tokenizer", name, [*sacrebleu.BLEU.TOKENIZERS])
    try:
        sacrebleu.BLEU(tokenize=name)
    except Exception as error:  # Each tokenizer fails in its own way.
        raise Error(
            f"sacreBLEU cannot load the tokenizer {name} ({first_line(error)}); install what it "
            "needs, or leave bleu_tokenizer out."
        ) from error


def _bleu_tokenizer_for(text: str) -> str:
    """Japanese gets `char`, since sacreBLEU's Japanese tokenizer needs another package."""
    words = collections.Counter(match.lastgroup for match in _WORD.finditer(text))
    if words["han"] + words["unspaced"] <= words["spaced"]:
        return "intl"
    return "zh" if words["unspaced"] < _MAX_KANA_SHARE * words["han"] else "char"


class _UnicodeTokenizer:
    """Like rouge_score's tokenizer, but keeps letters outside a-z."""

    def tokenize(self, text: str) -> list[str]:
        return [match[0] for match in _WORD.finditer(unicodedata.normalize("NFC", text.lower()))]


def chrf(references: References, predictions: Sequence[str]) -> Scores:
    import sacrebleu

    return _with_sacrebleu("chrf", sacrebleu.CHRF(), references, predictions)


def rouge(references: References, predictions: Sequence[str]) -> Scores:
    """Mean F-measures. T5 reports the median of bootstrapped means, which estimates the same."""
    from nltk.tokenize import PunktSentenceTokenizer
    from rouge_score import rouge_scorer

    words = _UnicodeTokenizer()
    sentences = PunktSentenceTokenizer()

    def mean(kind: str, to_lines: Callable[[str], str] = str) -> intervals.Estimate:
        scorer = rouge_scorer.RougeScorer([kind], tokenizer=words)
        best = (
            scorer.score_multi([*map(to_lines, texts)], to_lines(prediction))[kind]
            for texts, prediction in zip(references, predictions, strict=True)
        )
        return intervals.mean([100 * score.fmeasure for score in best])

    # ROUGE-Lsum takes each line for a sentence. T5 splits sentences only at " . ".
    found = {
        "rouge1": mean("rouge1"),
        "rouge2": mean("rouge2"),
        "rougeLsum": mean("rougeLsum", lambda text: text.replace(" . ", " .\n")),
        "rougeLsum_sentences": mean("rougeLsum", lambda text: "\n".join(sentences.tokenize(text))),
    }
    return _as_json(found)


def exact_match(references: References, predictions: Sequence[str]) -> Scores:
    """The percentage that equal one of their references, ignoring outer spaces."""
    pairs = zip(references, predictions, strict=True)
    hits = [100 * (prediction.strip() in map(str.strip, texts)) for texts, prediction in pairs]
    return intervals.mean(hits).as_json("exact_match")


METRICS: dict[str, Metric] = {
    "bleu": bleu,
    "chrf": chrf,
    "rouge": rouge,
    "exact_match": exact_match,
}


def from_function(
    function: Callable[..., object], references: References, predictions: Sequence[str]
) -> Scores:
    """Scores with a user's `function(targets, predictions)`, as docs/evaluation.md describes."""
    targets = [texts[0] if len(texts) == 1 else list(texts) for texts in references]

    def call(rows: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        return _call(function, [targets[i] for i in rows], [predictions[i] for i in rows])

    @functools.cache
    def resampled() -> list[dict[str, np.ndarray]]:
        return [call(rows) for rows in intervals.resamples(len(targets), _FUNCTION_RESAMPLES)]

    def estimate(name: str, value: np.ndarray) -> intervals.Estimate:
        if value.ndim:
            return intervals.mean(value)
        others = [float(scores[name]) for scores in resampled() if name in scores]
        return intervals.from_resampled(float(value), others, len(targets))

    return _as_json({name: estimate(name, v) for name, v in call(range(len(targets))).items()})


def _call(
    function: Callable[..., object], targets: Sequence[object], predictions: Sequence[str]
) -> dict[str, np.ndarray]:
    """The function's scores by name: each is one number, or one for each example."""
    label = getattr(function, "__name__", "metric")
    remedy = "correct it and repeat the command, which will not decode again."
    try:
        found = function(targets, predictions)
    except Exception as error:  # A user's function may raise anything.
        raise Error(f"The metric {label} fails ({first_line(error)}); {remedy}") from error
    scores = found if isinstance(found, Mapping) else {label: found}
    for value in scores.values():
        given = value.tolist() if hasattr(value, "tolist") else value
        is_per_example = isinstance(given, list | tuple) and len(given) == len(targets)
        if not all(map(_is_finite, given if is_per_example else [given])):  # type: ignore[arg-type]
            raise Error(
                f"The metric {label} gave {excerpt(value)}, where a number or one for each example "
                f"is needed; {remedy}"
            )
    return {str(name): np.asarray(value, float) for name, value in scores.items()}


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)


def _with_sacrebleu(
    name: str, scorer: "SacrebleuMetric", references: References, predictions: Sequence[str]
) -> Scores:
    # sacreBLEU's own bootstrap calls these two methods too, but holds all resamples in memory.
    counts, score = scorer._extract_corpus_statistics, scorer._compute_score_from_stats  # noqa: SLF001
    rows = counts(predictions, list(zip(*references, strict=True)))
    found = intervals.estimate(rows, lambda *sums: score(list(sums)).score)
    return found.as_json(name) | {f"{name}_signature": str(scorer.get_signature())}


def _as_json(estimates: Mapping[str, intervals.Estimate]) -> Scores:
    return {k: v for name, found in estimates.items() for k, v in found.as_json(name).items()}
