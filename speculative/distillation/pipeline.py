"""`speculative.distill`: the target writes, the student trains, and the time is shared out."""

import dataclasses
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from speculative.distillation import writing
from speculative.distillation.config import DEFAULT_MINUTES, DistillConfig
from speculative.distillation.scores import GAMMA, Figures
from speculative.distillation.students import Student, choose_student
from speculative.distillation.teacher import Teacher
from speculative.distillation.workspace import LOG, Workspace
from speculative.engine.request import Prompt
from speculative.errors import Error, logger
from speculative.generator import Input, load_generators
from speculative.loading import placement
from speculative.loading.distilled import DraftManifest
from speculative.loading.names import pinned
from speculative.loading.target import Name, Target, as_name
from speculative.options import LOAD_DECLARATIONS, ONE_SEQUENCE, LoadOptions, Options
from speculative.processing.input_processor import InputProcessor
from speculative.runs import provenance, resuming
from speculative.runs.run_folder import RunFolder

_INPUT, _OUTPUT = 1024, 256  # The default limits, in tokens.
_OVERRUN = 1.1
# A resumed run does not compare these: they may change, or they are functions.
_UNRECORDED = ("batch_size", "processors", "verifier")


@dataclasses.dataclass(frozen=True)
class Distilled:
    """The figures are from the held-out inputs."""

    output_dir: str
    student: str
    before: Figures
    after: Figures
    held_out_inputs: int
    training_inputs: int
    training_tokens: int
    vocabulary_size: int
    minutes: float

    def to_json(self) -> dict[str, Any]:
        figures = {"before": self.before._asdict(), "after": self.after._asdict()}
        return vars(self) | figures | {"gamma": GAMMA}


def distill(
    target: Name,
    inputs: Iterable[Input],
    output_dir: Name,
    *,
    student: Name = "auto",
    minutes: float = DEFAULT_MINUTES,
    learning_rate: float | None = None,
    **options: Any,
) -> Distilled:
    """Trains a draft on what the target writes for these inputs, and saves it in `output_dir`.

    The same call resumes a run that was stopped. docs/distillation.md has more.

    Args:
        student: "sibling", "head", "auto" for either, or a small model of your own.
        minutes: The time for everything.
        learning_rate: As a share of each tensor's size. Default: the student's.
        options: `load`'s keywords, and `generate`'s for the text that the target writes.
    """
    began = time.monotonic()
    config = DistillConfig(output_dir, student, minutes, learning_rate)
    loading = LoadOptions.among(options)
    keywords = {name: value for name, value in options.items() if name not in LOAD_DECLARATIONS}
    if isinstance(inputs, str | os.PathLike) or not isinstance(inputs, Iterable):
        raise Error("distill takes the inputs themselves; give a list, or the lines of a file.")
    source = open_target(config, target, loading)
    labelled = ((f"Input {number}", given) for number, given in enumerate(inputs, 1))
    return run(config, source, writing_options(source, keywords), labelled, loading, began)


def open_target(config: DistillConfig, name: Name, loading: LoadOptions) -> Target:
    """A resumed run keeps the hub commit that it began with."""
    name = pinned(as_name("target", name))
    with RunFolder(os.fspath(config.output_dir), LOG) as folder:
        revision = loading.revision or folder.revision_of(name)
    return Target.open(name, dataclasses.replace(loading, revision=revision))


def input_version(config: DistillConfig) -> int:
    with RunFolder(os.fspath(config.output_dir), LOG) as folder:
        return resuming.input_version(folder.read_manifest())


def writing_options(target: Target, given: dict[str, Any]) -> Options:
    """A draft learns from single sequences, even where the generation config has beams."""
    for name in ONE_SEQUENCE:
        if given.get(name, 1) != 1:
            raise Error(f"distill writes one output for each input; leave {name} out.")
    # No search is run, but its settings are among those that a resumed run must repeat.
    options = target.options(given | ONE_SEQUENCE, seed=0, beam_search="t5x")
    longest = max(min(options.max_new_tokens or _OUTPUT, _OUTPUT), options.min_new_tokens)
    return dataclasses.replace(
        options,
        max_input_tokens=options.max_input_tokens or _INPUT,
        max_new_tokens=given.get("max_new_tokens") or longest,
    )


