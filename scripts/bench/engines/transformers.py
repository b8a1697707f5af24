"""The transformers library on PyTorch, in float32: plain, or with assisted generation."""

from typing import Any

import torch
import transformers

from bench.engines import Engine, Rows, through_eos

_ROOM = 8192  # New tokens.
_OF_BEAMS = ("num_beams", "length_penalty", "early_stopping")


def _load(name: str) -> Any:
    has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.float32)


class Runner(Engine):
    packages = ("transformers", "torch")

    def __init__(self, target: str, draft: str | None = None) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._model = _load(target)
        self._assistant = _load(draft) if draft else None

    @torch.inference_mode()
    def warm_up(self, inputs: Rows, limit: int) -> None:
        # Its weights are mapped from the file, and may have been paged out while it waited.
        for model in filter(None, (self._model, self._assistant)):
            for weights in model.parameters():
                weights.sum()

    @torch.inference_mode()
    def generate(self, inputs: Rows, limit: int) -> Rows:
        options = {"assistant_model": self._assistant, "do_sample": False, "num_beams": 1}
        options |= {name: self.options[name] for name in _OF_BEAMS if name in self.options}
        outputs = []
        for ids in inputs:
            (output,) = self._model.generate(torch.tensor([ids]), max_new_tokens=limit, **options)
            outputs.append(
                output[1 if self._model.config.is_encoder_decoder else len(ids) :].tolist()
            )
        return outputs

    @torch.inference_mode()
    def with_settings(self, inputs: Rows, **settings: Any) -> list[dict[str, list]]:
        """Each returned sequence's tokens, and their log-probabilities before any processor."""
        settings["bad_words_ids"] = settings.pop("bad_words", None)
        has_encoder = self._model.config.is_encoder_decoder
        found = []
        for ids in inputs:
            given = torch.tensor([ids])
            first = 1 if has_encoder else len(ids)
            for output in self._model.generate(given, do_sample=False, **settings):
                tokens = through_eos(output[first:].tolist(), self._model.config.eos_token_id)
                read = output[None, : first + len(tokens) - 1]
                passed = (
                    self._model(given, decoder_input_ids=read) if has_encoder else self._model(read)
                )
                logprobs = passed.logits[0, first - 1 :].log_softmax(-1)[range(len(tokens)), tokens]
                found.append({"tokens": tokens, "logprobs": logprobs.tolist()})
        return found

    @torch.inference_mode()
    def by_default(self, inputs: list[Any]) -> list[dict[str, Any]]:
        """For texts or conversations. Only its fallback limit of 20 tokens is lifted."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self._model.name_or_path)
        saved = self._model.generation_config
        found = []
        room = {} if saved.max_length or saved.max_new_tokens else {"max_new_tokens": _ROOM}
        for given in inputs:
            if isinstance(given, str):
                ids = tokenizer(given)["input_ids"]
            else:
                ids = tokenizer.apply_chat_template(given, add_generation_prompt=True)["input_ids"]
            (output,) = self._model.generate(torch.tensor([ids]), **room)
            first = 1 if self._model.config.is_encoder_decoder else len(ids)
            found.append({"input_tokens": len(ids), "tokens": output[first:].tolist()})
        return found
