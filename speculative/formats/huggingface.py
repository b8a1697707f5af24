"""The weights of a Hugging Face model, read without transformers."""

import hashlib
import pickle
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import xxhash
from packaging.version import Version

from speculative.errors import Error, require_extra
from speculative.formats import safetensors_file
from speculative.formats.hub import ModelFiles, damaged, read_json
from speculative.formats.tensors import Tensor, in_memory

# In order of preference. An index lists the shards of a large model.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SAFE_TORCH = "2.10"  # Before it, a file can run code despite `weights_only`: CVE-2026-24747.


class WeightFiles:
    """The first of `filenames` that a model has, or the shards that this index lists."""

    def __init__(self, files: ModelFiles, filenames: tuple[str, ...]) -> None:
        self._files = files
        self._filenames = filenames

    def fetch(self) -> list[Path]:
        """The files' paths, after downloading any that are not cached."""
        files = self._files
        if (path := self._find()) is None:
            raise Error(
                f"{files.name} has no weights in {self._filenames[0]}; save it with "
                "save_pretrained, or name another model."
            )
        paths = []
        for filename in _shards(path):
            if Path(filename).name != filename or not (
                shard := files.find(filename, required=True)
            ):
                raise Error(f"{files.name} lacks the shard {filename}; download or copy it again.")
            paths.append(shard)
        return paths

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path in self.fetch():
            if path.suffix == ".safetensors":
                tensors |= safetensors_file.read_header(path)[0]
            else:
                tensors |= _read_pickled(path)
        return tensors

    def integers(self, name: str) -> np.ndarray | None:
        """Reads a small integer tensor under any prefix. None if it is absent or holds floats."""
        for path in self.fetch():
            is_safe = path.suffix == ".safetensors"
            stored = safetensors_file.read_header(path)[0] if is_safe else _load_pickled(path)
            for key in (key for key in stored if key.rpartition(".")[2] == name):
                if is_safe and stored[key].dtype in ("I32", "I64"):
                    with safetensors.safe_open(path, "numpy") as file:
                        return file.get_tensor(key)
                if str(getattr(stored[key], "dtype", "")) in ("torch.int32", "torch.int64"):
                    return np.array(stored[key].tolist())  # type: ignore[union-attr]
        return None

    def fingerprint(self) -> str:
        """The hub's commit, or a digest of the bytes of a folder's files."""
        return self._files.revision or " ".join(map(_digest, self.fetch()))

    def stamp(self) -> str:
        """Detects an edit in the hub's cache, which does not change the commit."""
        found = [path.stat() for path in self.fetch()] if self._files.revision else []
        return " ".join(f"{status.st_size} {status.st_ctime_ns}" for status in found)

    def _find(self) -> Path | None:
        files = self._files
        safe = [filename for filename in self._filenames if ".safetensors" in filename]
        if path := files.find_local(*self._filenames) or files.find(*safe, required=True):
            return path
        if files.revision:  # This is checked before gigabytes are downloaded.
            _require_torch(f"{files.name} has no {safe[0]}, and a .bin file")
        return files.find(*(name for name in self._filenames if name not in safe), required=True)


def _shards(path: Path) -> list[str]:
    if path.suffix != ".json":
        return [path.name]
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise damaged(path, ValueError("it has no weight_map"))
    return sorted(set(map(str, weight_map.values())))


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
    except OSError as error:
        raise damaged(path, error) from error


def _require_torch(purpose: str) -> None:
    require_extra("torch", purpose, "torch")
    if Version(installed := metadata.version("torch")) < Version(_SAFE_TORCH):
        raise Error(
            f"{purpose} needs torch {_SAFE_TORCH} or later, since {installed} can be made to run "
            "code from such a file; upgrade torch, or use a model in safetensors."
        )


def _load_pickled(path: Path) -> dict[str, Any]:
    """A .bin file's content. No code in it is run. Only PyTorch's zip format is mapped."""
    _require_torch(f"Reading {path}")
    import torch

    try:
        stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return dict(stored.items())
    except pickle.UnpicklingError as error:
        raise Error(
            f"{path} is damaged, or holds objects that could run code; save only the weights, "
            "with transformers' save_pretrained."
        ) from error
    except Exception as error:  # Damaged bytes may fail anywhere in torch.
        raise damaged(path, error) from error


def _read_pickled(path: Path) -> dict[str, Tensor]:
    """A .bin file's float tensors."""
    stored = _load_pickled(path)
    import torch

    tensors: dict[str, Tensor] = {}
    for name, value in stored.items():
        dtype = value.dtype if isinstance(value, torch.Tensor) else None
        if dtype == torch.bfloat16:  # NumPy has no bfloat16.
            bits = value.detach().view(torch.int16).numpy()
            tensors[name] = in_memory(bits.view(ml_dtypes.bfloat16))
        elif dtype in (torch.float16, torch.float32, torch.float64):
            tensors[name] = in_memory(value.detach().numpy())
    return tensors
