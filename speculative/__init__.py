"""Exact speculative decoding in JAX. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

from speculative.errors import Error
from speculative.results import Result, Score

if TYPE_CHECKING:
    from speculative import theory
    from speculative.decoding.causal import CausalModel
    from speculative.decoding.processors import History
    from speculative.decoding.protocols import Context, Drafter, Inputs, Model, Proposal
    from speculative.distillation.pipeline import distill
    from speculative.drafters.cascade import Cascade
    from speculative.drafters.copy import CopyDrafter
    from speculative.drafters.model import ModelDrafter
    from speculative.drafters.random import RandomDrafter
    from speculative.evaluation.pipeline import evaluate
    from speculative.exactness import check_exactness
    from speculative.functional import Decoded, decode
    from speculative.generator import Generator, load

__version__ = "0.4.0"
__all__ = [
    "Cascade", "CausalModel", "Context", "CopyDrafter", "Decoded", "Drafter", "Error",
    "Generator", "History", "Inputs", "Model", "ModelDrafter", "Proposal", "RandomDrafter",
    "Result", "Score", "check_exactness", "decode", "distill", "evaluate", "load", "theory",
]  # fmt: skip

# These import JAX, so they are loaded on first use.
_NAMES_IN = {
    "decoding.causal": ("CausalModel",),
    "decoding.processors": ("History",),
    "decoding.protocols": ("Context", "Drafter", "Inputs", "Model", "Proposal"),
    "distillation.pipeline": ("distill",),
    "drafters.cascade": ("Cascade",),
    "drafters.copy": ("CopyDrafter",),
    "drafters.model": ("ModelDrafter",),
    "drafters.random": ("RandomDrafter",),
    "evaluation.pipeline": ("evaluate",),
    "exactness": ("check_exactness",),
    "functional": ("Decoded", "decode"),
    "generator": ("Generator", "load"),
}


def __getattr__(name: str) -> Any:
    if name == "theory":
        return importlib.import_module("speculative.theory")
    for module, names in _NAMES_IN.items():
        if name in names:
            return getattr(importlib.import_module(f"speculative.{module}"), name)
    raise AttributeError(f"module 'speculative' has no attribute {name!r}")
