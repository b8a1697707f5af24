"""Identifies a run's models, software and hardware."""

import hashlib
import os
import platform
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

import jax

import speculative
from speculative.generator import Generator
from speculative.hardware import host
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.distilled import DraftManifest
from speculative.loading.names import open_checkpoint
from speculative.runs.object_digests import digests
from speculative.runs.resuming import Fingerprints, Json
from speculative.text import Tokenizer

_DRAFTS_WITHOUT_FILES = ("auto", "none", "copy", "random", "self")
_PACKAGES = ("jax", "jaxlib", "flax", "transformers", "sacrebleu", "rouge-score")


def of_model(name: str, model: Checkpoint, tokenizer: Tokenizer | None) -> Fingerprints:
    vocabulary = tokenizer.fingerprint if tokenizer else None
    return {
        name: {"revision": model.revision, "weights": model.fingerprint(), "tokenizer": vocabulary}
    }


def of_draft(draft: str, target: str) -> Fingerprints:
    """The models and n-gram tables that a draft's name refers to, other than the target."""
    name = draft.removesuffix("+copy")
    path = os.path.expanduser(name)
    if name in (*_DRAFTS_WITHOUT_FILES, target):
        return {}
    if "," in name and not os.path.exists(path):
        return {
            k: v for level in name.split(",") for k, v in of_draft(level.strip(), target).items()
        }
    if os.path.isfile(path):
        return {name: {"counts": hashlib.sha256(Path(path).read_bytes()).hexdigest()}}
    if manifest := DraftManifest.read(name):
        return {name: {"draft": hashlib.sha256(manifest.to_json().encode()).hexdigest()}}
    model = open_checkpoint(name)
    return of_model(name, model, model.tokenizer)


def of_objects(settings: Json, without: Collection[str] = ()) -> Fingerprints:
    """The user's own drafter, verifier and processors, which gin's lines only name."""
    return {
        f"your {name}": digests(value)
        for name in ("draft", "verifier", "processors")
        if name not in without
        and (value := settings[name]) not in (None, ())
        and not isinstance(value, str | os.PathLike)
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
