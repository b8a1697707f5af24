"""`speculative.load`, and the generator that it gives: text in, results out."""

import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from speculative.cost_model.passes import ModelTiming
from speculative.decoding.protocols import Drafter, Inputs
from speculative.decoding.rules import Rules
from speculative.drafters.config import DraftConfig, Load
from speculative.drafters.registry import Draft, draft_configs
from speculative.engine import recovery, scoring, shapes
from speculative.engine.background import Background
from speculative.engine.batch import Batch, Control
from speculative.engine.prefill import Prefiller
from speculative.engine.prefix_cache import PrefixCache
from speculative.engine.programs import Programs
from speculative.engine.request import Prompt, Request
from speculative.engine.rules_builder import RulesBuilder
from speculative.engine.scheduler import Models, Scheduler
from speculative.engine.turns import alone_on_mesh
from speculative.errors import Error, logger
from speculative.kernels import Backend, XlaBackend
from speculative.loading import memory, placement, sharding, state_dict
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.params import abstract_params
from speculative.loading.target import Name, Target
from speculative.models.model import LoadedModel
from speculative.options import DEFAULT_LOADING, LoadOptions, Options, overridden
from speculative.options.validation import require_whole
from speculative.policy import controller, defaults
from speculative.policy.policy import Policy
from speculative.policy.strategies import Workload
from speculative.processing.input_processor import InputProcessor
from speculative.processing.output_processor import OutputProcessor
from speculative.processing.streams import Stream
from speculative.results import Result, Score
from speculative.text.chat import ChatInput
from speculative.text.tokenizer import Tokenizer

Input = ChatInput | Sequence[int]  # Text, a conversation or token ids.
FirstCall = Callable[[], tuple[Sequence[Prompt], Options]]

_SEED_STEP = 0x9E3779B1  # Keeps a generator's own seeds clear of the small ones that users pick.
_PREFIX_CACHE_SHARE = 1 / 8  # Of the memory that is free after loading.


def load(
    target: Name, draft: Draft = "auto", *, params: state_dict.Arrays | None = None, **options: Any
) -> "Generator":
    """Loads a target and its drafter.

    Args:
        target: A Hugging Face name or folder, a T5X checkpoint, or a public one's short name.
        draft: The same, or "self", "copy", "random", "none", an n-gram file, "MODEL+copy", a
            cascade "A,B", a folder from `distill`, or a drafter object. "auto" chooses for the
            model and the device.
        params: All the target's weights, as `Generator.update_params` takes them. None are then
            read, so `target` needs only a config and a tokenizer.
        options: `kernels`, `dtype`, `vocabulary`, `revision` and the other fields of `LoadOptions`.
    """
    loading = LoadOptions.from_keywords(options)
    return next(load_generators(Target.open(target, loading, params), [draft], loading))


def load_generators(
    target: Target,
    drafts: Sequence[Draft],
    loading: LoadOptions = DEFAULT_LOADING,
    first_call: FirstCall | None = None,
) -> Iterator["Generator"]:
    """A generator for each draft, all sharing one copy of the target. Cheap checks come first.

    With spare cores, the programs for the first generator's `first_call` compile during the load.
    """
    named = [draft_configs(draft, target) for draft in drafts]
    configs = [config for configs in named for config in configs or ()]
    others = {each.name: each for config in configs for each in config.checkpoints}.values()
    checkpoint = target.checkpoint
    devices = placement.Devices.of_this_job()
    other_configs = [other.config for other in others]
    backend = placement.choose(checkpoint.config, other_configs, devices, loading)
    for config in configs:  # A draft that does not suit the target says so when it is costed.
        config.estimate(ModelTiming(checkpoint.config, backend, bits=32))
    placement.require_room(checkpoint, other_configs, backend, devices)
    for other in others:
        other.fetch()
    # The native kernels' weights have shapes that depend on their values.
    if first_call and isinstance(backend, XlaBackend) and Programs(backend).spare_cores:
        _begin_compiling(target, backend, named[0], first_call)
    model = checkpoint.load(backend)
    if target.tokenizer is not None:
        target.tokenizer.wait()
    return (Generator(target, model, configs) for configs in named)


