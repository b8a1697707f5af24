"""Tells a T5X checkpoint, and finds the settings that it was trained with."""

import ast
import re

from speculative.checkpoints.steps import T5X_STEPS
from speculative.io.storage import Folder


def holds_t5x(folder: Folder) -> bool:
    names = folder.names()
    has_marks = bool({"checkpoint", "state"} & names or T5X_STEPS.latest_first(names))
    has_config = bool({"config.json", "adapter_config.json"} & names)
    return not has_config and (has_marks or (T5X_STEPS.is_step(folder) and bool(names)))


def gin_setting(step: Folder, *names: str) -> object:
    """From the config.gin that T5X writes beside its steps, the value of any of these parameters.

    None if there is no such file or binding. Anything but a literal is given as it is written.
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
