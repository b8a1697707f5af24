"""The target writes the training text, and then reads it once more for its distributions."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np
from jaxtyping import Array

from speculative.decoding.protocols import Inputs
from speculative.distillation.batches import compiles_slowly
from speculative.distillation.examples import Example
from speculative.engine import shapes, sizing
from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.kernels.partitioning import to_host
from speculative.models.model import LoadedModel
from speculative.options import Options

KEPT_IDS = 32  # This many of each distribution's likeliest ids are kept.
# A greedy target has all its mass on one token. A sharpened distribution teaches more than that.
_GREEDY_TEMPERATURE = 0.5
_PASS_TOKENS = 2048  # The tokens in a pass for each replica, with padding.
_LOGIT_ROWS = 256


class Teacher:
    """`state_layers` is None for a student that reads no states."""

    def __init__(
        self, generator: Generator, options: Options, state_layers: tuple[int, ...] | None
    ) -> None:
        self._generator = generator
        self._options = options
        self._state_layers = state_layers
        self._target = generator.target.keeping_states(state_layers or ())
        self._scheduler = generator.shared_scheduler
        self._geometry = shapes.geometry_of(self._target)
        # The batch size, or 0 if the scheduler picks a small one.
        self.batch_size = options.batch_size or 0
        if compiles_slowly(self._target.backend):
            self._scheduler = generator.scheduler()  # A prefix cache has programs of its own.
            self._scheduler.has_few_shapes = True
            self._geometry = self._geometry.with_few_shapes()
            self.batch_size = options.batch_size or sizing.LARGE_SIZES[-1]

    @property
    def compile_seconds(self) -> float:
        return self._generator.programs.seconds

    def write(self, prompts: Sequence[Prompt], has_time: Callable[[], bool]) -> list[list[int]]:
        """An output for each prompt. When time runs out, some are cut short or empty."""
        scheduler = self._scheduler
        requests = [scheduler.add(prompt, self._options) for prompt in prompts]
        scheduler.step()
        while scheduler.has_requests and has_time():
            scheduler.step()
        scheduler.step(stream=True)  # Brings the unfinished outputs up to date.
        scheduler.remove(*requests)
        for request in requests:
            if request.error:
                raise request.error
        return [request.completions[0].tokens for request in requests]

    def examples(self, prompts: Sequence[Prompt], outputs: Sequence[list[int]]) -> list[Example]:
        target = self._target
        found = dict[int, Example]()
        prompts = [
            prompt._replace(forced=[*prompt.forced, *output[:-1]])
            for prompt, output in zip(prompts, outputs, strict=True)
        ]
        by_widths = collections.defaultdict(list)
        for number, prompt in enumerate(prompts):
            by_widths[self._widths(prompt)].append(number)
        for widths, numbers in by_widths.items():
            size = max(1, _PASS_TOKENS // max(widths)) * target.backend.replicas
            for first in range(0, len(numbers), size):
                batch = numbers[first : first + size]
                inputs = shapes.to_inputs([prompts[i] for i in batch], size, target)
                read = self._read(shapes.widened(inputs, widths), [len(outputs[i]) for i in batch])
                found.update(zip(batch, read, strict=True))
        return [found[number] for number in range(len(prompts))]

    def _widths(self, prompt: Prompt) -> tuple[int, int]:
        """One of a few shapes, since each is compiled."""
        source, prefix = shapes.widths_of(
            shapes.to_inputs([prompt], 1, self._target, self._geometry)
        )
        widths = self._geometry.profile.input_widths
        if self._geometry.is_rigid:
            prefix = next((width for width in widths if width >= prefix), prefix)
        return source, max(prefix, widths[0])

    def _read(self, inputs: Any, output_lengths: list[int]) -> list[Example]:
        layers = self._state_layers
        run = self._generator.programs.run
        states, encoded = to_host(run(_states, self._target, inputs, layers=layers or ()))
        ends = list(zip(inputs.prefix_length, output_lengths, strict=False))
        hidden = [states[-1][row, end - count : end] for row, (end, count) in enumerate(ends)]
        ids, probabilities = (
            np.split(array, np.cumsum(output_lengths)) for array in self._top(np.vstack(hidden))
        )
        kept = np.s_[:0] if layers is None else np.s_[:]
        if encoded is None:
            encoded = np.zeros((*inputs.source.shape, 0))
        return [
            Example(
                inputs.source[row, : inputs.source_length[row]],
                inputs.prefix[row, :end],
                ids[row],
                probabilities[row],
                np.stack([each[row, :end, kept] for each in states], 1).astype(ml_dtypes.bfloat16),
                encoded[row, : inputs.source_length[row], kept].astype(ml_dtypes.bfloat16),
            )
            for row, (end, _) in enumerate(ends)
        ]

    def _top(self, hidden: np.ndarray) -> list[np.ndarray]:
        """The likeliest ids after each state, and their probabilities."""
        replicas = self._target.backend.replicas
        run = self._generator.programs.run
        padded = np.pad(hidden, ((0, -len(hidden) % (replicas * _LOGIT_ROWS)), (0, 0)))
        temperature = np.float32(self._options.temperature or _GREEDY_TEMPERATURE)
        found = [
            to_host(run(_likeliest, self._target, chunk, temperature))
            for chunk in padded.reshape(-1, replicas, _LOGIT_ROWS, hidden.shape[-1])
        ]
        return [np.reshape(parts, (len(padded), -1)) for parts in zip(*found, strict=True)]


def _states(
    target: LoadedModel, inputs: Inputs, *, layers: tuple[int, ...]
) -> tuple[list[Any], Array | None]:
    _, cache = target.forward(inputs)
    states = [*target.layer_states(cache, layers), target.hidden_states(cache)]
    return states, target.encoder_output(cache)


def _likeliest(target: LoadedModel, hidden: Array, temperature: Array) -> tuple[Array, Array]:
    scores = target.logits(hidden) / temperature
    best, ids = jax.lax.top_k(scores, min(KEPT_IDS, target.vocab_size))
    return ids, jax.numpy.exp(best - jax.nn.logsumexp(scores, -1, keepdims=True))
