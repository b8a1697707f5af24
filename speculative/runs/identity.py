"""The settings that a resumed run or job must repeat."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from speculative.options import LoadOptions, Options
from speculative.runs.replay import is_literal

if TYPE_CHECKING:
    from speculative.loading.target import Target

LOAD_DEFAULTS = {"target": None, "draft": "auto"} | dataclasses.asdict(LoadOptions())
_CHECKPOINT_LENGTHS = ("max_length", "min_length")  # Only a generation config sets these.


def open_pinned(
    load: dict[str, Any], revision_of: Callable[[str], str | None]
) -> tuple["Target", dict[str, Any]]:
    """Opens the target of a resumable run, and also returns all of `load`'s keywords.

    Their names and the revision are pinned, so that they mean the same when the run resumes.
    """
    from speculative.drafters.registry import pinned_draft
    from speculative.kernels import default_dtype
    from speculative.loading.names import pinned
    from speculative.loading.target import Target

    load = LOAD_DEFAULTS | load
    load |= {name: pinned(load[name]) for name in ("target", "vocabulary")}
    draft = load["draft"]
    load["draft"] = [*map(pinned_draft, draft)] if isinstance(draft, list) else pinned_draft(draft)
    load["dtype"] = load["dtype"] or default_dtype()  # A run may resume on other hardware.
    revision = load["revision"] or revision_of(load["target"])
    target = Target.open(load["target"], LoadOptions.among(load | {"revision": revision}))
    return target, load | {"revision": target.checkpoint.revision}


def run_identity(
    load: dict[str, Any], options: Options, describe: Callable[[object], list[str]]
) -> dict[str, Any]:
    """The settings as plain values. `describe` converts a user's own object to one."""
    values = load | options.keywords
    del values["revision"]  # The target's fingerprint holds the revision.
    values |= {name: getattr(options.inherited, name) or None for name in _CHECKPOINT_LENGTHS}

    def plain(value: object) -> object:
        """A drafter that is a NamedTuple of plain values is recorded as those."""
        parts = [*value] if isinstance(value, tuple) else value
        return parts if is_literal(parts) else describe(value)

    if isinstance(drafts := values["draft"], list):
        values["draft"] = [*map(plain, drafts)]
    return {name: plain(value) for name, value in values.items()}
