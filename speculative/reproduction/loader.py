"""Loads the models and data of a reproduction, each when it is first needed."""

import functools
import random
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from speculative.drafters.config import DraftConfig
from speculative.drafters.distilled import HeadDraftConfig
from speculative.drafters.ngram import NgramDrafter
from speculative.drafters.ngram_table import NgramTable
from speculative.drafters.registry import draft_configs
from speculative.engine.request import Prompt
from speculative.errors import Error
from speculative.evaluation.config import EvalConfig
from speculative.evaluation.datasets import read_dataset
from speculative.evaluation.tasks import Dataset, Example
from speculative.generator import Generator, load_generators
from speculative.loading.target import Target
from speculative.options import LoadOptions, Options
from speculative.processing.input_processor import InputProcessor
from speculative.reproduction.setting import (
    DIALOG,
    FILE_FLAGS,
    METHODS,
    NGRAMS,
    TASKS,
    Measurement,
    Method,
    Scale,
    chat_prompts,
)
from speculative.runs import provenance
from speculative.runs.object_digests import digests
from speculative.runs.resuming import Fingerprints, Json

_MAX_EXAMPLES = 6000  # Bounds the time to tokenize a task's data.


class OwnDraft(NamedTuple):
    """A user's object, which the tables and the log know by its config's name."""

    config: DraftConfig
    drafter: object
    gin_lines: list[str]

    @property
    def fingerprint(self) -> dict[str, str | None]:
        """Gin also binds the arguments of functions, which the object does not hold."""
        return digests(self.drafter) | {"gin config": "; ".join(self.gin_lines)}


class Loader:
    """Half of a task's examples are decoded, and n-grams are counted on the other half."""

    def __init__(
        self, scale: Scale, flags: Json, loading: LoadOptions, own: Mapping[str, OwnDraft]
    ) -> None:
        """`flags` name the data. Only the main target gets `loading`'s vocabulary and revision."""
        self.scale = scale
        self._flags = flags
        self._loading = loading
        self._own = own
        self._target = functools.cache(self._open_target)
        self.dataset = functools.cache(self._read_dataset)
        self._loaded: dict[tuple[str, ...], list[Generator]] = {}  # One target at a time.

    def prompts(self, task: str) -> list[Prompt]:
        prompts = self.dataset(task).prompts
        return prompts if task == DIALOG else prompts[: len(prompts) // 2]

    def fingerprints(self, measurements: Iterable[Measurement]) -> Fingerprints:
        groups = set()
        for kind, task, _ in measurements:
            drafts = self.scale.drafts_of(task).values()
            named = self.scale.drafts_beyond if kind == "methods" else drafts
            groups.add((self.scale.target_of(task), *named))
        found: Fingerprints = {}
        for target, *names in sorted(groups):
            found |= provenance.of_model(target, *self._target(target))
            for name in names:
                found |= provenance.of_drafts(
                    draft_configs(self._draft(name), self._target(target))
                )
                if name in self._own:
                    found[f"your draft {name}"] = self._own[name].fingerprint
        return found

    def methods(self, draft: str, temperature: int) -> dict[str, Method]:
        """The entries of METHODS that apply to a draft from `Scale.drafts_beyond`."""
        configs = draft_configs(self._draft(draft), self._target(self.scale.target))
        is_model = bool(configs and configs[0].beam_draft is configs[0])
        is_head = bool(configs and isinstance(configs[0], HeadDraftConfig))
        is_named = draft in (self.scale.own_drafts or self.scale.draft)
        has_fixed_gamma = is_named and configs is not None  # `auto` is a choice of γ too.
        suits = {
            "adaptive γ": draft != "self",
            "tree": is_named and (is_model or is_head),
            "cascade": is_model and draft not in ("self", *self._own),  # A cascade needs names.
            "self-draft": draft == "self",
        }
        return {
            name: method._replace(draft=method.draft.format(draft=draft))
            for name, method in METHODS.items()
            if suits.get(name, has_fixed_gamma) and temperature in method.temperatures
        }

    def generators(self, task: str, drafts: Collection[str] = ()) -> list[Generator]:
        """The task's target with each of `drafts`, or by default with each of its draft models."""
        drafts = drafts or self.scale.drafts_of(task).values()
        target = self.scale.target_of(task)
        names = list(dict.fromkeys(drafts))
        if (key := (target, *names)) not in self._loaded:
            self._loaded.clear()
            named = [*map(self._draft, names)]
            self._loaded[key] = [*load_generators(self._target(target), named, self._loading)]
        return [self._loaded[key][names.index(draft)] for draft in drafts]

    def generators_with_ngrams(self, task: str) -> list[Generator]:
        """A generator for each of `Scale.drafts_with_ngrams`, in that order."""
        models = self.generators(task)
        if task == DIALOG:
            return models
        config = models[0].target.config
        encode = models[0].input_processor.output_tokens
        held_out = self.dataset(task).examples[len(self.prompts(task)) :]
        texts = [encode(example.references[0], "A reference") for example in held_out]
        start = (config.special.start,) if config.has_encoder else ()
        orders = range(1, len(NGRAMS) + 1)
        tables = (NgramTable.count(texts, order, config.vocab_size, "", start) for order in orders)
        return [models[0].with_draft(NgramDrafter.from_table(table)) for table in tables] + models

    def _draft(self, name: str) -> str | DraftConfig:
        return self._own[name].config if name in self._own else name

    def _open_target(self, name: str) -> Target:
        if name != self.scale.target:
            return Target.open(name)
        return Target.open(name, self._loading)

    def _read_dataset(self, task: str) -> Dataset:
        processor = InputProcessor.of(self._target(self.scale.target_of(task)))
        if task == DIALOG:
            chat = Options(chat=True)
            return Dataset([Example(processor.prompt(0, text, chat)) for text in chat_prompts()])
        config = EvalConfig(
            task=TASKS[task],
            input=self._flags.get(FILE_FLAGS[task]),
            tfds_data_dir=self._flags.get("tfds_data_dir"),
            limit=_MAX_EXAMPLES,
        )
        dataset = read_dataset(config, processor, Options(**config.spec.lengths))
        if len(dataset.examples) < 2:
            raise Error(f"{config.input or config.task} has only one example; give a longer file.")
        random.Random(0).shuffle(dataset.examples)
        return dataset
