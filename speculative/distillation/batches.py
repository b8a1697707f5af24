"""Pads examples into batches of a few shapes, each of which is compiled."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from speculative.decoding.protocols import Inputs
from speculative.distillation.examples import Example
from speculative.engine.sizing import round_up
from speculative.kernels import Backend

MOST_TOKENS = 8192  # The most tokens in a batch, for each replica.
_FEWEST_TOKENS = 512
_STEPS_IN_A_PASS = 256  # Batches grow with the data.
_WIDEST_QUANTILE = 0.93  # Longer examples are cropped.


class Shape(NamedTuple):
    source: int
    text: int
    rows: int

    @classmethod
    def holding(cls, source: int, text: int, tokens: int, replicas: int) -> "Shape":
        """A token of the source costs less than one of the text, which has logits too."""
        return cls(source, text, max(1, tokens // max(text, (source + text) // 2)) * replicas)


class TrainingBatch(NamedTuple):
    """`Example`'s fields, padded. The target's ids lie at the positions that gave them."""

    inputs: Inputs
    start: Int[Array, " batch"]
    ids: Int[Array, "batch text kept"]
    probabilities: Float[Array, "batch text kept"]
    states: Float[Array, "batch text states embed"]
    encoded: Float[Array, "batch source embed"]


def compiles_slowly(backend: Backend) -> bool:
    """Whether another shape takes longer to compile than padding takes to run."""
    return backend.platform != "cpu"


def choose_shapes(
    sample: Iterable[Example], count: int, total_tokens: int, replicas: int
) -> list[Shape]:
    """Up to `count` shapes, from the quantiles of the lengths. The narrowest comes first."""
    lengths = [(max(1, len(example.source)), len(example.text)) for example in sample]
    shares = _WIDEST_QUANTILE * (np.arange(1, count + 1) / count) ** 0.7
    tokens = int(np.clip(total_tokens / _STEPS_IN_A_PASS / replicas, _FEWEST_TOKENS, MOST_TOKENS))
    widths = np.ceil(np.quantile(lengths, shares, axis=0)).astype(int).tolist()
    return sorted(
        {Shape.holding(round_up(a, 4), round_up(b, 4), tokens, replicas) for a, b in widths}
    )


def held_out_shapes(
    examples: Sequence[Example], shapes: Sequence[Shape], replicas: int
) -> list[Shape]:
    """Small batches of those widths, and one more width so that no example is cropped."""
    source, text = (max(len(getattr(e, field)) for e in examples) for field in ("source", "text"))
    widths = [*(shape[:2] for shape in shapes), (max(1, source), text)]
    return [Shape.holding(*width, _FEWEST_TOKENS // 2, replicas) for width in widths]


def batches(examples: Iterable[Example], shapes: Sequence[Shape]) -> Iterator[TrainingBatch]:
    """Each example goes into the narrowest shape that holds it, or else into the widest."""
    waiting = collections.defaultdict(list)
    for example in examples:
        source = len(example.source)
        text = len(example.text)
        shape = next((s for s in shapes if source <= s.source and text <= s.text), shapes[-1])
        waiting[shape].append(_cropped(example, shape))
        if len(waiting[shape]) == shape.rows:
            yield padded(waiting.pop(shape), shape)
    yield from (padded(rest, shape) for shape, rest in waiting.items())


def padded(examples: Sequence[Example], shape: Shape) -> TrainingBatch:
    def stack(field: str, width: int, is_output: bool = False) -> np.ndarray:
        like = getattr(examples[0], field)
        whole = np.zeros((shape.rows, width, *like.shape[1:]), like.dtype)
        for row, example in enumerate(examples):
            array = getattr(example, field)
            first = example.start if is_output else 0
            whole[row, first : first + len(array)] = array
        return whole

    counts = np.zeros((3, shape.rows), np.int32)
    counts[:, : len(examples)] = np.transpose(
        [(len(e.source), len(e.text), e.start) for e in examples]
    )
    source_length, length, start = counts
    inputs = stack("source", shape.source), source_length, stack("text", shape.text), length
    ids, probabilities = (stack(name, shape.text, True) for name in ("ids", "probabilities"))
    states = stack("states", shape.text)
    encoded = stack("encoded", shape.source)
    return TrainingBatch(Inputs(*inputs), start, ids, probabilities, states, encoded)  # type: ignore[arg-type]


def _cropped(example: Example, shape: Shape) -> Example:
    """Keeps the start of the output, and of a long prompt its end."""
    first = max(0, min(example.start - shape.text // 2, len(example.text) - shape.text))
    source = np.s_[: shape.source]
    text = np.s_[first : first + shape.text]
    output = np.s_[: text.stop - example.start]
    return Example(
        example.source[source], example.text[text], example.ids[output],
        example.probabilities[output], example.states[text], example.encoded[source],
    )  # fmt: skip
