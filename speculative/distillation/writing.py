"""The first part of a run: the target writes examples for as long as its share of the time."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from speculative.distillation.teacher import Teacher
from speculative.distillation.workspace import Workspace
from speculative.engine.request import Prompt
from speculative.errors import Error
from speculative.options import Options
from speculative.processing.input_processor import InputProcessor
from speculative.text.chat import as_question

FEWEST_INPUTS = 20
_HELD_OUT, _HELD_OUT_EVERY = 128, 10
# A window of inputs makes one file. It has so many inputs or batches, unless that is too large.
_WINDOW = 256
_WINDOW_BATCHES = 4
_WINDOW_BYTES = 256 << 20
_SMALLEST_WINDOW = 32


def read_prompts(
    inputs: Iterable[tuple[str, Any]], processor: InputProcessor, options: Options
) -> tuple[Iterator[Prompt], str]:
    """From labelled inputs. Also gives a digest of the first, among which the held-out ones are."""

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


def write_examples(
    teacher: Teacher,
    prompts: Iterable[Prompt],
    workspace: Workspace,
    deadline: float,
    batch_size: int | None,
    show: Callable[[], None],
) -> None:
    """Until the inputs, the time or half of the free disk are used up."""
    remaining = itertools.islice(split(prompts), workspace.progress.inputs, None)

    def size() -> int:
        done = workspace.progress
        fitting = _WINDOW_BYTES * done.inputs // max(1, done.file_bytes)
        return max(
            _SMALLEST_WINDOW, min(fitting, max(_WINDOW, _WINDOW_BATCHES * (batch_size or 0)))
        )

    while window := list(itertools.islice(remaining, size())):
        is_whole = _write_window(teacher, window, workspace, deadline, show)
        if not is_whole or workspace.progress.file_bytes > workspace.free_bytes:
            break


def _write_window(
    teacher: Teacher,
    window: list[tuple[Prompt, bool]],
    workspace: Workspace,
    deadline: float,
    show: Callable[[], None],
) -> bool:
    """Gives whether there was time for all of it."""
    halfway = (workspace.seconds + deadline) / 2  # Reading the outputs takes about as long again.

    def has_time() -> bool:
        show()
        return workspace.seconds < halfway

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
