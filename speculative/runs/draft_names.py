"""Names the drafts that a command compares, so that its tables tell the user's objects apart."""

import collections
import os
from collections.abc import Sequence

from speculative.drafters.external import ExternalDraftConfig
from speculative.drafters.registry import Draft


def with_names(drafts: Sequence[Draft]) -> list[str | ExternalDraftConfig]:
    """Names each object by its `name`, or else its class. A repeated name gets a number."""
    names = {draft for draft in drafts if isinstance(draft, str)}
    taken = collections.Counter({"auto", "none", "self", *names})

    def named(draft: Draft) -> str | ExternalDraftConfig:
        if draft is None or isinstance(draft, str | os.PathLike):
            return "none" if draft is None else os.fspath(draft)
        config = ExternalDraftConfig(draft)  # type: ignore[arg-type]
        own = getattr(draft, "name", None)
        name = own if own and isinstance(own, str) else config.name
        taken[name] += 1
        config.name = name if taken[name] == 1 else f"{name} ({taken[name]})"
        return config

    return [*map(named, drafts)]