def run(
    config: DistillConfig,
    target: Target,
    options: Options,
    inputs: Iterable[tuple[str, Any]],
    loading: LoadOptions,
    began: float,
) -> Distilled:
    """Each input comes with its label for messages. `began` is when the command started."""
    if jax.process_count() > 1:
        raise Error("distill runs on the devices of one host; start it on a single host.")
    processor = InputProcessor.of(target, input_version(config))
    prompts, digest = writing.read_prompts(inputs, processor, options)
    student = choose_student(config.student, target)
    with RunFolder(os.fspath(config.output_dir), LOG) as folder:
        workspace = _open(folder, target, student, options, digest, began)
        if workspace.progress.is_finished:
            logger.info("%s is finished; to train again, name another output_dir.", folder.folder)
        else:
            _fill(workspace, config, target, student, options, prompts, loading)
        workspace.remove_work()
        return _report(workspace, student)


def _open(
    folder: RunFolder, target: Target, student: Student, options: Options, digest: str, began: float
) -> Workspace:
    """A resumed run may have other minutes, another learning rate and other hardware."""
    name = target.checkpoint.name
    defaults = Options().keywords
    models = provenance.of_model(name, *target)
    if student.kind == "sibling":
        student.checkpoint.transformers_files()  # Refuses a student that could not be saved.
        models |= provenance.of_model(student.name, student.checkpoint, None)
    keywords = {k: v for k, v in options.keywords.items() if k not in _UNRECORDED}
    settings = {"target": name, "student": student.name, "first inputs' SHA-256": digest}
    settings |= resuming.input_setting(resuming.input_version(folder.read_manifest()))
    plain = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in keywords.items()}
    return Workspace(folder, settings | plain, defaults, models, began)


def _fill(
    workspace: Workspace,
    config: DistillConfig,
    target: Target,
    student: Student,
    options: Options,
    prompts: Iterator[Prompt],
    loading: LoadOptions,
) -> None:
    from speculative.distillation.train_loop import Training
    from speculative.distillation.train_step import Objective, training_backend

    seconds = 60 * config.minutes
    devices = placement.Devices.of_this_job()
    backend = placement.choose(target.checkpoint.config, [], devices, loading)
    if workspace.progress.inputs:
        logger.info(
            "Resuming %s after %.1f min.", workspace.location, workspace.progress.seconds / 60
        )
    # With integer products, an int8 target writes nearly the same text over twice as fast.
    if backend.rounds_activations:
        loading = dataclasses.replace(loading, dtype=loading.dtype or "int8")

    def load_teacher() -> Teacher:
        return Teacher(
            next(load_generators(target, [None], loading)), options, student.state_layers
        )

    writer = writing.Writer(load_teacher, prompts, workspace, seconds)
    if workspace.progress.writing_seconds is None:
        writer.write()
    objective = Objective(student, training_backend(student.config, backend), options.temperature)
    with workspace.timed_bar(f"Training {student.name}", seconds) as show:
        training = Training(objective, target.checkpoint, workspace, writer, seconds)
        training.run(config.learning_rate or student.learning_rate, show)
    workspace.record(is_finished=True)
    if workspace.seconds > _OVERRUN * seconds:
        logger.warning(
            "Loading and compiling overran the time; raise minutes, in a new output_dir."
        )


def _report(workspace: Workspace, student: Student) -> Distilled:
    done = workspace.progress
    draft = DraftManifest.read(workspace.location)
    if draft is None or done.before is None:
        raise Error(f"{workspace.location} has lost its draft.json; name another output_dir.")
    return Distilled(
        output_dir=workspace.location,
        student=student.name,
        before=Figures(*done.before),
        after=Figures(draft.alpha, draft.tokens_per_call),
        held_out_inputs=done.held_out_examples,
        training_inputs=done.training_examples,
        training_tokens=done.written_tokens,
        vocabulary_size=len(draft.vocabulary),
        minutes=done.seconds / 60,
    )