def _begin_compiling(
    target: Target, backend: Backend, drafts: Sequence[DraftConfig] | None, first_call: FirstCall
) -> None:
    """Starts compiling from shapes alone, and logs nothing.

    The loaded generator will find the programs, and will give any notices itself.
    """
    with _quiet():
        prompts, options = first_call()
        model = _shapes_of(target.checkpoint, backend)
        configs = drafts
        if configs is None:
            free = placement.free_bytes() - sharding.bytes_per_device(model.config, backend)
            sibling = defaults.open_sibling(target)
            configs = defaults.default_drafts(ModelTiming.of(model), sibling, free)
        if prompts:
            generator = Generator(target, model, configs, _shapes_of, is_default=drafts is None)
            generator.first_batch(prompts, options).prepare()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logger.addFilter(nothing := lambda record: False)
    try:
        yield
    finally:
        logger.removeFilter(nothing)


def _shapes_of(checkpoint: Checkpoint, backend: Backend, bits: int | None = None) -> LoadedModel:
    """What `Checkpoint.load` will give, with the config that the tensors have corrected."""
    config = checkpoint.weights.config
    shapes = abstract_params(config, backend, bits)
    return LoadedModel(shapes, config, backend, beam_search=checkpoint.beam_search)


class _SharedTarget:
    """The generators that share a target through `with_draft`. An update reaches all or none."""

    def __init__(self, first: "Generator") -> None:
        self.generators = weakref.WeakSet([first])
        self.lock = threading.Lock()  # Held to change the weights, or to add a generator.


