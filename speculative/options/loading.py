"""The options of loading. Each is one field of `LoadOptions`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

from speculative.errors import Error
from speculative.options.declarations import check_fields, declarations_of, option
from speculative.options.validation import Domain, is_text, one_of, suggestion, whole

KERNELS = ("auto", "native", "cuda", "xla")
DTYPES = ("float32", "bfloat16", "int8")


def is_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keywords of `speculative.load`, apart from the target and the draft."""

    vocabulary: str | os.PathLike[str] | None = option(
        None, "target", Domain("text", is_name, "a name or a path"),
        "A spiece.model, a tokenizer.json or a model, for another tokenizer.",
    )  # fmt: skip
    revision: str | None = option(
        None, "target", Domain("text", is_text, "a branch, a tag or a commit, as text"),
        "The target's branch, tag or commit on the hub. Default: its latest.",
    )  # fmt: skip

    # These decide where the weights go, and in what form.
    kernels: str = option(
        "auto", "hardware", one_of(*KERNELS), "auto (default), native, cuda or xla."
    )
    dtype: str | None = option(
        None, "hardware", one_of(*DTYPES),
        "The target's precision: float32 (default on a CPU), bfloat16 or int8.",
    )  # fmt: skip
    model_parallel: int | None = option(
        None, "hardware", whole(1),
        "Devices that share one copy of the target. Default: chosen to fit.",
    )  # fmt: skip

    def __post_init__(self) -> None:
        check_fields(self, LOAD_DECLARATIONS)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        for name in keywords.keys() - LOAD_DECLARATIONS.keys():
            raise Error(f"load has no option {name}; {suggestion(name, LOAD_DECLARATIONS)}")
        return cls(**keywords)

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> Self:
        """Picks the loading options out of a command's settings."""
        return cls(**{name: settings[name] for name in LOAD_DECLARATIONS if name in settings})


LOAD_DECLARATIONS = declarations_of(LoadOptions)
DEFAULT_LOADING = LoadOptions()
