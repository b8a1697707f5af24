"""Exact speculative decoding in JAX. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

from speculative.errors import Error
from speculative.results import Result

if TYPE_CHECKING:
    from speculative import theory
    from speculative.decoding.protocols import Context, Drafter, Inputs, Proposal
    from speculative.generator import Generator
    from speculative.loading import load

__version__ = "0.1.0"
__all__ = [
    "Context", "Drafter", "Error", "Generator", "Inputs", "Proposal", "Result", "load", "theory",
]  # fmt: skip

# These import JAX, so they are loaded on first use.
_HOMES = {
    "Context": "decoding.protocols",
    "Drafter": "decoding.protocols",
    "Inputs": "decoding.protocols",
    "Proposal": "decoding.protocols",
    "Generator": "generator",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name == "theory":
        return importlib.import_module("speculative.theory")
    if name in _HOMES:
        return getattr(importlib.import_module(f"speculative.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'speculative' has no attribute {name!r}")
