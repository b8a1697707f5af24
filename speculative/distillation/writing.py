"""The target writes examples, for its share of the time that loading and compiling leave."""

import functools
import gc
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from speculative.distillation.teacher import Teacher
from speculative.distillation.workspace import Workspace
from speculative.engine.request import Prompt
from speculative.errors import Error, logger
from speculative.options import Options
from speculative.processing.input_processor import InputProcessor
from speculative.text.chat import as_question

FEWEST_INPUTS = 20
_SHARE = 0.35  # Writing gets this share of the time that is left.
_HELD_OUT, _HELD_OUT_EVERY = 128, 10
# A window of inputs makes one file. It has `_WINDOW` inputs, or `_WINDOW_BATCHES` batches if that
# is more, within `_WINDOW_BYTES`.
_WINDOW = 256
_WINDOW_BATCHES = 4
_WINDOW_BYTES = 256 << 20
_SMALLEST_WINDOW = 32


def read_prompts(
    inputs: Iterable[tuple[str, Any]], processor: InputProcessor, options: Options
) -> tuple[Iterator[Prompt], str]:
    """The inputs' prompts, and a digest of the first ones, which include all that are held out."""

    def prompt(index: int, label: str, given: Any) -> Prompt:
        """`InputProcessor.prompt`, without its notices for each input."""
        given = as_question(given, options) if processor.version > 1 else given
        whole = processor.read(index, given, options, label)
        whole = processor.with_output_prefix(whole, given, options)
        return processor.with_limit(processor.fitted(whole, given, options, label), options, label)

    prompts = (prompt(index, *labelled) for index, labelled in enumerate(inputs))
    first = list(itertools.islice(prompts, _HELD_OUT * _HELD_OUT_EVERY))
    if (distinct := len({tuple(each.tokens) for each in first})) < FEWEST_INPUTS:
        raise Error(
            f"Too few inputs: {distinct} different ones, where distill needs {FEWEST_INPUTS}; give "
            "more, and thousands for a good draft."
        )
    digest = hashlib.sha256(repr([each.tokens for each in first]).encode()).hexdigest()
    return itertools.chain(first, prompts), digest


def split(prompts: Iterable[Prompt]) -> Iterator[tuple[Prompt, bool]]:
    """Each prompt, and whether it is held out. Later copies of a held-out prompt are dropped."""
    seen: set[tuple[int, ...]] = set()
    held_out: set[tuple[int, ...]] = set()
    for prompt in prompts:
        if (tokens := tuple(prompt.tokens)) in held_out:
            continue
        if len(held_out) < _HELD_OUT and tokens not in seen:
            if len(seen) % _HELD_OUT_EVERY == 0:
                held_out.add(tokens)
            seen.add(tokens)
        yield prompt, tokens in held_out


class Writer:
    """Writes in rounds. The teacher is loaded for each, since the student needs its memory."""

    def __init__(
        self,
        load_teacher: Callable[[], Teacher],
        prompts: Iterable[Prompt],
        workspace: Workspace,
        seconds: float,
    ) -> None:
        """`seconds` is the whole run's time."""
        self._load_teacher = load_teacher
        done = workspace.progress.inputs
        self._remaining: Iterator[tuple[Prompt, bool]] = itertools.islice(
            split(prompts), done, None
        )
        self._workspace = workspace
        self._seconds = seconds
        self._loading_seconds = 0.0

    @property
    def can_write(self) -> bool:
        """Whether there are inputs, room, and time to write for longer than loading takes."""
        time_left = self._seconds - self._workspace.seconds
        return _SHARE * time_left > self._loading_seconds and self._has_inputs_and_room

    def write(self) -> None:
        """Writes until the inputs, the time or half of the free disk are used up."""
        self._write()
        gc.collect()  # The student needs the teacher's memory.

    def _write(self) -> None:
        workspace = self._workspace
        is_resumed = workspace.progress.inputs and workspace.progress.writing_seconds is None
        asked = workspace.seconds
        teacher = self._load_teacher()
        self._loading_seconds = workspace.seconds - asked
        began = 0 if is_resumed else workspace.seconds

        def deadline() -> float:
            ready = began + teacher.compile_seconds
            return ready + _SHARE * max(0, self._seconds - ready)

        with workspace.timed_bar("Writing examples", deadline()) as show:
            while window := list(itertools.islice(self._remaining, self._window_size(teacher))):
                is_whole = _write_window(teacher, window, workspace, deadline, show)
                if not is_whole or workspace.progress.file_bytes > workspace.free_bytes:
                    break
        vars(self).pop("_has_inputs_and_room", None)
        done = workspace.progress
        workspace.record(writing_seconds=done.writing_seconds or workspace.seconds)
        logger.info(
            "The target wrote %d tokens for %d inputs; %d more inputs are held out.",
            done.written_tokens, done.training_examples, done.held_out_examples,
        )  # fmt: skip

    @functools.cached_property
    def _has_inputs_and_room(self) -> bool:
        first = list(itertools.islice(self._remaining, 1))
        self._remaining = itertools.chain(first, self._remaining)
        return bool(first) and self._workspace.progress.file_bytes <= self._workspace.free_bytes

    def _window_size(self, teacher: Teacher) -> int:
        done = self._workspace.progress
        fitting = _WINDOW_BYTES * done.inputs // max(1, done.file_bytes)
        usual = max(_WINDOW, _WINDOW_BATCHES * teacher.batch_size)
        return max(_SMALLEST_WINDOW, min(fitting, usual))


def _write_window(
    teacher: Teacher,
    window: list[tuple[Prompt, bool]],
    workspace: Workspace,
    deadline: Callable[[], float],
    show: Callable[[], None],
) -> bool:
    """Gives whether there was time for all of it."""
    began = workspace.seconds - teacher.compile_seconds
    if workspace.progress.writing_seconds is not None:  # All checks must be on the same inputs.
        window = [(prompt, False) for prompt, _ in window]

    def has_time() -> bool:
        show()
        # Reading the outputs takes about as long again.
        return workspace.seconds < (began + teacher.compile_seconds + deadline()) / 2

    outputs = teacher.write([prompt for prompt, _ in window], has_time)
    is_whole = has_time()
    written = [(*entry, output) for entry, output in zip(window, outputs, strict=True) if output]
    examples = teacher.examples([each[0] for each in written], [each[2] for each in written])
    training, held_out = (
        [example for example, each in zip(examples, written, strict=True) if each[1] == wanted]
        for wanted in (False, True)
    )
    if not (done := workspace.progress).inputs:
        if not (is_whole or (training and held_out)):
            raise Error("The target wrote too few outputs in the time; raise minutes.")
        workspace.record()  # The folder is this run's before it holds anything else.
    file_bytes = workspace.examples.add(training, held_out)
    workspace.record(
        inputs=done.inputs + len(window),
        files=workspace.examples.count,
        file_bytes=done.file_bytes + file_bytes,
        training_examples=done.training_examples + len(training),
        held_out_examples=done.held_out_examples + len(held_out),
        written_tokens=done.written_tokens + sum(len(example.ids) for example in training),
    )
    return is_whole
