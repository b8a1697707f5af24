"""How the package speaks up: one exception and one logger."""

import importlib.util
import logging

logger = logging.getLogger("speculative")


class Error(Exception):
    """A fault that the user can mend. The message names the cause and the remedy in one line."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Checks, without importing them, that an optional feature's modules are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Error(
                f"{purpose} needs {module}; install the {extra} extra, with "
                f"`pip install '.[{extra}]'` in the project's folder."
            )


def first_line(error: BaseException) -> str:
    """Another library's exception, shortened to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
