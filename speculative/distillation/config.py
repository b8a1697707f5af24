"""The settings of `distill`, checked before anything heavy is imported."""

import dataclasses
import os

from speculative.errors import Error, require_extra
from speculative.io.storage import is_remote
from speculative.options.validation import is_number, require

DEFAULT_MINUTES = 20
_POSITIVE = "above 0, up to 1e30"


@dataclasses.dataclass(frozen=True)
class DistillConfig:
    output_dir: str | os.PathLike[str] = ""
    student: str | os.PathLike[str] = "auto"
    minutes: float = DEFAULT_MINUTES
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        if not self.output_dir:
            raise Error("No output_dir was named; add --output_dir drafts/mine.")
        for name in ("output_dir", "student"):
            value = getattr(self, name)
            is_name = isinstance(value, str | os.PathLike) and value != ""
            require(name, value, is_name, "a name or a path")
        if is_remote(os.fspath(self.output_dir)):
            raise Error("A draft is read from a local folder; name one as output_dir.")
        require("minutes", self.minutes, is_number(self.minutes) and self.minutes > 0, _POSITIVE)
        if (rate := self.learning_rate) is not None:
            require("learning_rate", rate, is_number(rate) and rate > 0, _POSITIVE)
        require_extra("distill", "distill", "optax")
