"""Turns a request's completions into results, with their text."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from speculative.decoding import state
from speculative.engine.controls import Controls
from speculative.engine.request import Completion, Hypothesis, Prompt, Request
from speculative.engine.scoring import Pair
from speculative.errors import logger
from speculative.models.model import LoadedModel
from speculative.options import Options
from speculative.results import Beam, Result, Score
from speculative.text.tokenizer import Tokenizer
from speculative.traces import Block, Trace


class OutputProcessor:
    def __init__(
        self,
        target: LoadedModel,
        tokenizer: Tokenizer | None,
        controls: Controls,
        score: Callable[[Sequence[Pair]], list[Score]],
    ) -> None:
        self._target, self._tokenizer = target, tokenizer
        self._controls, self._score = controls, score
        # A plain function, so that a result does not keep the weights alive.
        self.text = functools.partial(_text, tokenizer, target.special.eos)
        self._said: set[str] = set()

    def settled_text(self, request: Request) -> str:
        """The text of an unfinished request that no later token can change."""
        if self._tokenizer is None:
            return ""
        prompt, tokens = request.prompt, [*request.prompt.forced, *request.completions[0].tokens]
        return self._tokenizer.decode_settled(tokens, prompt.continues)[prompt.overlap :]

    def results(self, request: Request) -> list[Result]:
        prompt, options, rows = request.prompt, request.options, request.completions
        if beams := rows[0].beams:
            (row,), count = rows, options.num_return_sequences
            share = row._replace(seconds=row.seconds / count)
            rows = [share._replace(tokens=b.tokens, stopped=b.stopped) for b in beams[:count]]
        self._warn_of_endings(prompt, rows, options)
        # A place that no beam finished in has no tokens, not even the forced ones.
        outputs = [[*prompt.forced, *row.tokens] if row.tokens else [] for row in rows]
        logprobs: Sequence[list[float] | None] = [None] * len(rows)
        if options.logprobs and (beams or prompt.forced):  # The loop did not record these.
            scored = self._score([(prompt, tokens) for tokens in outputs])
            logprobs = [each.logprobs or [-math.inf] for each in scored]
        elif options.logprobs:
            logprobs = [row.measures.tolist() for row in rows if row.measures is not None]
        return [
            Result(
                text=self._shown(prompt, tokens, options),
                tokens=tokens,
                target_calls=row.calls,
                drafted=row.drafted,
                accepted=row.accepted,
                finish_reason=self._finish_reason(row, options),
                truncated=prompt.truncated,
                seconds=row.seconds,
                lenience=float(options.lenience),
                beams=[self._beam(prompt, beam, options) for beam in beams] if beams else None,
                blocks=Trace(_blocks(row), self.text, self._target.special.eos),
                draft=row.draft,
                seed=(options.seed or 0) if options.temperature else None,
                logprobs=scores,
            )
            for row, tokens, scores in zip(rows, outputs, logprobs, strict=True)
        ]

    def _finish_reason(self, row: Completion, options: Options) -> Literal["eos", "stop", "length"]:
        if not row.stopped or (row.cut_short and options.beam_search == "t5x"):
            return "length"
        return "eos" if row.tokens[-1] in self._controls.stop_tokens(options) else "stop"

    def _warn_of_endings(
        self, prompt: Prompt, rows: Sequence[Completion], options: Options
    ) -> None:
        """Of those that the user did not ask for."""
        target, limit, number = self._target, prompt.limit(options), prompt.index + 1
        is_saved = "max_new_tokens" in options.inherited.names or options.inherited.max_length
        is_given = options.max_new_tokens and not is_saved
        read = 1 if target.has_encoder else len(prompt.tokens)
        room = target.max_positions - read - len(prompt.forced)
        for row in (row for row in rows if row.tokens):
            # transformers forces an EOS on a beam that is cut, and T5X returns a worse one.
            is_forced = len(row.tokens) == limit and target.special.forced_last is not None
            if not is_forced and self._finish_reason(row, options) != "length":
                continue
            if room <= limit and not (is_given and room == limit):
                message = "The output for input %d ends at the last of the model's %d positions."
                self._warn_once(message, number, target.max_positions)
            elif not is_given:
                whose = "the generation config's" if is_saved else "the default"
                message = "The output for input %d ends at %s limit of %d tokens; set %s for more."
                self._warn_once(message, number, whose, limit, "--max_new_tokens")
            elif row.cut_short and options.beam_search == "t5x":
                message = "max_new_tokens cut the beam search for input %d short; raise it."
                self._warn_once(message, number)
        is_bare = not options.chat and self._tokenizer and self._tokenizer.has_chat_template
        if is_bare and rows[0].stopped and not self.text(rows[0].tokens).strip():
            message = "The model ended input %d at once. It is a chat model, so try --chat."
            self._warn_once(message, number)

    def _beam(self, prompt: Prompt, beam: Hypothesis, options: Options) -> Beam:
        tokens = [*prompt.forced, *beam.tokens] if beam.tokens else []
        return Beam(tokens, self._shown(prompt, tokens, options), beam.score)

    def _shown(self, prompt: Prompt, tokens: Sequence[int], options: Options) -> str:
        """The text up to the end of its first stop string, past which a token may run on."""
        text = self.text(tokens, prompt.continues)[prompt.overlap :]
        ends = (text.index(stop) + len(stop) for stop in options.stop if stop in text)
        return text[: min(ends, default=None)]

    def _warn_once(self, message: str, *details: object) -> None:
        """Of the first input only. The others' results have their `finish_reason`."""
        if message not in self._said:
            self._said.add(message)
            logger.warning(message, *details)


def _text(
    tokenizer: Tokenizer | None, eos: int, tokens: Sequence[int], continues: bool = False
) -> str:
    """Empty without a tokenizer."""
    if tokenizer is None:
        return ""
    # A character whose last bytes never came decodes to U+FFFD.
    return tokenizer.decode([token for token in tokens if token != eos], continues).rstrip("\ufffd")


def _blocks(row: Completion) -> Iterator[Block]:
    accepted: list[int] = []
    for token, origin in zip(row.tokens, row.origin or (), strict=False):
        if origin == state.DRAFT:
            accepted.append(token)
        else:
            rejected = None if origin == state.TARGET else origin - state.REPLACED
            yield Block(accepted, rejected, token)
            accepted = []
    if accepted:
        yield Block(accepted, None, None)
