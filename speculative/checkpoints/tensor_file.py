"""Maps the tensors of a safetensors file. The library would copy each, which slows start-up."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from speculative.checkpoints.hub import damaged

FLOAT_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int

    def read(self, transposed: bool, index: tuple[slice, ...] = ()) -> np.ndarray:
        """As float32. Each tensor has its own mapping, which ends with the array."""
        mapped = np.memmap(self.file, FLOAT_TYPES[self.dtype], "r", self.offset, self.shape)
        part = (mapped.T if transposed else mapped)[index]
        return np.require(part, np.float32, ["ALIGNED", "ENSUREARRAY"])


def list_tensors(path: Path) -> list[Tensor]:
    try:
        # Opening checks the header against the size of the file.
        with safetensors.safe_open(path, "numpy") as checked, path.open("rb") as file:
            names = checked.keys()
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from error
    entries = ((name, header[name]) for name in names)
    return [
        Tensor(path, name, tuple(entry["shape"]), entry["dtype"], data + entry["data_offsets"][0])
        for name, entry in entries
    ]
