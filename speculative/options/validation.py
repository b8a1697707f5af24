"""Checks of a user's values. Each failure names the value and what is wanted."""

import contextlib
import difflib
import json
import numbers
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple

from speculative.errors import Error, excerpt

MAX_NUMBER = 1e30  # Options reach the device in float32, which ends at 3e38.
_SURROGATE = re.compile("[\ud800-\udfff]")


def suggestion(name: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt name."""
    known = sorted(known)
    close = known if len(known) == 1 else difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}."


def require(name: str, value: object, holds: bool, wanted: str) -> None:
    if not holds:
        raise Error(f"{name} is {excerpt(value)}; set it to {wanted}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    require(
        name, value, isinstance(value, str) and value in choices, f"one of {', '.join(choices)}"
    )


def is_whole(value: Any, least: int, most: float = 2**31 - 1) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and least <= value <= most


def require_whole(name: str, value: object, least: int, most: int = 2**31 - 1) -> None:
    require(name, value, is_whole(value, least, most), f"a whole number from {least} to {most}")


def is_number(value: Any) -> bool:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    # A huge integer has no float, and a NumPy float16 could not be compared with the limit.
    return is_real and abs(value if isinstance(value, int) else float(value)) <= MAX_NUMBER


def is_text(value: object) -> bool:
    return isinstance(value, str) and value != "" and not _SURROGATE.search(value)


class Domain(NamedTuple):
    """The values that an option takes, and how its flag is read."""

    flag: Literal["whole", "number", "text", "texts", "switch", "literal"] | None
    holds: Callable[[Any], bool]
    wanted: str


def whole(least: int, most: int = 2**31 - 1) -> Domain:
    wanted = f"a whole number from {least} to {most}"
    return Domain("whole", lambda value: is_whole(value, least, most), wanted)


def number(holds: Callable[[float], bool], wanted: str) -> Domain:
    return Domain("number", lambda value: is_number(value) and holds(value), wanted)


def one_of(*choices: str, or_function: bool = False) -> Domain:
    def holds(value: object) -> bool:
        return (isinstance(value, str) and value in choices) or (or_function and callable(value))

    return Domain("text", holds, f"one of {', '.join(choices)}")


SWITCH = Domain("switch", lambda value: value in (True, False), "True or False")


def parse_literal(text: str) -> Any:
    """Parses a flag's text as JSON, such as 7 or true. Other text stays as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.isalpha() else text)
    return text
