"""The weights of a Hugging Face model, read without transformers."""

import hashlib
from pathlib import Path

import xxhash

from speculative.checkpoints import safetensors_file, torch_file
from speculative.checkpoints.hub import ModelFiles, damaged, read_json
from speculative.checkpoints.tensors import Tensor
from speculative.errors import Error, require_extra

# In order of preference. An index lists the shards of a large model.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class WeightFiles:
    """The first of `filenames` that a model has, or the shards that it lists."""

    def __init__(self, files: ModelFiles, filenames: tuple[str, ...]) -> None:
        self._files, self._filenames = files, filenames

    def fetch(self) -> list[Path]:
        """Their paths, after downloading them if need be."""
        files = self._files
        if (path := self._find()) is None:
            raise Error(
                f"{files.name} has no weights in {self._filenames[0]}; save it with "
                "save_pretrained, or name another model."
            )
        paths = []
        for filename in _shards(path):
            if Path(filename).name != filename or not (shard := files.find(filename, needed=True)):
                raise Error(f"{files.name} lacks the shard {filename}; download or copy it again.")
            paths.append(shard)
        return paths

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path in self.fetch():
            reader = safetensors_file if path.suffix == ".safetensors" else torch_file
            tensors |= reader.list_tensors(path)
        return tensors

    def fingerprint(self) -> str:
        """The hub's commit, or a digest of the bytes of a folder's files."""
        return self._files.revision or " ".join(map(_digest, self.fetch()))

    def stamp(self) -> str:
        """Changes with an edit to the hub's cache too, which leaves the commit as it is."""
        found = [path.stat() for path in self.fetch()] if self._files.revision else []
        return " ".join(f"{status.st_size} {status.st_ctime_ns}" for status in found)

    def _find(self) -> Path | None:
        files = self._files
        safe = [filename for filename in self._filenames if ".safetensors" in filename]
        if path := files.find_local(*self._filenames) or files.find(*safe, needed=True):
            return path
        if not files.is_folder:  # Before gigabytes are downloaded.
            require_extra("torch", f"{files.name} has no {safe[0]}, and a .bin file", "torch")
        return files.find(*(name for name in self._filenames if name not in safe), needed=True)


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
