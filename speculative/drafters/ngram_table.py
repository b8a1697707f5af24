"""N-gram counts and their file, whose format docs/drafters.md sets out."""

import collections
import dataclasses
import io
import itertools
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from speculative.errors import Error, first_line
from speculative.io.storage import write_file

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class NgramTable:
    unigrams: np.ndarray  # [vocab] counts.
    pairs: np.ndarray  # [pairs, 2] ids, sorted; none in a unigram table.
    pair_counts: np.ndarray
    vocabulary: str  # The tokenizer's fingerprint.

    @classmethod
    def count(
        cls,
        texts: Iterable[Sequence[int]],
        order: int,
        vocab_size: int,
        vocabulary: str,
        start: Sequence[int] = (),
    ) -> Self:
        """Counts `texts`, each taken to follow the `start` token if the model has one."""
        unigrams = np.zeros(vocab_size, np.int64)
        pairs: collections.Counter[tuple[int, int]] = collections.Counter()
        for tokens in texts:
            np.add.at(unigrams, np.asarray(tokens, int), 1)
            if order == 2:
                pairs.update(itertools.pairwise([*start, *tokens]))
        if not unigrams.any():
            raise Error("There is no text to count; give input a file with at least one line.")
        ordered = sorted(pairs)
        counts = np.array([pairs[pair] for pair in ordered], np.int64)
        return cls(unigrams, np.array(ordered, np.int32).reshape(-1, 2), counts, vocabulary)

    def save(self, path: Path) -> None:
        np.savez_compressed(content := io.BytesIO(), version=FORMAT_VERSION, **vars(self))
        write_file(path, content.getvalue())

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            if not zipfile.is_zipfile(path):
                raise ValueError("it is not an .npz archive")
            with np.load(path, allow_pickle=False) as file:
                if (version := int(file["version"])) != FORMAT_VERSION:
                    raise Error(
                        f"{path} has n-gram format {version}, and this release reads format "
                        f"{FORMAT_VERSION}; upgrade speculative."
                    )
                arrays = file["unigrams"], file["pairs"], file["pair_counts"]
                table = cls(*arrays, vocabulary=str(file["vocabulary"]))
            table._check()
        except Error:
            raise
        except Exception as error:  # NumPy and zipfile raise a dozen kinds for a damaged file.
            raise Error(
                f"{path} is not an n-gram table ({first_line(error)}); "
                "make one with `speculative ngram`."
            ) from error
        return table

    def _check(self) -> None:
        for array in (self.unigrams, self.pairs, self.pair_counts):
            if array.dtype.kind not in "iu" or np.any(array < 0):
                raise ValueError("its ids and counts are not whole numbers from 0")
        shaped = self.unigrams.ndim == 1 and self.pairs.shape == (len(self.pair_counts), 2)
        if not shaped or not self.unigrams.any() or np.any(self.pairs >= len(self.unigrams)):
            raise ValueError("its arrays do not fit together")
