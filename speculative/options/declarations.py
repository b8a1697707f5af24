"""How an option is declared: as a field of a dataclass, from which its flag and check follow."""

import dataclasses
from typing import Any, Literal, NamedTuple

from speculative.options.validation import Domain, require

Group = Literal[
    "draft",
    "sampling",
    "controls",
    "sizes",
    "beams",
    "prompt",
    "output",
    "config",
    "target",
    "hardware",
]


class Declaration(NamedTuple):
    group: Group  # A command takes whole groups as its flags.
    domain: Domain  # For a list, it applies to each item.
    help: str
    transformers_name: str | None = None  # Its name in a generation config, if it has one.
    per_request: bool = False  # Whether the requests of one batch may differ in it.
    needs_text: bool = False  # If so, `speculative.decode`, which works on ids, refuses it.


def option(default: Any, *declaration: Any, **properties: Any) -> Any:
    """Declares a field. A default of None also allows None, and one of () allows a list."""
    return dataclasses.field(
        default=default, metadata={"": Declaration(*declaration, **properties)}
    )


def declarations_of(options: type) -> dict[str, Declaration]:
    return {
        field.name: field.metadata[""] for field in dataclasses.fields(options) if field.metadata
    }


def check_fields(options: Any, declarations: dict[str, Declaration]) -> None:
    """Checks each value by itself, and makes each list a tuple."""
    for name, declaration in declarations.items():
        value = getattr(options, name)
        default = getattr(type(options), name)
        if is_list := default == ():
            object.__setattr__(options, name, value := _as_tuple(value))
        _, holds, wanted = declaration.domain
        for item in value if is_list else [value]:
            is_unset = item is None and default is None
            require(f"One of {name}" if is_list else name, item, is_unset or holds(item), wanted)


def _as_tuple(values: object) -> tuple:
    """One value stands for a list of one."""
    if not isinstance(values, list | tuple):
        return () if values is None else (values,)
    return tuple(tuple(value) if isinstance(value, list) else value for value in values)
