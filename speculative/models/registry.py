"""The model families. A new one is a file beside this, and its class in `FAMILIES`."""

import dataclasses
import re

from speculative.checkpoints.hub import Json
from speculative.models.family import Config
from speculative.models.gpt2 import Gpt2Config
from speculative.models.llama import LlamaConfig
from speculative.models.settings import Settings
from speculative.models.special import read_special_tokens
from speculative.models.t5 import T5Config

FAMILIES: tuple[type[Config], ...] = (T5Config, Gpt2Config, LlamaConfig)

# transformers' classes that share a family's model_type but do not generate text.
_OTHER_HEAD = re.compile(r"For(?!ConditionalGeneration|CausalLM)[A-Z]|EncoderModel")


def with_model_type(stored: Json) -> Json:
    """Some configs name only their class, such as UMT5ForConditionalGeneration."""
    classes = stored.get("architectures")
    if stored.get("model_type") or not (isinstance(classes, list) and classes):
        return stored
    return stored | {"model_type": re.split("For|LMHead|WithLMHead", str(classes[0]))[0].lower()}


def read_config(stored: Json, generation: Json | None = None) -> Config:
    """From config.json and generation_config.json. Raises ValueError if it cannot be followed."""
    settings = Settings(with_model_type(stored))
    by_type = {model_type: family for family in FAMILIES for model_type in family.model_types}
    family = settings.choice("model_type", by_type)
    for architecture in map(str, settings.get("architectures", list, [])):
        if _OTHER_HEAD.search(architecture):
            raise ValueError(f"it is a {architecture}, which does not generate text")
    settings.require(quantization_config=None)
    if settings.get("pruned_heads", dict, {}):
        settings.require(pruned_heads=None)
    config = family.from_huggingface(settings)
    tokens = stored | (generation or {})
    special = read_special_tokens(tokens, config.special, config.vocab_size, config.has_encoder)
    return dataclasses.replace(config, special=special)
