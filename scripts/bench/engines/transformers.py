"""The transformers library on PyTorch, in float32: plain, or with assisted generation."""

from typing import Any

import torch
import transformers

from bench.engines import LENGTH_PENALTY, Engine, Rows, through_eos


def _load(name: str) -> Any:
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)


class Runner(Engine):
    packages = ("transformers", "torch")

    def __init__(self, target: str, draft: str | None = None) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._model, self._assistant = _load(target), _load(draft) if draft else None

    @torch.inference_mode()
    def warm_up(self, inputs: Rows, limit: int) -> None:
        # Its weights are mapped from the file, and may have been paged out while it waited.
        for model in filter(None, (self._model, self._assistant)):
            for weights in model.parameters():
                weights.sum()

    @torch.inference_mode()
    def generate(self, inputs: Rows, limit: int) -> Rows:
        options = {"assistant_model": self._assistant, "do_sample": False, "num_beams": 1}
        if "num_beams" in self.options:
            options |= {"num_beams": self.options["num_beams"], "length_penalty": LENGTH_PENALTY}
        outputs = (
            self._model.generate(torch.tensor([ids]), max_new_tokens=limit, **options)
            for ids in inputs
        )
        return [through_eos(output[0, 1:].tolist()) for output in outputs]
