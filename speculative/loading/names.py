"""Tells which kind of checkpoint a name stands for."""

import os
import re
from typing import TypeVar

from speculative.errors import Error
from speculative.formats.training_run import T5X_STEPS, holds_t5x, trainer_model
from speculative.io.storage import Folder, is_remote
from speculative.loading import hosts
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.huggingface import HuggingFaceCheckpoint
from speculative.loading.memory import MemoryCheckpoint
from speculative.loading.state_dict import Arrays
from speculative.loading.t5x import T5xCheckpoint
from speculative.models.t5 import T5X_CHECKPOINTS
from speculative.options.validation import suggestion

T = TypeVar("T")

_LIKE_A_SHORT_NAME = re.compile(r"(flan_|m|um|by)?t5_\w+")


def open_checkpoint(
    name: str, revision: str | None = None, params: Arrays | None = None
) -> Checkpoint:
    """`params` take the place of the stored weights."""
    checkpoint = hosts.on_every_host(lambda: _open(name, revision))
    if params is not None:
        checkpoint = MemoryCheckpoint(checkpoint, params)
    require_same_on_all_hosts(name, checkpoint)
    return checkpoint


def require_same_on_all_hosts(name: str, checkpoint: Checkpoint) -> None:
    """Each host finds the latest commit or step by itself, so they compare what they found."""
    if hosts.are_several():
        own = hosts.on_every_host(checkpoint.fingerprint), checkpoint.generation_config
        first, *others = hosts.from_every_host(own)
        for process, other in enumerate(others, 1):
            if other != first:
                raise Error(
                    f"Processes 0 and {process} found different versions of {name}; name its "
                    "revision or its step, or copy the same files to every host."
                )


def _open(name: str, revision: str | None) -> Checkpoint:
    """A local folder wins over a short name or a hub name that is spelt the same."""
    is_folder = os.path.isdir(os.path.expanduser(name))
    if revision is not None and (is_folder or is_remote(name) or name in T5X_CHECKPOINTS):
        raise Error(f"revision is for a model on the hub, which {name} is not; leave it out.")
    if is_remote(name) or (name in T5X_CHECKPOINTS and not is_folder):
        return T5xCheckpoint(name)
    if is_folder:
        if holds_t5x(folder := Folder(name)):
            return T5xCheckpoint(str(folder))
        return HuggingFaceCheckpoint(trainer_model(name))
    if _LIKE_A_SHORT_NAME.fullmatch(name):
        raise Error(f"There is no public checkpoint {name}; {suggestion(name, T5X_CHECKPOINTS)}")
    return HuggingFaceCheckpoint(name, revision)


def pinned(name: T) -> T | str:
    """A model's or a file's name with an absolute path and an explicit step. Other values pass."""
    if not isinstance(name, str) or not (
        os.path.exists(os.path.expanduser(name)) or is_remote(name)
    ):
        return name
    folder = Folder(name)
    is_t5x = folder.remote or holds_t5x(folder)
    return str(T5X_STEPS.latest(folder) if is_t5x else trainer_model(str(folder)))
