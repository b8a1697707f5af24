"""Scores given outputs in batches."""

from collections.abc import Iterator, Sequence

import numpy as np

from speculative.decoding import scoring
from speculative.decoding.rules import FAULTS, Fault
from speculative.engine.programs import Programs
from speculative.engine.request import Prompt
from speculative.engine.shapes import bucket, padded_batch_size, round_up, to_inputs
from speculative.errors import Error
from speculative.kernels.layout import to_host
from speculative.models.model import LoadedModel

_CANDIDATES = 16  # In one pass, by default. Each has logits for up to `scoring.PIECE` tokens.
_NARROWEST = 32

Pair = tuple[Prompt, Sequence[int]]


def score(
    programs: Programs, target: LoadedModel, pairs: Sequence[Pair], batch_size: int | None
) -> list[list[float]]:
    """The log-probability of each token of each output. Equal prompts are read once."""
    candidates: dict[tuple[int, ...], list[int]] = {}
    for number, (prompt, _) in enumerate(pairs):
        candidates.setdefault(tuple(prompt.tokens), []).append(number)
    distinct = [Prompt(numbers[0], list(key), False) for key, numbers in candidates.items()]
    found: dict[int, list[float]] = {}
    most = batch_size or _CANDIDATES
    input_rows = padded_batch_size(min(most, len(distinct)), target, most)
    for prompts in _groups(sorted(distinct, key=lambda prompt: -len(prompt.tokens)), most):
        places = [
            (place, number)
            for place, prompt in enumerate(prompts)
            for number in candidates[tuple(prompt.tokens)]
        ]
        width = bucket(max(len(pairs[number][1]) for _, number in places), _NARROWEST)
        inputs = to_inputs(prompts, input_rows, target)
        cache = programs.get(scoring.prefill, target, inputs, width=width)(target, inputs)
        size = min(most, bucket(len(pairs), growth=4))
        size = round_up(size, target.backend.replicas)
        for group in _groups(places, size):
            input_of, lengths = np.zeros((2, size), np.int32)
            outputs = np.zeros((size, width), np.int32)
            for row, (place, number) in enumerate(group):
                tokens = pairs[number][1]
                input_of[row], lengths[row], outputs[row, : len(tokens)] = (
                    place,
                    len(tokens),
                    tokens,
                )
            arguments = target, cache, inputs, input_of, outputs, lengths
            logprobs = to_host(programs.get(scoring.logprobs, *arguments)(*arguments))
            for row, (_, number) in enumerate(group):
                found[number] = logprobs[row, : lengths[row]].tolist()
                if np.isnan(found[number]).any():
                    raise Error(FAULTS[Fault.NOT_NUMBERS])
    return [found[number] for number in range(len(pairs))]


def _groups(items: list, size: int) -> Iterator[list]:
    return (items[first : first + size] for first in range(0, len(items), size))
