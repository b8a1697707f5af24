"""`speculative.load`, and the generator that it gives."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from speculative import loading
from speculative.decoding.protocols import Drafter, Inputs, Model
from speculative.engine.batching import Batch, input_width, to_inputs
from speculative.errors import Error
from speculative.loading import DraftChoice
from speculative.options import Options, check_placement
from speculative.pipeline import Input, Pipeline
from speculative.results import Result, Score
from speculative.target import Name, Target

_SEED_STEP = 0x9E3779B1  # Keeps a generator's own seeds clear of the small ones that users pick.


def load(
    target: Name,
    draft: DraftChoice = "auto",
    *,
    kernels: str = "auto",
    dtype: str | None = None,
    vocabulary: Name | None = None,
    revision: str | None = None,
    model_parallel: int | None = None,
) -> "Generator":
    """Loads a target and its drafter.

    Args:
        target: A Hugging Face name or folder, a T5X checkpoint, or a public one's short name.
        draft: The same, or "self", "copy", "random", "none", an n-gram file, "MODEL+copy", a
            cascade "A,B", or a drafter object. "auto" chooses for the model and the device.
        kernels: "auto", "native" or "xla".
        dtype: The target's precision: "float32" (default on a CPU), "bfloat16" (elsewhere) or
            "int8".
        vocabulary: A SentencePiece model, a tokenizer.json, or a Hugging Face name or folder, in
            place of the target's own tokenizer.
        revision: The target's branch, tag or commit on the hub.
        model_parallel: How many devices share one copy of the target. Default: chosen to fit.
    """
    placement: dict[str, Any] = {
        "kernels": kernels,
        "dtype": dtype,
        "model_parallel": model_parallel,
    }
    check_placement(**placement)
    opened = Target.open(target, vocabulary, revision)
    return Generator(loading.load_pipeline(opened, draft, **placement))


class Generator:
    """A loaded target and drafter. Make one with `speculative.load`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._sampled_calls = pipeline, itertools.count()

    def generate(self, inputs: Iterable[Input], **options: Any) -> list[Result]:
        """A result for each input, in order, or `num_return_sequences` of them in a row.

        An input is a string, a list of token ids or, with `chat=True`, a list of messages.
        docs/usage.md lists the keywords. `gamma=0` is plain decoding.
        """
        settings = self._pipeline.options(options)
        # Every input is checked before any is decoded, so that a fault loses no work.
        prompts = self._pipeline.prompts(_listed("generate", inputs), settings)
        found = self._pipeline.results(prompts, self._seeded(settings))
        return [result for _, results in found for result in results]

    def stream(self, text: Input, **options: Any) -> Iterator[str]:
        """Yields the text of one input as each block adds to it. The keywords are `generate`'s.

        Beam search yields once, because its best beam is known only at the end.
        """
        settings = self._pipeline.options({"num_return_sequences": 1} | options)
        if settings.num_return_sequences > 1:
            raise Error("stream gives one text; leave num_return_sequences out, or use generate.")
        (prompt,) = self._pipeline.prompts([text], settings)
        pieces = self._pipeline.stream(prompt, self._seeded(settings))
        return (piece for piece, _ in pieces if piece)

    def score(
        self,
        inputs: Iterable[Input],
        outputs: Iterable[str | Sequence[int]],
        *,
        chat: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        max_input_tokens: int | None = None,
        batch_size: int | None = None,
    ) -> list[Score]:
        """The target's log-probabilities of each output, given the input in the same place.

        An input that occurs several times is read once.
        """
        settings = Options(
            chat=chat,
            chat_template_kwargs=chat_template_kwargs,
            max_input_tokens=max_input_tokens,
            batch_size=batch_size,
        )
        inputs, outputs = _listed("score", inputs), _listed("score", outputs)
        if len(inputs) != len(outputs):
            raise Error(
                f"There are {len(inputs)} inputs and {len(outputs)} outputs; give one output for "
                "each input, and repeat an input for its several candidates."
            )
        pairs = [
            self._pipeline.prompter.scored(*pair, settings, (f"Input {n}", f"Output {n}"))
            for n, pair in enumerate(zip(inputs, outputs, strict=True), 1)
        ]
        return self._pipeline.scores(pairs, batch_size)

    def with_draft(self, draft: DraftChoice) -> "Generator":
        """The same target, which is not read again, with another of `load`'s drafts."""
        return Generator(loading.redraft(self._pipeline, draft))

    @property
    def target(self) -> Model:
        """For `speculative.decode`, or for a `ModelDrafter`."""
        return self._pipeline.engine.target

    @property
    def drafter(self) -> Drafter | None:
        return self._pipeline.engine.drafter

    def to_inputs(self, inputs: Iterable[Input], **options: Any) -> Inputs:
        """One padded batch for `speculative.decode`. The keywords are `generate`'s."""
        target = self._pipeline.engine.target
        prompts = self._pipeline.prompts(
            _listed("to_inputs", inputs), Options.from_keywords(options)
        )
        if not prompts:
            raise Error("to_inputs needs at least one input.")
        return to_inputs(Batch(prompts, len(prompts), input_width(prompts, target)), target)

    def to_text(self, tokens: Sequence[int]) -> str:
        return self._pipeline.text(np.asarray(tokens).tolist())

    def _seeded(self, options: Options) -> Options:
        """Without a seed, the first sampled call takes 0, and each later one a new seed."""
        if not options.temperature:
            return options
        fresh = next(self._sampled_calls) * _SEED_STEP % 2**32
        return dataclasses.replace(options, seed=fresh) if options.seed is None else options


def _listed(method: str, given: object) -> list:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise Error(f"{method} takes a list of inputs; put a single one in a list.")
    return list(given)
