"""The package's exception and logger, and escaping of users' text for messages."""

import importlib.util
import logging
import re
import reprlib

logger = logging.getLogger("speculative")

_EXCERPT_LENGTH = 200  # Characters of a user's text that a message quotes.
# Control characters but tab and newline, Unicode's line ends, those that reorder the text after
# them, and bytes that were not text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Error(Exception):
    """An error that the user can fix. The message names the cause and the remedy in one line."""


class PartlyFailed(Error):
    """A job has come to its end, with errors in place of some results."""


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


def is_out_of_memory(error: RuntimeError) -> bool:
    """XLA has one exception for every failure, and names the kind in its message."""
    return "RESOURCE_EXHAUSTED" in str(error)


def printable(text: str) -> str:
    """Control characters become visible escapes, so that text cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: _escape(ord(match[0])), text)


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code <= 0xFF else f"\\u{code:04x}"


def one_line(text: str) -> str:
    """`printable`, with newlines escaped too."""
    return printable(text).replace("\n", "\\n")


def shortened(text: str, length: int = _EXCERPT_LENGTH) -> str:
    """Leaves out the middle, since a message ends in its remedy and a path in its file."""
    return text if len(text) <= length else f"{text[: length // 2]}...{text[-length // 2 :]}"


def excerpt(value: object) -> str:
    """A user's value of any size or depth, as a message quotes it."""
    try:
        return shortened(repr(value) if isinstance(value, str) else reprlib.repr(value))
    except ValueError:  # Python refuses to write an integer of thousands of digits.
        return "too large to show"
