"""What the student learns from, and its files. Only a few files are in memory at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy

from speculative.io.storage import Folder
from speculative.loading.export import to_safetensors
from speculative.runs import resuming

_MIXED_FILES = 4
_STATES = ("states", "encoded")  # In bfloat16, which NumPy's safetensors cannot read back.


class Example(NamedTuple):
    source: np.ndarray  # Empty without an encoder.
    text: np.ndarray  # What the decoder reads: the prefix, then all but the last of the output.
    # For each token of the output: the target's likeliest ids, best first, and their probabilities.
    ids: np.ndarray
    probabilities: np.ndarray
    # For a head: [text, states, embed] and [source, embed]. For a sibling the last axis is empty.
    states: np.ndarray
    encoded: np.ndarray

    @property
    def start(self) -> int:
        """The position in the text whose logits gave the first token of the output."""
        return len(self.text) - len(self.ids)


class ExampleFiles:
    """Numbered files, each with the training and the held-out examples of one window of inputs."""

    def __init__(self, folder: Folder, count: int) -> None:
        self._folder = folder
        self.count = count

    def add(self, training: Sequence[Example], held_out: Sequence[Example]) -> int:
        """Gives the bytes written."""
        arrays = {
            f"{split}/{number}/{field}": array.view(np.uint16) if field in _STATES else array
            for split, examples in (("training", training), ("held_out", held_out))
            for number, example in enumerate(examples)
            for field, array in example._asdict().items()
        }
        self._folder.write(_name(self.count), content := to_safetensors(arrays))
        self.count += 1
        return len(content)

    def read(self, number: int, split: str = "training") -> list[Example]:
        def field(file: safetensors.safe_open, example: int, name: str) -> np.ndarray:
            array = file.get_tensor(f"{split}/{example}/{name}")
            return array.view(ml_dtypes.bfloat16) if name in _STATES else array

        path = f"{self._folder}/{_name(number)}"
        try:
            with safetensors.safe_open(path, "numpy") as file:
                count = sum(key.startswith(split) for key in file.keys()) // len(Example._fields)  # noqa: SIM118
                return [
                    Example(*(field(file, i, f) for f in Example._fields)) for i in range(count)
                ]
        except (OSError, safetensors.SafetensorError) as error:
            raise resuming.damaged(path) from error

    def every(self, split: str = "training") -> Iterator[Example]:
        for number in range(self.count):
            yield from self.read(number, split)

    def shuffled(self, seed: int) -> Iterator[Example]:
        """The training examples without end, from a few files at a time."""
        rng = np.random.default_rng(seed)
        while True:
            for numbers in np.array_split(
                rng.permutation(self.count), -(-self.count // _MIXED_FILES)
            ):
                examples = [example for number in numbers for example in self.read(number)]
                rng.shuffle(examples)  # type: ignore[arg-type]
                while examples:
                    yield examples.pop()


def _name(number: int) -> str:
    return f"examples-{number:05}.safetensors"
