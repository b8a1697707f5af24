"""A constraint as the user gave it."""

from typing import Literal, NamedTuple

from speculative.constraints import schemas

KINDS = ("json_schema", "regex", "choices")  # The names of their options.


class Constraint(NamedTuple):
    kind: Literal["json_schema", "regex", "choices"]
    source: str | tuple[str, ...]

    @property
    def literals(self) -> tuple[str, ...]:
        """Texts that the user has listed, each of which the model must be able to write."""
        if isinstance(self.source, tuple):
            return self.source
        return schemas.narrowed(self.source).literals if self.kind == "json_schema" else ()
