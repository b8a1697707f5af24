"""The folder of a training run, by T5X or transformers' Trainer: its steps and its settings."""

import ast
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from speculative.errors import logger
from speculative.formats.hub import CONFIG_FILES
from speculative.io.storage import Folder


class StepLayout(NamedTuple):
    prefix: str  # Before the step's number. A save in progress may have a suffix too.
    commit_files: tuple[str, ...]  # A finished save has one of these files.

    def number(self, name: str) -> int | None:
        match = re.fullmatch(rf"{self.prefix}(\d+)", name)
        return int(match[1]) if match else None

    def is_step(self, folder: Folder) -> bool:
        return self.number(str(folder).rpartition("/")[2]) is not None

    def latest_first(self, names: Iterable[str]) -> list[str]:
        numbers = {name: number for name in names if (number := self.number(name)) is not None}
        return sorted(numbers, key=numbers.__getitem__, reverse=True)

    def latest(self, folder: Folder) -> Folder:
        """The latest finished step. `folder` itself if it is a step, or holds none."""
        names = [] if self.is_step(folder) else self.latest_first(folder.names(self.prefix))
        if not names:
            return folder
        steps = [folder / name for name in names]
        finished = (s for s in steps if any(map(s.exists, self.commit_files)))
        step = next(finished, steps[0])  # Some writers leave no commit file.
        logger.info("Using %s, the latest finished step.", step)
        return step


T5X_STEPS = StepLayout("checkpoint_", ("commit_success.txt", "checkpoint"))  # Orbax's, msgpack's.
_TRAINER_STEPS = StepLayout("checkpoint-", ("trainer_state.json",))


def trainer_model(name: str) -> str:
    """The latest step, for a folder in which transformers' Trainer has saved no final model."""
    folder = Folder(name)
    if not os.path.isdir(str(folder)) or any(os.path.exists(f"{folder}/{f}") for f in CONFIG_FILES):
        return name
    step = _TRAINER_STEPS.latest(folder)
    return name if step is folder else str(step)


def holds_t5x(folder: Folder) -> bool:
    names = folder.names()
    if not names or names.intersection(CONFIG_FILES):
        return False
    has_index = not names.isdisjoint({"checkpoint", "state"})
    return has_index or T5X_STEPS.is_step(folder) or bool(T5X_STEPS.latest_first(names))


def gin_setting(step: Folder, *names: str) -> object:
    """The last value bound to any of `names` in the config.gin that T5X writes beside its steps.

    None if there is no such file or binding. A value that is no literal is returned as text.
    """
    parent = Folder(str(step).rpartition("/")[0])
    content = parent.read("config.gin") if T5X_STEPS.is_step(step) else None
    text = (content or b"").decode(errors="replace")

    def bound_to(*names: str) -> str | None:
        binding = rf"^(?:[\w.]+\.)?(?:{'|'.join(map(re.escape, names))}) *=[\s\\]*(.*\S)"
        return next(reversed(re.findall(binding, text, re.MULTILINE)), None)

    if (value := bound_to(*names)) is None:
        return None
    if value.startswith("%"):  # A macro.
        value = bound_to(value[1:]) or value
    try:
        return ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return value
