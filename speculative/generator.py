"""`speculative.load`, and the generator that it gives: text in, results out."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from speculative import policy
from speculative.decoding.protocols import Drafter, Inputs
from speculative.drafters.config import DraftConfig, Load
from speculative.drafters.registry import Draft, draft_configs
from speculative.engine import scoring, shapes
from speculative.engine.controls import Controls
from speculative.engine.programs import Programs
from speculative.engine.request import Prompt, Request
from speculative.engine.scheduler import Scheduler
from speculative.errors import Error
from speculative.input_processor import InputProcessor
from speculative.loading import placement
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.target import Name, Target
from speculative.models.model import LoadedModel
from speculative.options import Options, check_placement
from speculative.output_processor import OutputProcessor
from speculative.results import Result, Score
from speculative.text.chat import ChatInput
from speculative.timing import ModelTiming

Input = ChatInput | Sequence[int]  # Text, a conversation or token ids.

_SEED_STEP = 0x9E3779B1  # Keeps a generator's own seeds clear of the small ones that users pick.


def load(
    target: Name,
    draft: Draft = "auto",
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
    how: dict[str, Any] = {"kernels": kernels, "dtype": dtype, "model_parallel": model_parallel}
    check_placement(**how)
    return next(load_generators(Target.open(target, vocabulary, revision), [draft], **how))


def load_generators(target: Target, drafts: Sequence[Draft], **how: Any) -> Iterator["Generator"]:
    """A generator for each draft, all sharing one copy of the target. Cheap checks come first."""
    named = [draft_configs(draft, target) for draft in drafts]
    configs = [config for configs in named for config in configs or ()]
    others = {each.name: each for config in configs for each in config.checkpoints}.values()
    checkpoint, devices = target.checkpoint, placement.Devices.of_this_job()
    other_configs = [other.config for other in others]
    backend = placement.choose(checkpoint.config, other_configs, devices, **how)
    for config in configs:  # A draft that does not suit the target says so when it is costed.
        config.estimate(ModelTiming(checkpoint.config, backend, bits=32))
    placement.require_room(checkpoint, other_configs, backend, devices)
    for other in others:
        other.fetch()
    model = checkpoint.load(backend)
    if target.tokenizer is not None:
        target.tokenizer.wait()
    return (Generator(target, model, configs) for configs in named)


class Generator:
    """A loaded target and drafter. Make one with `speculative.load`.

    docs/python.md lists the public members. The others serve the commands.
    """

    def __init__(
        self,
        source: Target,
        model: LoadedModel,
        drafts: Sequence[DraftConfig] | None,
        load: Load = Checkpoint.load,
        is_default: bool = False,
    ) -> None:
        """None for `drafts` is `auto`."""
        if drafts is None:
            timing, free = ModelTiming.of(model), placement.free_bytes()
            drafts = policy.default_drafts(timing, policy.open_sibling(source), free)
            is_default = True
        self.source, self.target, self.tokenizer = source, model, source.tokenizer
        self.policy = policy.Policy(model, drafts, is_default, load)
        self.programs = Programs(model.backend.layout, model.backend.native)
        self.controls = Controls(model.special, model.vocab_size, self.tokenizer, model.has_encoder)
        self.input_processor = InputProcessor(model.config, self.tokenizer)
        self._sampled_calls = itertools.count()

    def generate(self, inputs: Iterable[Input], **options: Any) -> list[Result]:
        """A result for each input, in order, or `num_return_sequences` of them in a row.

        An input is a string, a list of token ids or, with `chat=True`, a list of messages.
        docs/usage.md lists the keywords. `gamma=0` is plain decoding.
        """
        settings = self.source.options(options)
        # Every input is checked before any is decoded, so that a bad one loses no work.
        prompts = self.prompts(_listed("generate", inputs), settings)
        found = self.results(prompts, self._seeded(settings))
        return [result for _, results in found for result in results]

    def stream(self, text: Input, **options: Any) -> Iterator[str]:
        """Yields the text of one input as each block adds to it. The keywords are `generate`'s.

        Beam search yields once, because its best beam is known only at the end.
        """
        settings = self.source.options({"num_return_sequences": 1} | options)
        if settings.num_return_sequences > 1:
            raise Error("stream gives one text; leave num_return_sequences out, or use generate.")
        (prompt,) = self.prompts([text], settings)
        return (piece for piece, _ in self.pieces(prompt, self._seeded(settings)) if piece)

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
            self.input_processor.scored(*pair, settings, (f"Input {n}", f"Output {n}"))
            for n, pair in enumerate(zip(inputs, outputs, strict=True), 1)
        ]
        return self.scores(pairs, batch_size)

    def with_draft(self, draft: Draft) -> "Generator":
        """The same target, which is not read again, with another of `load`'s drafts."""
        return Generator(self.source, self.target, draft_configs(draft, self.source))

    @property
    def drafter(self) -> Drafter | None:
        return self.policy.drafter

    def to_inputs(self, inputs: Iterable[Input], **options: Any) -> Inputs:
        """One padded batch for `speculative.decode`. The keywords are `generate`'s."""
        prompts = self.prompts(_listed("to_inputs", inputs), Options.from_keywords(options))
        if not prompts:
            raise Error("to_inputs needs at least one input.")
        return shapes.to_inputs(prompts, len(prompts), self.target)

    def to_text(self, tokens: Sequence[int]) -> str:
        return self.output_processor().text(np.asarray(tokens).tolist())

    @property
    def draft_name(self) -> str:
        return self.policy.drafts[0].name if self.policy.drafts else "none"

    def scheduler(self, choose: Callable[..., policy.Choice] | None = None) -> Scheduler:
        """A new, empty one."""
        return Scheduler(self.target, choose or self.policy.choose, self.controls, self.programs)

    def output_processor(self) -> OutputProcessor:
        """A new one, which gives each kind of warning once."""
        return OutputProcessor(self.target, self.tokenizer, self.controls, self.scores)

    def prompts(self, inputs: Iterable[Input], options: Options) -> list[Prompt]:
        return [self.input_processor.prompt(i, given, options) for i, given in enumerate(inputs)]

    def results(
        self, prompts: Sequence[Prompt], options: Options, outputs: OutputProcessor | None = None
    ) -> Iterator[tuple[Prompt, list[Result]]]:
        """`num_return_sequences` results for each prompt. See `Scheduler.run`."""
        outputs = outputs or self.output_processor()
        for request in self.scheduler().run(prompts, options):
            yield request.prompt, outputs.results(request)

    def pieces(
        self, prompt: Prompt, options: Options, outputs: OutputProcessor | None = None
    ) -> Iterator[tuple[str, Result | None]]:
        """The new text after each block; last, the result."""
        scheduler, outputs = self.scheduler(), outputs or self.output_processor()
        request: Request = scheduler.add(prompt, dataclasses.replace(options, batch_size=1))
        shown, is_streamed = 0, options.num_beams == 1
        while not scheduler.step(stream=is_streamed):
            if is_streamed:
                text = outputs.settled_text(request)
                yield text[shown:], None
                shown = max(shown, len(text))
        if request.error:
            raise request.error
        (result,) = outputs.results(request)
        yield result.text[shown:], result

    def scores(self, pairs: Sequence[scoring.Pair], batch_size: int | None = None) -> list[Score]:
        found = zip(
            pairs, scoring.score(self.programs, self.target, pairs, batch_size), strict=True
        )
        return [Score([*tokens], logprobs, sum(logprobs, 0.0)) for (_, tokens), logprobs in found]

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
