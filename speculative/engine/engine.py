"""Token ids in, rows out."""

import collections
import statistics
from collections.abc import Iterator, Sequence

from speculative.decoding.protocols import Drafter
from speculative.drafters.built import Draft
from speculative.engine import scoring
from speculative.engine.batch_decoder import BatchDecoder
from speculative.engine.batching import Batch, Prompt, batches
from speculative.engine.controls import Controls
from speculative.engine.decoders import Choice, Decoders
from speculative.engine.outputs import Row
from speculative.engine.programs import Programs
from speculative.errors import logger
from speculative.models.loaded import LoadedModel
from speculative.options import Options
from speculative.text import Tokenizer


class Engine:
    """`drafts` has the user's draft, or the default's candidates with the best first."""

    def __init__(
        self,
        target: LoadedModel,
        drafts: Sequence[Draft] = (),
        draft_is_default: bool = False,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.target, self.drafts = target, drafts
        self.programs = Programs(target.backend.layout, target.backend.native)
        self.controls = Controls(target.special, target.vocab_size, tokenizer, target.has_encoder)
        self._decoders = Decoders(target, drafts, draft_is_default)
        self._has_said_plain = False

    @property
    def has_draft(self) -> bool:
        return bool(self.drafts)

    @property
    def drafter(self) -> Drafter | None:
        return self.drafts[0].drafter if self.drafts else None

    def rows(
        self, prompts: Sequence[Prompt], options: Options
    ) -> Iterator[tuple[Prompt, list[Row]]]:
        """Each prompt with its samples, in order, as soon as those before it are done.

        After a fault or an interruption it still yields what was finished, with gaps.
        """
        waiting, samples = collections.deque(prompts), options.samples
        done: dict[int, dict[int, Row]] = collections.defaultdict(dict)

        def take(prompt: Prompt) -> tuple[Prompt, list[Row]]:
            return prompt, [row for _, row in sorted(done.pop(prompt.index).items())]

        rows_per_input = samples * options.num_beams
        try:
            for batch in batches(prompts, options.batch_size, self.target, rows_per_input, True):
                decoder = self.batch_decoder(batch, options)
                for ended in decoder.run():
                    for number in ended:
                        done[batch.prompts[number // samples].index][number] = decoder.rows[number]
                    while waiting and len(done[waiting[0].index]) == samples:
                        yield take(waiting.popleft())
        except (Exception, KeyboardInterrupt):
            yield from (take(prompt) for prompt in waiting if len(done[prompt.index]) == samples)
            raise

    def batches(self, prompts: Sequence[Prompt], size: int | None) -> Iterator[Batch]:
        """In which no prompt has to wait."""
        return batches(prompts, size, self.target)

    def choose(self, batch: Batch, options: Options) -> Choice:
        """What that batch would be decoded with."""
        length = statistics.fmean(len(prompt.tokens) for prompt in batch.prompts)
        rules = self.controls.rules(options)
        rows = batch.size * options.samples
        in_use = min(rows, len(batch.prompts) * options.samples)
        return self._decoders.choose(options, rules, rows, in_use, length)

    def batch_decoder(self, batch: Batch, options: Options) -> BatchDecoder:
        choice = self.choose(batch, options)
        if choice.why_plain and not self._has_said_plain:
            logger.info("Drafting is off: %s.", choice.why_plain)
            self._has_said_plain = True
        return BatchDecoder(self.programs, self.target, choice, batch, options)

    def score(self, pairs: Sequence[scoring.Pair], batch_size: int | None) -> list[list[float]]:
        return scoring.score(self.programs, self.target, pairs, batch_size)
