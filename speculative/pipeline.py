"""Text in, results out. The generator and the commands both stand on this."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from speculative.decoding import state
from speculative.decoding.protocols import Drafter
from speculative.drafters.built import Draft
from speculative.drafters.external import ExternalRecipe
from speculative.drafters.recipe import Recipe, Workshop
from speculative.engine.batching import Batch, Prompt
from speculative.engine.engine import Engine
from speculative.engine.outputs import Hypothesis, Row
from speculative.engine.prompts import Prompter
from speculative.engine.scoring import Pair
from speculative.errors import logger
from speculative.options import Options
from speculative.results import Beam, Result, Score
from speculative.target import Target
from speculative.text.chat import ChatInput
from speculative.text.tokenizer import Tokenizer
from speculative.traces import Block, Trace

Input = ChatInput | Sequence[int]  # Text, a conversation or token ids.


class Pipeline:
    def __init__(
        self,
        target: Target,
        workshop: Workshop,
        recipes: Sequence[Recipe],
        draft_is_default: bool = False,
    ) -> None:
        self.target, self.tokenizer, self.workshop = target, target.tokenizer, workshop
        self.prompter = Prompter(workshop.target.config, target.tokenizer)
        drafts = [Draft.build(recipe, workshop) for recipe in recipes]
        self.engine = Engine(workshop.target, drafts, draft_is_default, self.tokenizer)
        self.draft = drafts[0].name if drafts else "none"
        # Apart from the pipeline, so that a result does not keep the weights alive.
        self.text = functools.partial(_text, self.tokenizer, workshop.target.special.eos)
        self._said: set[str] = set()

    def with_drafter(self, drafter: Drafter, name: str) -> "Pipeline":
        return Pipeline(self.target, self.workshop, [ExternalRecipe(drafter, name)])

    def options(self, keywords: Mapping[str, Any]) -> Options:
        """For a new call, which gets its own warnings."""
        self._said.clear()
        return self.target.options(keywords)

    def prompts(self, inputs: Iterable[Input], options: Options) -> list[Prompt]:
        return [self.prompter.prompt(index, given, options) for index, given in enumerate(inputs)]

    def results(
        self, prompts: Sequence[Prompt], options: Options
    ) -> Iterator[tuple[Prompt, list[Result]]]:
        """`num_return_sequences` for each prompt. See `Engine.rows`."""
        for prompt, rows in self.engine.rows(prompts, options):
            yield prompt, self._results(prompt, rows, options)

    def decode(self, batch: Batch, options: Options) -> list[Result]:
        """The first result for each prompt."""
        decoder = self.engine.batch_decoder(batch, options)
        decoder.finish()
        firsts = zip(batch.prompts, decoder.rows[:: options.samples], strict=True)
        return [self._results(prompt, [row], options)[0] for prompt, row in firsts]

    def stream(self, prompt: Prompt, options: Options) -> Iterator[tuple[str, Result | None]]:
        """The new text after each block; last, the result."""
        (batch,) = self.engine.batches([prompt], 1)
        decoder, shown = self.engine.batch_decoder(batch, options), 0
        for ended in decoder.run(block_by_block=options.num_beams == 1):
            if not ended and options.num_beams == 1 and self.tokenizer is not None:
                tokens = [*prompt.forced, *decoder.rows[0].tokens]
                text = self.tokenizer.decode_settled(tokens, prompt.continues)[prompt.overlap :]
                yield text[shown:], None
                shown = max(shown, len(text))
        (result,) = self._results(prompt, decoder.rows, options)
        yield result.text[shown:], result

    def scores(self, pairs: Sequence[Pair], batch_size: int | None) -> list[Score]:
        found = zip(pairs, self.engine.score(pairs, batch_size), strict=True)
        return [Score([*tokens], logprobs, sum(logprobs, 0.0)) for (_, tokens), logprobs in found]

    def _results(self, prompt: Prompt, rows: Sequence[Row], options: Options) -> list[Result]:
        if beams := rows[0].beams:
            (row,), count = rows, options.num_return_sequences
            share = row._replace(seconds=row.seconds / count)
            rows = [share._replace(tokens=b.tokens, stopped=b.stopped) for b in beams[:count]]
        self._warn_of_endings(prompt, rows, options)
        # A place that no beam finished in has no tokens, not even the forced ones.
        outputs = [[*prompt.forced, *row.tokens] if row.tokens else [] for row in rows]
        logprobs: Sequence[list[float] | None] = [None] * len(rows)
        if options.logprobs and (beams or prompt.forced):  # The loop did not record these.
            scored = self.engine.score([(prompt, tokens) for tokens in outputs], None)
            logprobs = [each or [-math.inf] for each in scored]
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
                blocks=Trace(_blocks(row), self.text, self.engine.target.special.eos),
                draft=row.draft,
                seed=(options.seed or 0) if options.temperature else None,
                logprobs=scores,
            )
            for row, tokens, scores in zip(rows, outputs, logprobs, strict=True)
        ]

    def _finish_reason(self, row: Row, options: Options) -> Literal["eos", "stop", "length"]:
        if not row.stopped or (row.cut_short and options.beam_search == "t5x"):
            return "length"
        return "eos" if row.tokens[-1] in self.engine.controls.stop_tokens(options) else "stop"

    def _warn_of_endings(self, prompt: Prompt, rows: Sequence[Row], options: Options) -> None:
        """Of those that the user did not ask for."""
        target, limit, number = self.engine.target, prompt.limit(options), prompt.index + 1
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
        is_bare = not options.chat and self.tokenizer and self.tokenizer.has_chat_template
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


def _blocks(row: Row) -> Iterator[Block]:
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
