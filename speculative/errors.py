"""How the package speaks up: one exception and one logger."""

import logging

logger = logging.getLogger("speculative")


class Error(Exception):
    """A fault that the user can mend. The message names the cause and the remedy in one line."""


def first_line(error: BaseException) -> str:
    """Another library's exception, shortened to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
