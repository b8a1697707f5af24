"""Identifies a run's models, software and hardware."""

import hashlib
import os
import platform
from collections.abc import Collection, Sequence
from importlib import metadata

import jax

import speculative
from speculative.drafters.config import DraftConfig
from speculative.generator import Generator
from speculative.hardware import host
from speculative.loading.checkpoint import Checkpoint
from speculative.runs.object_digests import digests, own_modules
from speculative.runs.resuming import Fingerprints, Json
from speculative.text import Tokenizer

_PACKAGES = ("jax", "jaxlib", "flax", "transformers", "sacrebleu", "rouge-score")


def of_model(name: str, model: Checkpoint, tokenizer: Tokenizer | None) -> Fingerprints:
    return {name: model.fingerprints(tokenizer)}


def of_drafts(drafts: Sequence[DraftConfig] | None) -> Fingerprints:
    return {name: parts for draft in drafts or () for name, parts in draft.fingerprints().items()}


def of_objects(settings: Json, without: Collection[str] = ()) -> Fingerprints:
    """Fingerprints the user's own drafters, verifier and processors, which gin only names."""
    return {label: digests(value) for label, value in _own_objects(settings, without).items()}


def code_of(settings: Json) -> dict[str, str | None]:
    """The file of each module that the user's own objects use."""
    modules = own_modules(list(_own_objects(settings).values()))
    return {name: str(path) if path else None for name, path in modules.items()}


def _own_objects(settings: Json, without: Collection[str] = ()) -> Json:
    names = [name for name in ("draft", "verifier", "processors") if name not in without]
    values = {name: settings.get(name) for name in names}
    if isinstance(values.get("draft"), list):
        values |= {f"draft {n}": draft for n, draft in enumerate(values.pop("draft") or (), 1)}
    return {
        f"your {name}": value
        for name, value in values.items()
        if value not in (None, ()) and not isinstance(value, str | os.PathLike)
    }


def of_template(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(ascii(tokenizer.chat_template).encode()).hexdigest()


def versions() -> dict[str, str]:
    ours = {"speculative": speculative.__version__, "python": platform.python_version()}
    return ours | {name: metadata.version(name) for name in _PACKAGES}


def device_name() -> str:
    if jax.default_backend() == "cpu":
        return f"{host.thread_count()} threads of {host.cpu_name()}"
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"


def hardware(generator: Generator) -> Json:
    backend = generator.target.backend
    return {
        "device": device_name(),
        "processes": jax.process_count(),
        "mesh": dict(backend.partitioner.mesh.shape) if backend.partitioner else None,
        "kernels": backend.name,
        "dtype": backend.dtype,
    }
