"""The settings of loading and decoding, checked before anything heavy is imported."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any, Self

from speculative.errors import Error

VERIFIERS = ("coupled", "token", "block", "rejection")
KERNELS = ("auto", "native", "xla")
DTYPES = ("float32", "bfloat16")
MAX_GAMMA = 64
MAX_BEAMS = 256


def suggestion(name: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt name."""
    known = sorted(known)
    close = known if len(known) == 1 else difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}."


def require(name: str, value: Any, holds: bool, wanted: str) -> None:
    if not holds:
        raise Error(f"{name} is {value!r}; set it to {wanted}.")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    require(name, value, value in choices, f"one of {', '.join(choices)}")


def is_whole(value: Any, least: int, most: float = 2**31 - 1) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and least <= value <= most


def require_whole(name: str, value: Any, least: int, most: int = 2**31 - 1) -> None:
    require(name, value, is_whole(value, least, most), f"a whole number from {least} to {most}")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def check_placement(
    kernels: str = "auto", dtype: str | None = None, model_parallel: int | None = None
) -> None:
    require_choice("kernels", kernels, KERNELS)
    if dtype is not None:
        require_choice("dtype", dtype, DTYPES)
    if model_parallel is not None:
        require_whole("model_parallel", model_parallel, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Generator.generate`, which are also flags and gin names."""

    gamma: int | str = "auto"
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    verifier: str | None = None
    lenience: float = 1.0
    num_beams: int = 1
    draft_beams: int | None = None
    length_penalty: float = 0.6
    max_new_tokens: int = 256
    max_input_tokens: int = 512
    batch_size: int | None = None

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                raise Error(f"There is no option {name}; {suggestion(name, known)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        gamma_holds = self.gamma == "auto" or is_whole(self.gamma, 0, MAX_GAMMA)
        require("gamma", self.gamma, gamma_holds, f"auto or a whole number from 0 to {MAX_GAMMA}")
        temperature_holds = _is_number(self.temperature) and self.temperature >= 0
        require("temperature", self.temperature, temperature_holds, "0 (greedy) or more")
        if self.top_k is not None:
            require("top_k", self.top_k, is_whole(self.top_k, 0), "a whole number, or 0 for off")
        top_p = 1.0 if self.top_p is None else self.top_p
        for name, share in (("top_p", top_p), ("lenience", self.lenience)):
            require(name, share, _is_number(share) and 0 < share <= 1, "above 0 and at most 1")
        require_whole("seed", self.seed, 0, 2**32 - 1)
        require_whole("max_new_tokens", self.max_new_tokens, 1, 2**30)
        require_whole("max_input_tokens", self.max_input_tokens, 1)
        if self.batch_size is not None:
            require_whole("batch_size", self.batch_size, 1)
        if self.verifier is not None:
            require_choice("verifier", self.verifier, VERIFIERS)
        if self.lenience < 1 and self.chosen_verifier != "token":
            raise Error(
                f"lenience works only with the token verifier, but verifier is {self.verifier}; "
                "leave one of them out."
            )
        self._check_beams()

    def _check_beams(self) -> None:
        require_whole("num_beams", self.num_beams, 1, MAX_BEAMS)
        if self.draft_beams is not None:
            holds = is_whole(self.draft_beams, self.num_beams, MAX_BEAMS)
            wanted = f"a whole number from num_beams ({self.num_beams}) to {MAX_BEAMS}"
            require("draft_beams", self.draft_beams, holds, wanted)
        penalty = self.length_penalty
        require("length_penalty", penalty, _is_number(penalty) and 0 <= penalty <= 10, "0 to 10")
        if self.num_beams > 1:
            for name, off in (("temperature", 0), ("lenience", 1)):
                value = getattr(self, name)
                require(name, value, value == off, f"{off} for beam search, or leave num_beams out")

    @property
    def chosen_verifier(self) -> str:
        return self.verifier or ("token" if self.lenience < 1 else "coupled")
