"""Finds the latest step in a training run's folder."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from speculative.checkpoints.hub import CONFIG_FILES
from speculative.errors import logger
from speculative.io.storage import Folder


class StepLayout(NamedTuple):
    prefix: str  # The step's number follows it. A save in progress may have a suffix too.
    end_marks: tuple[str, ...]  # Files of which one is written when a save is complete.

    def number(self, name: str) -> int | None:
        match = re.fullmatch(rf"{self.prefix}(\d+)", name)
        return int(match[1]) if match else None

    def is_step(self, folder: Folder) -> bool:
        return self.number(str(folder).rpartition("/")[2]) is not None

    def latest_first(self, names: Iterable[str]) -> list[str]:
        numbers = {name: number for name in names if (number := self.number(name)) is not None}
        return sorted(numbers, key=numbers.__getitem__, reverse=True)

    def latest(self, folder: Folder) -> Folder:
        """The latest finished step. A folder that is a step, or that has none, is itself."""
        names = [] if self.is_step(folder) else self.latest_first(folder.names(self.prefix))
        if not names:
            return folder
        steps = [folder / name for name in names]
        finished = (s for s in steps if any(s.exists(mark) for mark in self.end_marks))
        step = next(finished, steps[0])  # Some writers leave no mark.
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