class Generator:
    """A loaded target and drafter. Make one with `speculative.load`. It is thread-safe.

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
        """`drafts=None` means `auto`."""
        if drafts is None:
            timing = ModelTiming.of(model)
            free = placement.free_bytes()
            drafts = defaults.default_drafts(timing, defaults.open_sibling(source), free)
            is_default = True
        self.source = source
        with alone_on_mesh(model.backend):
            self._models = Models(Policy(model, drafts, is_default, load, source.checkpoint.name))
        self.programs = Programs(model.backend)
        self.background = Background(self.programs)
        self.rules_builder = RulesBuilder(
            model.special, model.vocab_size, self.tokenizer, model.has_encoder
        )
        self.input_processor = InputProcessor(model.config, self.tokenizer)
        self._sampled_calls = itertools.count()
        self._shared_target = _SharedTarget(self)
        free = max(0, placement.free_bytes())
        if model.platform != "cpu":
            self._models.room = shapes.room_of(model, free)
        self._prefix_cache = PrefixCache(int(_PREFIX_CACHE_SHARE * free))
        self._prefiller = Prefiller(self.programs, self._prefix_cache)
        self.shared_scheduler = self._scheduler(controller.control, self._prefiller)

    @property
    def policy(self) -> Policy:
        """The current weights and drafts. A call reads this once, so updates do not affect it."""
        return self._models.policy

    @property
    def target(self) -> LoadedModel:
        return self.policy.target

    @target.setter
    def target(self, _: object) -> NoReturn:
        raise Error("A generator's target cannot be assigned; use update_params, or load another.")

    @property
    def params(self) -> dict[str, jax.Array]:
        """Float32 copies of the target's weights, by the names of transformers' `state_dict`."""
        target = self.target
        with alone_on_mesh(target.backend):
            return state_dict.of_model(target, self.source.checkpoint.ties_output)

    def update_params(self, params: state_dict.Arrays) -> None:
        """Replaces some or all of the target's weights, also for the generators that share it.

        The names are those of `params` or of `target.trainable_params()`. The arrays are copied.
        Calls that are under way end on the old weights, and an `Error` leaves those whole.
        """
        with self._shared_target.lock, alone_on_mesh(self.target.backend):
            target = memory.updated(self.target, params, self.source.checkpoint.ties_output)
            generators = list(self._shared_target.generators)
            policies = [each.policy.with_target(target) for each in generators]
            for each, policy in zip(generators, policies, strict=True):
                each._models.policy = policy  # noqa: SLF001
                each._prefix_cache.clear()  # noqa: SLF001

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.source.tokenizer

    @tokenizer.setter
    def tokenizer(self, _: object) -> NoReturn:
        raise Error("A generator's tokenizer cannot be assigned; give load a vocabulary instead.")

    def generate(
        self,
        inputs: Iterable[Input],
        *,
        per_input: Any = None,
        **options: Any,
    ) -> list[Result]:
        """A result for each input, in order, or `num_return_sequences` of them in a row.

        An input is a string, a list of token ids or, with `chat=True`, a list of messages.
        docs/usage.md lists the keywords. `gamma=0` is plain decoding. `per_input` is a list with a
        dictionary for each input, whose keywords replace the call's.
        """
        # Every input is checked before any is decoded, so that a bad one loses no work.
        inputs = _listed("generate", inputs)
        per_input = _checked_per_input(per_input, len(inputs))
        policy = self.policy
        requests = self._requests(policy, inputs, options, per_input)
        outputs = self.output_processor(policy.target)
        with contextlib.closing(self.shared_scheduler.complete(requests)) as finished:
            return [result for request in finished for result in outputs.results(request)]

    def stream(self, text: Input, **options: Any) -> Stream:
        """Yields the text of one input piece by piece as it grows. The keywords are `generate`'s.

        Its `result` is set at the end. Beam search yields once, because its best beam is known
        only then.
        """
        (request,) = self._requests(
            self.policy, [text], {"num_return_sequences": 1} | options, [{}]
        )
        if request.options.num_return_sequences > 1:
            raise Error("stream gives one text; leave num_return_sequences out, or use generate.")
        return Stream(self.shared_scheduler, request, self.output_processor(request.target))

    @property
    def prefix_cache_bytes(self) -> int:
        """The most that the prefix cache may hold on a device. Set it to 0 for a timing."""
        return self._prefix_cache.max_bytes

    @prefix_cache_bytes.setter
    def prefix_cache_bytes(self, limit: int) -> None:
        require_whole("prefix_cache_bytes", limit, 0, 2**63)
        self._prefix_cache.max_bytes = limit

    def score(
        self,
        inputs: Iterable[Input],
        outputs: Iterable[str | Sequence[int]],
        *,
        chat: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
        max_input_tokens: int | None = None,
        batch_size: int | None = None,
    ) -> list[Score]:
        """The target's log-probabilities of each output, given the input in the same place.

        An input that occurs several times is read once.
        """
        settings = Options(
            chat=chat,
            chat_template_kwargs=chat_template_kwargs,
            source_lang=source_lang,
            target_lang=target_lang,
            max_input_tokens=max_input_tokens,
            batch_size=batch_size,
        )
        inputs = _listed("score", inputs)
        outputs = _listed("score", outputs)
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
        """The same target, which is not read again, with another of `load`'s drafts.

        It has this generator's `prefix_cache_bytes`, and the two share one sequence of seeds.
        `update_params` on either changes both.
        """
        drafts = draft_configs(draft, self.source)
        with self._shared_target.lock:
            other = Generator(self.source, self.target, drafts)
            other._shared_target = self._shared_target
            self._shared_target.generators.add(other)
        other._sampled_calls = self._sampled_calls
        other.prefix_cache_bytes = self.prefix_cache_bytes
        return other

    @property
    def drafter(self) -> Drafter | None:
        return self.policy.drafter

    @drafter.setter
    def drafter(self, _: object) -> NoReturn:
        raise Error("A generator's drafter cannot be assigned; use with_draft instead.")

    def to_inputs(
        self,
        inputs: Iterable[Input],
        outputs: Iterable[Sequence[int]] | None = None,
        **options: Any,
    ) -> Inputs:
        """One padded batch for `speculative.decode`. The keywords are `generate`'s.

        The ids of `outputs`, one list for each input, join the prefix, as `target.forward` needs.
        """
        settings = Options.from_keywords(options)
        prompts = self.prompts(_listed("to_inputs", inputs), settings)
        if outputs is not None:
            if len(outputs := _listed("to_inputs", outputs)) != len(prompts):
                raise Error("to_inputs takes one output for each input; give as many of both.")
            prompts = [p._replace(forced=[*ids]) for p, ids in zip(prompts, outputs, strict=True)]
        if settings.target_lang:  # `decode` knows no languages, so the code joins the prefix.
            first = self.input_processor.forced_first(settings)
            prompts = [prompt._replace(forced=prompt.forced or first) for prompt in prompts]
        if not prompts:
            raise Error("to_inputs needs at least one input.")
        return shapes.to_inputs(prompts, len(prompts), self.target)

    def to_text(self, tokens: Sequence[int]) -> str:
        return self.output_processor().text(np.asarray(tokens).tolist())

    @property
    def draft_name(self) -> str:
        return self.policy.drafts[0].name if self.policy.drafts else "none"

    def scheduler(
        self, control: Callable[[Options, Rules, Workload], controller.Controller] | None = None
    ) -> Scheduler:
        """A new scheduler. It has no prefix cache, as timed work needs."""
        if control is None:
            return self._scheduler(controller.control)
        return self._scheduler(lambda _, *batch: control(*batch))

    def first_batch(self, prompts: Sequence[Prompt], options: Options) -> Batch:
        """A batch under the first guess at its strategy, to compile or profile. It is not run."""
        return self._scheduler(controller.first_guess).batch_for(prompts, options)

    def output_processor(self, target: LoadedModel | None = None) -> OutputProcessor:
        """A new processor, which gives each kind of warning once."""
        target = target or self.target
        score = functools.partial(self.scores, target=target)
        return OutputProcessor(target, self.tokenizer, self.rules_builder, score)

    def prompts(self, inputs: Iterable[Input], options: Options) -> list[Prompt]:
        return [self.input_processor.prompt(i, given, options) for i, given in enumerate(inputs)]

    def results(
        self, prompts: Sequence[Prompt], options: Options, outputs: OutputProcessor | None = None
    ) -> Iterator[tuple[Prompt, list[Result]]]:
        """`num_return_sequences` results for each prompt, from a scheduler of their own."""
        outputs = outputs or self.output_processor()
        for request in self.scheduler().run(prompts, options):
            yield request.prompt, outputs.results(request)

    def scores(
        self,
        pairs: Sequence[scoring.Pair],
        batch_size: int | None = None,
        target: LoadedModel | None = None,
    ) -> list[Score]:
        target = target or self.target
        try:
            with alone_on_mesh(target.backend):
                return scoring.score(self._prefiller, target, pairs, batch_size)
        except (RuntimeError, MemoryError) as error:
            if not recovery.lacks_memory(error):
                raise
        raise Error("Out of memory while scoring; lower batch_size or max_input_tokens.")

    def _scheduler(self, control: Control, prefiller: Prefiller | None = None) -> Scheduler:
        prefiller = prefiller or Prefiller(self.programs)
        return Scheduler(self._models, control, self.rules_builder, prefiller, self.background)

    def _requests(
        self,
        policy: Policy,
        inputs: list[Input],
        keywords: dict[str, Any],
        per_input: list[dict[str, Any]],
    ) -> list[Request]:
        """Without a seed, the first sampled call takes 0, and each later one a new seed."""
        common = functools.cache(lambda: self.source.options(keywords))
        if not inputs:
            common()
        settings = [
            self.source.options(overridden(keywords, own)) if own else common() for own in per_input
        ]
        prompts = [
            self.input_processor.prompt(index, given, options)
            for index, (given, options) in enumerate(zip(inputs, settings, strict=True))
        ]
        if any(options.temperature for options in settings):
            fresh = next(self._sampled_calls) * _SEED_STEP % 2**32
            distinct = {id(options): options for options in settings if options.seed is None}
            seeded = {key: dataclasses.replace(each, seed=fresh) for key, each in distinct.items()}
            settings = [seeded.get(id(options), options) for options in settings]
        requests = []
        call = object()
        for prompt, options, own in zip(prompts, settings, per_input, strict=True):
            request = Request(prompt, options, has_own_seed="seed" in own, policy=policy)
            if options.depends_on_draft and options.gamma == "auto":
                # The batch's other rows would change γ, and with it the tokens.
                request.batch_key = request if request.has_own_seed else call
            requests.append(request)
        return requests


def _checked_per_input(per_input: object, count: int) -> list[dict[str, Any]]:
    """A seed of None is left out, so that it does not replace the call's."""
    if per_input is None:
        return [{}] * count
    given: list = list(per_input) if isinstance(per_input, Iterable) else [per_input]
    if isinstance(per_input, Mapping) or not all(isinstance(own, Mapping) for own in given):
        raise Error('per_input takes a list of dictionaries, such as [{"seed": 1}, {}].')
    if len(given) != count:
        raise Error(
            f"There are {count} inputs, and per_input has {len(given)} entries; give one for each "
            "input, and {} where it has no settings of its own."
        )
    return [{k: v for k, v in own.items() if k != "seed" or v is not None} for own in given]


def _listed(method: str, given: object) -> list:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise Error(f"{method} takes a list of inputs; put a single one in a list.")
    return list(given)
