"""What run folders and output files share: the checks that stored work belongs to this command.

With several processes, only process 0 reads or writes stored work. A parameter `flag` is the flag
that named the folder or the file, for error messages.
"""

import functools
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import pydantic

from speculative.errors import Error, excerpt
from speculative.io.inputs.records import INPUT_VERSION

T = TypeVar("T")
Json = dict[str, Any]  # A JSON object.
Fingerprints = dict[str, dict[str, str | None]]  # By model, then by part, such as "weights".

# Stored numbers are bounded, so that their sums and ratios stay finite.
Count = Annotated[pydantic.StrictInt, pydantic.Field(ge=0, lt=10**12)]
NonNegative = Annotated[pydantic.StrictFloat, pydantic.Field(ge=0, lt=1e12)]
Positive = Annotated[pydantic.StrictFloat, pydantic.Field(gt=1e-12, lt=1e12)]

_adapter = functools.lru_cache(pydantic.TypeAdapter)  # Making one takes longer than using it.


class Manifest(pydantic.BaseModel):
    settings: Json
    models: dict[str, Json] = {}
    draft: str = ""


def revision_of(manifest: Json, model: str) -> str | None:
    """The hub commit that a run began with, which it keeps when the hub gets a newer one."""
    return manifest.get("models", {}).get(model, {}).get("revision")


def input_version(manifest: Json) -> int:
    """Resumed work reads its inputs by the rules that it began with."""
    version = manifest["settings"].get("input_version") if manifest else INPUT_VERSION
    return 1 if version is None else INPUT_VERSION


def input_setting(version: int) -> Json:
    """The setting that records the input version. Version 1 had no such setting."""
    return {"input_version": version} if version > 1 else {}


def kept_defaults(manifest: Json) -> Json:
    """Resumed work keeps its beam search. Work that recorded none used T5X's."""
    return {"beam_search": manifest["settings"].get("beam_search", "t5x")} if manifest else {}


def require_settings(
    place: object, stored: Json, settings: Json, defaults: Json, flag: str = "output_dir"
) -> None:
    """Refuses settings that differ from the stored ones.

    A setting that the stored work predates must have its value in `defaults`, or None if it has
    none there.
    """
    settings, defaults = json.loads(json.dumps([settings, defaults]))
    earlier = {name: defaults.get(name) for name in settings} | stored
    for name, before in earlier.items():
        if settings.get(name) != before:
            raise Error(
                f"{place} holds a run whose {name} is {excerpt(before)}, not "
                f"{excerpt(settings.get(name))}; repeat that setting, or name another {flag}."
            )


def require_models(
    place: object, stored: Fingerprints, models: Fingerprints, flag: str = "output_dir"
) -> None:
    for name, now in models.items():
        for part, before in stored.get(name, {}).items():
            if now.get(part) != before:
                raise Error(
                    f"The {part} of {name} changed after the run in {place} began ({before} then, "
                    f"{now.get(part)} now); restore the model, or name another {flag}."
                )


def parse(where: str, content: bytes, schema: Any, flag: str = "output_dir") -> Json:
    try:
        return validate(where, json.loads(content), schema, flag)
    except (ValueError, RecursionError) as error:
        raise damaged(where, flag=flag) from error


def validate(where: str, value: T, schema: Any, flag: str = "output_dir") -> T:
    """Returns a stored value unchanged, if it has the pydantic type `schema`."""
    try:
        _adapter(schema).validate_python(value)
    except pydantic.ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise damaged(where, f" at {excerpt(field)}" if field else "", flag) from error
    return value


def damaged(where: str, detail: str = "", flag: str = "output_dir") -> Error:
    return Error(f"{where} is damaged{detail}; mend it, or name another {flag}.")


def is_writer() -> bool:
    return not _is_distributed() or sys.modules["jax"].process_index() == 0


def in_writer(work: Callable[[], T]) -> T:
    """Calls `work` in process 0, and gives every process its result, as JSON, or its error."""
    if not _is_distributed():
        return work()
    from speculative.kernels.partitioning import from_first_host

    try:
        message = json.dumps({"value": work() if is_writer() else None})
    except Error as error:
        message = json.dumps({"error": str(error)})
    received = json.loads(from_first_host(message))
    if "error" in received:
        raise Error(received["error"])
    return received["value"]


def _is_distributed() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
