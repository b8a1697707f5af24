"""Turns a request's completions into results, with their text."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from speculative.decoding import state
from speculative.engine.request import Completion, Hypothesis, Prompt, Request
from speculative.engine.rules_builder import RulesBuilder
from speculative.engine.scoring import Pair
from speculative.errors import logger
from speculative.models.model import LoadedModel
from speculative.options import Options
from speculative.results import Beam, Result, Score
from speculative.text.tokenizer import Tokenizer
from speculative.traces import Block, Detokenizer, Trace

CUT_SHORT = "The output for input %d was cut short, and may not match %s."


class OutputProcessor:
    def __init__(
        self,
        target: LoadedModel,
        tokenizer: Tokenizer | None,
        rules_builder: RulesBuilder,
        score: Callable[[Sequence[Pair]], list[Score]],
    ) -> None:
        self._target = target
        self._tokenizer = tokenizer
        self._rules_builder = rules_builder
        self._score = score
        self._warned: set[str] = set()

    def text(self, tokens: Sequence[int], continues: bool = False) -> str:
        """Empty without a tokenizer."""
        if self._tokenizer is None:
            return ""
        tokens = [token for token in tokens if token != self._target.special.eos]
        # A character whose last bytes never came decodes to U+FFFD.
        return self._tokenizer.decode(tokens, continues).rstrip("\ufffd")

    def settled_text(self, prompt: Prompt, tokens: Sequence[int]) -> str:
        """The text of an unfinished request that no later token can change."""
        if self._tokenizer is None:
            return ""
        if prompt.constraint:
            return prompt.constraint.text(tokens)
        text = self._tokenizer.decode_settled([*prompt.forced, *tokens], prompt.continues)
        return text[prompt.overlap :]

    def results(self, request: Request) -> list[Result]:
        prompt = request.prompt
        options = request.options
        rows = request.completions
        if beams := rows[0].beams:
            (row,) = rows
            count = options.num_return_sequences
            share = row._replace(seconds=row.seconds / count)
            rows = [share._replace(tokens=b.tokens, stopped=b.stopped) for b in beams[:count]]
        self._warn_of_early_ends(prompt, rows, options)
        # A beam slot that never finished has no tokens, not even the forced ones.
        outputs = [[*prompt.forced, *row.tokens] if row.tokens else [] for row in rows]
        logprobs: Sequence[list[float] | None] = [None] * len(rows)
        is_sampled = options.logprobs == "sampled"
        if options.logprobs and not is_sampled and (beams or prompt.forced):
            # The loop did not record these.
            scored = self._score([(prompt, tokens) for tokens in outputs])
            logprobs = [each.logprobs or [-math.inf] for each in scored]
        elif options.logprobs:
            certain = [0.0] * len(prompt.forced)
            recorded = (row.token_stats for row in rows)
            logprobs = [certain + each.tolist() for each in recorded if each is not None]
        return [
            Result(
                text=self._text_until_stop(prompt, tokens, options),
                tokens=tokens,
                target_calls=row.calls,
                drafted=row.drafted,
                accepted=row.accepted,
                finish_reason=self._finish_reason(row, options),
                truncated=prompt.truncated,
                seconds=row.seconds,
                lenience=float(options.lenience),
                beams=[self._beam(prompt, beam, options) for beam in beams] if beams else None,
                blocks=self._trace(row),
                draft=row.draft,
                cached_tokens=request.cached_tokens,
                seed=(options.seed or 0) if options.temperature else None,
                logprobs=scores,
            )
            for row, tokens, scores in zip(rows, outputs, logprobs, strict=True)
        ]

    def _trace(self, row: Completion) -> Trace:
        blocks = [*_blocks(row)]
        tokenizer = self._tokenizer
        eos = self._target.special.eos
        if tokenizer is None:
            return Trace(blocks, Detokenizer({}, False), eos)
        tokens = {*row.tokens, *(b.rejected for b in blocks if b.rejected is not None)} - {eos}
        token_bytes = {token: tokenizer.bytes_of(token) for token in tokens}
        return Trace(blocks, Detokenizer(token_bytes, tokenizer.strips_first_space), eos)

    def _finish_reason(self, row: Completion, options: Options) -> Literal["eos", "stop", "length"]:
        if not row.stopped or (row.cut_short and options.beam_search == "t5x"):
            return "length"
        return "eos" if row.tokens[-1] in self._rules_builder.stop_tokens(options) else "stop"

    def _warn_of_early_ends(
        self, prompt: Prompt, rows: Sequence[Completion], options: Options
    ) -> None:
        """Warns if an output ended at a limit that the user did not set, or ended at once."""
        target = self._target
        limit = prompt.limit(options)
        number = prompt.index + 1
        is_inherited = "max_new_tokens" in options.inherited.names or options.inherited.max_length
        is_given = options.max_new_tokens and not is_inherited
        input_positions = 1 if target.has_encoder else len(prompt.tokens)
        room = target.max_positions - input_positions - len(prompt.forced)
        for row in (row for row in rows if row.tokens):
            if options.constraint and self._finish_reason(row, options) != "eos":
                self._warn_once(CUT_SHORT, number, options.constraint.kind)
            # transformers forces an EOS on a beam that is cut, and T5X returns a worse one.
            is_forced = len(row.tokens) == limit and target.special.forced_last is not None
            is_forced &= not options.constraint
            if not is_forced and self._finish_reason(row, options) != "length":
                continue
            if room <= limit and not (is_given and room == limit):
                message = "The output for input %d ends at the last of the model's %d positions."
                self._warn_once(message, number, target.max_positions)
            elif not is_given:
                whose = "the generation config's" if is_inherited else "the default"
                message = "The output for input %d ends at %s limit of %d tokens; set %s for more."
                self._warn_once(message, number, whose, limit, "--max_new_tokens")
            elif row.cut_short and options.beam_search == "t5x":
                message = (
                    "max_new_tokens cut the beam search for input %d short; raise it, or if the "
                    "output repeats itself, add --beam_search transformers."
                )
                self._warn_once(message, number)
        lacks_chat = not options.chat and self._tokenizer and self._tokenizer.has_chat_template
        if lacks_chat and rows[0].stopped and not self.text(rows[0].tokens).strip():
            message = "The model ended input %d at once. It is a chat model, so try --chat."
            self._warn_once(message, number)

    def _beam(self, prompt: Prompt, beam: Hypothesis, options: Options) -> Beam:
        tokens = [*prompt.forced, *beam.tokens] if beam.tokens else []
        return Beam(tokens, self._text_until_stop(prompt, tokens, options), beam.score)

    def _text_until_stop(self, prompt: Prompt, tokens: Sequence[int], options: Options) -> str:
        """The text through its first stop string. Any more text in the last token is dropped."""
        if prompt.constraint and tokens:
            text = prompt.constraint.text(tokens[len(prompt.forced) :])
        else:
            text = self.text(tokens, prompt.continues)[prompt.overlap :]
        ends = (text.index(stop) + len(stop) for stop in options.stop if stop in text)
        return text[: min(ends, default=None)]

    def _warn_once(self, message: str, *details: object) -> None:
        """Warns for the first input only. Each later result still has its `finish_reason`."""
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, *details)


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
