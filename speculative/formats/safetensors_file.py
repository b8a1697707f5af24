"""Memory-maps the tensors of a safetensors file. The library would copy them, which is slower."""

import dataclasses
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from speculative.errors import Error
from speculative.formats.hub import damaged
from speculative.formats.tensors import Index

_FLOAT_TYPES: dict[str, type] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}
_LENGTH_BYTES = 8  # A file opens with the length of its header.


@dataclasses.dataclass(frozen=True)
class MappedTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int

    def read(self, index: Index = ()) -> np.ndarray:
        """Each read has its own mapping, which is closed when the array is freed."""
        if self.dtype not in _FLOAT_TYPES:
            raise Error(
                f"{self.name} in {self.file} is {self.dtype}; use a checkpoint whose weights are "
                "float32, bfloat16 or float16."
            )
        mapped: np.ndarray = np.memmap(
            self.file, _FLOAT_TYPES[self.dtype], "r", self.offset, self.shape
        )
        return np.require(mapped[index], requirements=["ALIGNED", "ENSUREARRAY"])


def read_header(path: Path) -> tuple[dict[str, MappedTensor], dict[str, str]]:
    """The tensors, and the file's metadata. safetensors does not tell a tensor's offset."""
    try:
        # Opening checks the header against the size of the file.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            data = file.tell()
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from error
    metadata = header.pop("__metadata__", {})
    tensors = {
        name: MappedTensor(
            path, name, tuple(entry["shape"]), entry["dtype"], data + entry["data_offsets"][0]
        )
        for name, entry in header.items()
    }
    return tensors, metadata
