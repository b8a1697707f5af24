"""CTranslate2, from a model that is converted once and kept."""

import hashlib
import json
import os
from pathlib import Path

import ctranslate2

from bench.engines import Engine, Rows


def _converted(target: str, compute_type: str) -> Path:
    name = hashlib.sha256(f"{target} {compute_type} {ctranslate2.__version__}".encode()).hexdigest()
    folder = Path(os.environ["BENCHMARK_CACHE"], name[:16])
    if not folder.is_dir():
        partial = folder.with_suffix(".partial")
        converter = ctranslate2.converters.TransformersConverter(target)
        converter.convert(str(partial), quantization=compute_type, force=True)
        partial.rename(folder)
    return folder


class Runner(Engine):
    packages = ("ctranslate2",)

    def __init__(self, target: str, compute_type: str) -> None:
        folder = _converted(target, compute_type)
        threads = int(os.environ["OMP_NUM_THREADS"])
        self._translator = ctranslate2.Translator(
            str(folder), compute_type=compute_type, intra_threads=threads
        )
        self._pieces = json.loads((folder / "shared_vocabulary.json").read_text("utf-8"))
        self._ids = {piece: token for token, piece in enumerate(self._pieces)}
        # BART's generation config forces this first token.
        self._forced = ["<s>"] if self._pieces[0] == "<s>" else []

    def generate(self, inputs: Rows, limit: int) -> Rows:
        option = self.options.get
        results = self._translator.translate_batch(
            [[self._pieces[token] for token in ids] for ids in inputs],
            target_prefix=[self._forced] * len(inputs) if self._forced else None,
            beam_size=option("num_beams", 1), max_batch_size=option("batch_size", 1),
            length_penalty=option("length_penalty", 1.0),
            no_repeat_ngram_size=option("no_repeat_ngram_size", 0),
            min_decoding_length=option("min_new_tokens", 0), max_decoding_length=limit,
            return_end_token=True,
        )  # fmt: skip
        return [[self._ids[piece] for piece in result.hypotheses[0]] for result in results]
