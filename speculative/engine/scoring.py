"""Scores given outputs in batches."""

from collections.abc import Iterator, Sequence

import numpy as np

from speculative.decoding import scoring
from speculative.decoding.rules import FAULTS, Fault
from speculative.engine.prefill import Prefiller
from speculative.engine.request import Prompt
from speculative.engine.shapes import padded_batch_size, to_inputs
from speculative.engine.sizing import bucket, round_up
from speculative.errors import Error
from speculative.kernels.partitioning import to_host
from speculative.models.model import LoadedModel
from speculative.results import Score

_CANDIDATES = 16  # In one pass, by default. Each has logits for up to `scoring.CHUNK` tokens.
_SLOTS = 16_384  # In the KV caches of one pass, by default, so that long pairs go fewer at a time.
_MIN_WIDTH = 32

Pair = tuple[Prompt, Sequence[int]]


def score(
    prefiller: Prefiller,
    target: LoadedModel,
    pairs: Sequence[Pair],
    batch_size: int | None,
) -> list[Score]:
    """Equal prompts are read once."""

    def width_of(places: list[tuple[int, int]]) -> int:
        return bucket(max(len(pairs[number][1]) for _, number in places), _MIN_WIDTH)

    candidates: dict[tuple, list[int]] = {}
    for number, (prompt, _) in enumerate(pairs):
        candidates.setdefault((prompt.start, *prompt.tokens), []).append(number)
    distinct = [pairs[numbers[0]][0]._replace(forced=()) for numbers in candidates.values()]
    found: dict[int, Score] = {}
    longest = max((len(prompt.tokens) + len(output) for prompt, output in pairs), default=0)
    fitting = max(1, _SLOTS // bucket(longest)) * target.backend.replicas
    most = batch_size or min(_CANDIDATES, fitting)
    input_rows = padded_batch_size(min(most, len(distinct)), target, most)
    for prompts in _groups(sorted(distinct, key=lambda prompt: -len(prompt.tokens)), most):
        places = [
            (place, number)
            for place, prompt in enumerate(prompts)
            for number in candidates[prompt.start, *prompt.tokens]
        ]
        inputs = to_inputs(prompts, input_rows, target)
        capacity = inputs.prefix.shape[1] + width_of(places)
        backlog = len(pairs) - len(found)
        cache, _ = prefiller.prefill(target, prompts, inputs, capacity, backlog)
        size = min(most, bucket(len(pairs), growth=4))
        size = round_up(size, target.backend.replicas)
        for group in _groups(places, size):
            input_of, lengths = np.zeros((2, size), np.int32)
            outputs = np.zeros((size, width_of(group)), np.int32)
            for row, (place, number) in enumerate(group):
                tokens = pairs[number][1]
                input_of[row] = place
                lengths[row] = len(tokens)
                outputs[row, : len(tokens)] = tokens
            # A large pass goes where a batch of as many rows would.
            scorer = target.on(
                target.backend.for_batch(size * min(outputs.shape[1], scoring.CHUNK))
            )
            arguments = scorer, cache, inputs, input_of, outputs, lengths
            logprobs, is_greedy = to_host(prefiller.programs.run(scoring.logprobs, *arguments))
            for row, (_, number) in enumerate(group):
                own = logprobs[row, : lengths[row]].tolist()
                if np.isnan(own).any():
                    prefiller.forget_all()
                    raise Error(FAULTS[Fault.NOT_FINITE])
                is_all_greedy = bool(is_greedy[row, : lengths[row]].all())
                found[number] = Score([*pairs[number][1]], own, sum(own, 0.0), is_all_greedy)
    return [found[number] for number in range(len(pairs))]


def _groups(items: list, size: int) -> Iterator[list]:
    return (items[first : first + size] for first in range(0, len(items), size))
