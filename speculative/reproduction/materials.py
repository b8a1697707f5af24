"""The models and data of a reproduction, each loaded when it is first needed."""

import functools
import random
from collections.abc import Mapping, Sequence

from speculative.drafters.ngram import NgramDrafter
from speculative.drafters.ngram_table import NgramTable
from speculative.engine.request import Prompt
from speculative.errors import Error
from speculative.evaluation import evaluating, provenance, seqio_tasks, tasks
from speculative.evaluation.run_folder import Json, Models
from speculative.evaluation.tasks import Dataset, Example
from speculative.generator import Generator, load_generators
from speculative.input_processor import InputProcessor
from speculative.loading.target import Target
from speculative.options import Options
from speculative.profiling.measures import AlphaMeter
from speculative.reproduction.setting import DIALOG, NGRAMS, TASKS, Scale, chat_prompts

_MOST_EXAMPLES = 6000  # Read from a task's data, which bounds the time to tokenize it.


class Materials:
    """Tasks go by the paper's names. Half of a task's rows are decoded; n-grams count the rest."""

    def __init__(
        self,
        scale: Scale,
        files: Mapping[str, str | None],
        vocabulary: str | None,
        revision: str | None,
        placement: Json,
    ) -> None:
        self.scale, self._files, self._placement = scale, files, placement
        self._choices = {scale.target: (vocabulary, revision)}
        self._open = functools.cache(self._open_target)
        self.data = functools.cache(self._read)
        # One target is in memory at a time, with its drafts and what measures them.
        self._loaded: dict[tuple[str, ...], list[Generator]] = {}
        self._meters: dict[str, AlphaMeter] = {}

    def prompts(self, task: str) -> list[Prompt]:
        prompts = evaluating.prompts_of(self.data(task))
        return prompts if task == DIALOG else prompts[: len(prompts) // 2]

    def fingerprints(self, needed: Sequence[str]) -> Models:
        """Of the models of these tasks, each read once."""
        pairs = {(self.scale.target_of(t), *self.scale.drafts_of(t).values()) for t in needed}
        found: Models = {}
        for target, *drafts in sorted(pairs):
            found |= provenance.of_model(target, *self._open(target))
            for draft in drafts:
                found |= provenance.of_draft(draft, target)
        return found

    def generators(self, task: str) -> dict[str, Generator]:
        """By the paper's names for the drafts."""
        return self.load(task, self.scale.drafts_of(task))

    def load(self, task: str, drafts: Mapping[str, str]) -> dict[str, Generator]:
        """The task's target with each of the drafts, under the same keys."""
        target, names = self.scale.target_of(task), list(dict.fromkeys(drafts.values()))
        if (key := (target, *names)) not in self._loaded:
            self._loaded, self._meters = {}, {}
            loaded = load_generators(self._open(target), names, **self._placement)
            self._loaded[key] = list(loaded)
        return {label: self._loaded[key][names.index(name)] for label, name in drafts.items()}

    def meter(self, task: str) -> AlphaMeter:
        """For the drafts of `Scale.measured_drafts`, in their order."""
        models = list(self.generators(task).values())
        if task not in self._meters:
            counted = [] if task == DIALOG else self._ngrams(task, models[0])
            self._meters[task] = AlphaMeter([*counted, *models])
        return self._meters[task]

    def _ngrams(self, task: str, generator: Generator) -> list[Generator]:
        config = generator.target.config
        held_out = self.data(task).examples[len(self.prompts(task)) :]
        texts = [generator.input_processor.tokens(e.references[0], "A reference") for e in held_out]
        start = (config.special.start,) if config.has_encoder else ()
        found = []
        for order in range(1, len(NGRAMS) + 1):
            table = NgramTable.count(texts, order, config.vocab_size, "", start)
            found.append(generator.with_draft(NgramDrafter.from_table(table)))
        return found

    def _open_target(self, target: str) -> Target:
        return Target.open(target, *self._choices.get(target, ()))

    def _read(self, task: str) -> Dataset:
        input_processor = InputProcessor.of(self._open(self.scale.target_of(task)))
        if task == DIALOG:
            chat = Options(chat=True)
            return Dataset(
                [Example(input_processor.prompt(0, text, chat)) for text in chat_prompts()]
            )
        spec, path = tasks.TASKS[TASKS[task]], self._files[task]
        options = Options(**spec.lengths)
        if path:
            data = tasks.from_files(
                spec, tasks.Files(path), _MOST_EXAMPLES, input_processor, options
            )
        else:
            data = seqio_tasks.from_tfds(spec, _MOST_EXAMPLES, input_processor, options)
        if len(data.examples) < 2:
            raise Error(f"{path or spec.tfds} has fewer than two examples; give a longer file.")
        random.Random(0).shuffle(data.examples)
        return data
