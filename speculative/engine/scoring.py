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

# A row holds this many outputs that differ only in their last token, such as a choice's letters.
_ENDINGS = 8
_CANDIDATES = 16  # Rows in one pass, by default. Each has logits for up to `scoring.CHUNK` tokens.
# By default a pass's KV caches have this many slots, so long pairs go fewer at a time.
_SLOTS = 16_384
_MIN_WIDTH = 32

Pair = tuple[Prompt, Sequence[int]]


def score(
    prefiller: Prefiller,
    target: LoadedModel,
    pairs: Sequence[Pair],
    batch_size: int | None,
) -> list[Score]:
    """Scores each pair's output after its prompt. Equal prompts are prefilled once."""

    def width_of(places: list[tuple[int, list[int]]]) -> int:
        return bucket(max(len(pairs[numbers[0]][1]) for _, numbers in places), _MIN_WIDTH)

    candidates = _rows_by_prompt(pairs)
    distinct = [pairs[rows[0][0]][0]._replace(forced=()) for rows in candidates.values()]
    found: dict[int, Score] = {}
    longest = max((len(prompt.tokens) + len(output) for prompt, output in pairs), default=0)
    fitting = max(1, _SLOTS // bucket(longest)) * target.backend.replicas
    most = batch_size or min(_CANDIDATES, fitting)
    input_rows = padded_batch_size(min(most, len(distinct)), target, most)
    for prompts in _groups(sorted(distinct, key=lambda prompt: -len(prompt.tokens)), most):
        places = [
            (place, numbers)
            for place, prompt in enumerate(prompts)
            for numbers in candidates[prompt.start, *prompt.tokens]
        ]
        inputs = to_inputs(prompts, input_rows, target)
        capacity = inputs.prefix.shape[1] + width_of(places)
        backlog = len(pairs) - len(found)
        cache, _ = prefiller.prefill(target, prompts, inputs, capacity, backlog)
        size = min(most, bucket(sum(map(len, candidates.values())), growth=4))
        size = round_up(size, target.backend.replicas)
        for group in _groups(places, size):
            input_of, lengths = np.zeros((2, size), np.int32)
            outputs = np.zeros((size, width_of(group), _ENDINGS), np.int32)
            for row, (place, numbers) in enumerate(group):
                endings = np.transpose([pairs[number][1] for number in numbers])
                input_of[row] = place
                lengths[row] = len(endings)
                outputs[row, : len(endings), : len(numbers)] = endings
            # A large pass goes where a batch of as many rows would.
            scorer = target.on(
                target.backend.for_batch(size * min(outputs.shape[1], scoring.CHUNK))
            )
            arguments = scorer, cache, inputs, input_of, outputs, lengths
            skips = target.backend.skips_unused
            scored = prefiller.programs.run(scoring.logprobs, *arguments, skips_padding=skips)
            logprobs, is_greedy = to_host(scored)
            for row, (_, numbers) in enumerate(group):
                for ending, number in enumerate(numbers):
                    used = np.s_[row, : lengths[row], ending]
                    own = logprobs[used].tolist()
                    if np.isnan(own).any():
                        prefiller.forget_all()
                        raise Error(FAULTS[Fault.NOT_FINITE])
                    is_all_greedy = bool(is_greedy[used].all())
                    found[number] = Score([*pairs[number][1]], own, sum(own, 0.0), is_all_greedy)
    return [found[number] for number in range(len(pairs))]


def _rows_by_prompt(pairs: Sequence[Pair]) -> dict[tuple, list[list[int]]]:
    """For each distinct prompt, the pairs' numbers in each of its rows."""
    alike: dict[tuple, dict[tuple, list[int]]] = {}
    for number, (prompt, output) in enumerate(pairs):
        by_start = alike.setdefault((prompt.start, *prompt.tokens), {})
        by_start.setdefault((len(output), *output[:-1]), []).append(number)
    return {
        prompt: [row for numbers in by_start.values() for row in _groups(numbers, _ENDINGS)]
        for prompt, by_start in alike.items()
    }


def _groups(items: list, size: int) -> Iterator[list]:
    return (items[first : first + size] for first in range(0, len(items), size))
