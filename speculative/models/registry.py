"""The model families. A new one is a file beside this, and its class in `FAMILIES`."""

import dataclasses
import re

from speculative.formats.hub import Json
from speculative.models.bart import BartConfig
from speculative.models.config import ModelConfig, SpecialTokens
from speculative.models.config_json import ConfigJson
from speculative.models.gemma import GemmaConfig
from speculative.models.gpt2 import Gpt2Config
from speculative.models.llama import LlamaConfig
from speculative.models.t5 import T5Config
from speculative.models.t5gemma import T5GemmaConfig

FAMILIES: tuple[type[ModelConfig], ...] = (
    T5Config, T5GemmaConfig, BartConfig, Gpt2Config, LlamaConfig, GemmaConfig,
)  # fmt: skip

# transformers' classes that share a family's model_type but do not generate text.
_OTHER_HEAD = re.compile(r"For(?!ConditionalGeneration|CausalLM)[A-Z]|EncoderModel")
# Keys of config.json that tell why a model is of no family here.
_UNSUPPORTED_PARTS = {
    "experts": "experts",
    "audio": "audio|mel_bins",
    "images": "vision|image_size",
}


def with_model_type(stored: Json) -> Json:
    """Some configs name only their class, such as UMT5ForConditionalGeneration."""
    classes = stored.get("architectures")
    if stored.get("model_type") or not (isinstance(classes, list) and classes):
        return stored
    return stored | {"model_type": re.split("For|LMHead|WithLMHead", str(classes[0]))[0].lower()}


def read_config(stored: Json, generation: Json | None = None) -> ModelConfig:
    """From config.json and generation_config.json. Raises ValueError if it cannot be followed."""
    settings = ConfigJson(with_model_type(stored))
    by_type = {model_type: family for family in FAMILIES for model_type in family.model_types}
    try:
        family = settings.choice("model_type", by_type)
    except ValueError as error:
        parts = [
            part for part, key in _UNSUPPORTED_PARTS.items() if re.search(key, " ".join(stored))
        ]
        if parts:
            raise ValueError(f"{error}, and {' and '.join(parts)} are not supported") from error
        raise
    for architecture in map(str, settings.get("architectures", list, [])):
        if _OTHER_HEAD.search(architecture):
            raise ValueError(f"it is a {architecture}, which does not generate text")
    settings.require(quantization_config=None)
    if settings.get("pruned_heads", dict, {}):
        settings.require(pruned_heads=None)
    config = family.from_huggingface(settings)
    tokens = stored | (generation or {})
    # An old BART's key, which transformers reads only from a model's config or a copy of one.
    origin = stored if generation is None else generation
    is_from_model_config = generation is None or generation.get("_from_model_config")
    if is_from_model_config and origin.get("force_bos_token_to_be_generated"):
        tokens["forced_bos_token_id"] = origin.get("bos_token_id")
    special = _read_special_tokens(tokens, config.special, config.vocab_size, config.has_encoder)
    return dataclasses.replace(config, special=special)


def _read_special_tokens(
    values: Json, usual: SpecialTokens, vocab_size: int, has_encoder: bool
) -> SpecialTokens:
    """From transformers' settings, with the family's `usual` tokens for those that are absent."""
    settings = ConfigJson(values)

    def single(key: str) -> int | None:
        ids = settings.token_ids(key)
        if len(ids) > 1 or (ids and ids[0] >= vocab_size):
            raise ValueError(f"{settings.invalid(key)}, not one id of its vocabulary")
        return ids[0] if ids else None

    stop = settings.token_ids("eos_token_id") if "eos_token_id" in values else usual.stop
    if has_encoder:
        start = single(
            "decoder_start_token_id" if "decoder_start_token_id" in settings else "bos_token_id"
        )
    else:
        start = next(iter(settings.token_ids("bos_token_id") + stop), None)
    forced = single("forced_bos_token_id"), single("forced_eos_token_id")
    return SpecialTokens(stop, usual.start if start is None else start, *forced)
