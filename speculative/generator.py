"""Text in, results out."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from speculative.checkpoints.tokenizer import Tokenizer
from speculative.decoding import state
from speculative.decoding.loop import Decoder
from speculative.decoding.protocols import Drafter
from speculative.decoding.sampling import Sampling
from speculative.errors import Error, logger
from speculative.models.network import Network
from speculative.options import Options
from speculative.results import Block, Result
from speculative.running.batching import Batch, Prompt, batches
from speculative.running.costs import estimate_costs
from speculative.running.job import Job, Row
from speculative.running.programs import Programs
from speculative.running.prompts import make_prompt

Input = str | Sequence[int]

_SORTED_AT_ONCE = 256  # Inputs, or four batches if that is more.


class Generator:
    """A loaded target and drafter. Make one with `speculative.load`."""

    def __init__(
        self, target: Network, drafter: Drafter | None, tokenizer: Tokenizer | None
    ) -> None:
        self._target, self._drafter, self._tokenizer = target, drafter, tokenizer
        self._costs = None if drafter is None else estimate_costs(target, drafter)
        self._programs = Programs()

    def generate(self, inputs: Iterable[Input], **options: Any) -> list[Result]:
        """A result for each string or list of token ids, in order.

        The keywords are gamma, temperature, top_k, top_p, seed, verifier, lenience,
        max_new_tokens, max_input_tokens and batch_size. `gamma=0` is plain decoding.
        """
        settings = Options.from_keywords(options)
        if isinstance(inputs, str) or not isinstance(inputs, Iterable):
            raise Error("generate takes a list of inputs; put a single one in a list.")
        # Every input is checked before any is decoded, so that a fault loses no work.
        return list(self._results(list(self._prompts(inputs, settings)), settings))

    def stream(self, text: Input, **options: Any) -> Iterator[str]:
        """Yields the text of one input as each block adds to it. The keywords are `generate`'s."""
        settings = Options.from_keywords(options)
        (prompt,) = self._prompts([text], settings)
        return (piece for piece, _ in self._stream(prompt, settings) if piece)

    # The rest is shared with the package's own commands, and is not public.

    def _prompts(self, inputs: Iterable[Input], options: Options) -> Iterator[Prompt]:
        config, limit = self._target.config, options.max_input_tokens
        for index, given in enumerate(inputs):
            yield make_prompt(index, given, config, self._tokenizer, limit)

    def _results(
        self,
        prompts: Iterable[Prompt],
        options: Options,
        advance: Callable[[int], None] = lambda count: None,
    ) -> Iterator[Result]:
        """Results in order, each as soon as those before it are done."""
        remaining = iter(prompts)
        size = 1 if options.batch_size == 1 else max(_SORTED_AT_ONCE, 4 * (options.batch_size or 0))
        while window := list(itertools.islice(remaining, size)):
            waiting = [prompt.index for prompt in reversed(window)]
            done: dict[int, Result] = {}
            for batch in batches(window, options.batch_size, self._target):
                job = self._job(batch, options)
                job.finish()
                for place, prompt in enumerate(batch.prompts):
                    done[prompt.index] = self._result(prompt, job, place, options)
                advance(len(batch.prompts))
                while waiting and waiting[-1] in done:
                    yield done.pop(waiting.pop())

    def _stream(self, prompt: Prompt, options: Options) -> Iterator[tuple[str, Result | None]]:
        """The new text after each block; then the result."""
        (batch,) = batches([prompt], 1, self._target)
        job, shown = self._job(batch, options), 0
        for _ in job.run(block_by_block=True):
            text = self._text(job.rows[0].tokens)
            yield text[shown:], None
            shown = max(shown, len(text))
        yield "", self._result(prompt, job, 0, options)

    def _job(self, batch: Batch, options: Options) -> Job:
        decoder_for = functools.partial(self._decoder, options)
        return Job(self._programs, decoder_for, batch, options.max_new_tokens, options.seed)

    def _decoder(self, options: Options, batch_size: int) -> Decoder:
        gamma, costs = 0, None
        if self._costs is not None and options.gamma == "auto":
            gamma, costs = self._costs.widest_gamma(batch_size), self._costs
        elif self._costs is not None:
            gamma = int(options.gamma)
        sampling = Sampling()
        if options.temperature > 0:
            sampling = Sampling(
                _traced(options.temperature, off=0),
                _traced(options.top_k, off=0),
                _traced(options.top_p, off=1),
            )
        return Decoder(
            target=self._target,
            drafter=self._drafter if gamma else None,
            sampling=sampling,
            lenience=_traced(options.lenience, off=1),
            gamma=gamma,
            eos=self._target.config.eos,
            verifier="coupled" if sampling.greedy else options.chosen_verifier,
            costs=costs if gamma else None,
        )

    def _text(self, tokens: Sequence[int]) -> str:
        """Empty without a tokenizer."""
        if self._tokenizer is None:
            return ""
        text = self._tokenizer.decode([t for t in tokens if t != self._target.config.eos])
        # A character whose bytes are split between tokens decodes to U+FFFD until it is whole.
        return text.rstrip("\ufffd")

    def _result(self, prompt: Prompt, job: Job, place: int, options: Options) -> Result:
        row, config = job.rows[place], self._target.config
        ended = row.tokens[-1] == config.eos
        if not ended and len(row.tokens) < options.max_new_tokens:
            message = "Input %d stopped early: with its output it fills the model's %d positions."
            logger.warning(message, prompt.index + 1, config.max_positions)
        return Result(
            text=self._text(row.tokens),
            tokens=row.tokens,
            target_calls=row.calls,
            drafted=row.drafted,
            accepted=row.origin.count(state.DRAFT),
            finish_reason="eos" if ended else "length",
            truncated=prompt.truncated,
            seconds=job.seconds * len(row.tokens) / sum(len(other.tokens) for other in job.rows),
            lenience=float(options.lenience),
            blocks=list(_blocks(row)),
        )


def _traced(value: float | None, off: float) -> Any:
    """A setting as an argument of the program, or None to compile it out."""
    return None if value is None or value == off else np.float32(value)


def _blocks(row: Row) -> Iterator[Block]:
    accepted: list[int] = []
    for token, origin in zip(row.tokens, row.origin, strict=True):
        if origin == state.DRAFT:
            accepted.append(token)
        else:
            yield Block(
                accepted, None if origin == state.TARGET else origin - state.REPLACED, token
            )
            accepted = []
    if accepted:
        yield Block(accepted, None, None)
