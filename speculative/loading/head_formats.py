"""Recognizes a published draft head by its config.json, in each publisher's format."""

import re
from typing import NamedTuple

from speculative.errors import Error, excerpt
from speculative.formats.hub import Json, ModelFiles
from speculative.models.config_json import ConfigJson

EAGLE3, DFLASH, DSPARK = "EAGLE-3", "DFlash", "DSpark"

# The first pattern that a config's marks match names its kind. A variant comes before its base.
_KINDS = {
    "DFlash2": "dflash2|conv_kernel_size|selector_rank",
    "DSpine": "dspine|selected_prefix_code_bridge",
    "Domino": "domino",
    "XPress": "xpress",
    "P-EAGLE": "peagle|parallel_drafting",
    "EAGLE-4": "eagle4",
    "Medusa": "medusa",
    "MLP speculator": "mlp_?speculator",
    "MTP": r"\bmtp\b",
    DSPARK: "dspark",
    DFLASH: "dflash",
    EAGLE3: "eagle3|draft_vocab_size",
    "EAGLE-1 or EAGLE-2": r"eagle\b|eagle(speculator|llama)",
}
_NAMING_KEYS = ("speculators_model_type", "projector_type")
_TELLING_KEYS = ("draft_vocab_size", "dflash_config", "medusa_num_heads", "parallel_drafting")
_SECTIONS = ("transformer_layer_config", "dflash_config", "eagle_config")


class IsDraftHead(Error):
    """What was opened as a model is a head, which only a draft may be."""

    def __init__(self, files: ModelFiles, kind: str) -> None:
        super().__init__(
            f"{files.name} is a draft head ({kind}), and no whole model; name it as the draft of "
            "the model that it was trained for."
        )
        self.files = files
        self.kind = kind


class Tap(NamedTuple):
    """The target's residual stream after `depth` layers. At depth 0 it is the embedding."""

    depth: int
    is_normalized: bool = False  # Whether the final norm has been applied.


def head_kind(stored: Json) -> str | None:
    """The kind of head that a config.json describes, or None for a whole model."""
    dflash = stored.get("dflash_config")
    dflash = dflash if isinstance(dflash, dict) else {}
    names = [str(name) for key in _NAMING_KEYS if (name := (stored | dflash).get(key))]
    marks = [str(stored.get("architectures")), str(stored.get("model_type")), *names]
    marks += [key for key in _TELLING_KEYS if stored.get(key)] + [
        key for key in dflash if dflash[key]
    ]

    def kind_of(marks: list[str]) -> str | None:
        text = " ".join(marks).lower()
        return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, text)), None)

    unknown = (excerpt(name) for name in names if kind_of([name]) is None)
    return next(unknown, None) or kind_of(marks)


def flattened(stored: Json) -> Json:
    """The makers nest the same settings in different sections, or not at all."""
    sections = (ConfigJson(stored).get(section, dict, {}) for section in _SECTIONS)
    return stored | {key: value for section in sections for key, value in section.items()}


def named_target(settings: ConfigJson) -> str:
    """The model that the head says it was trained for, or an empty name."""
    verifier = settings.section("speculators_config", {}).section("verifier", {})
    return verifier.get("name_or_path", str, settings.get("target_model_name_or_path", str, ""))


def read_taps(kind: str, settings: ConfigJson, depth: int) -> tuple[Tap, ...]:
    """The states that the head reads from a target of `depth` layers, in the order joined."""

    def numbers(key: str, least: int) -> list[int]:
        found = settings.get(key, list)
        if not found or not all(type(number) is int and number >= least for number in found):
            raise settings.invalid(key)
        return found

    # speculators counts the layers before a state. The others name the layer that gives it.
    offset = 0 if "speculators_model_type" in settings else 1
    if "target_layer_ids" in settings:
        # These makers take transformers' hidden states, of which the last is normalized.
        layers = numbers("target_layer_ids", least=-1)
        return tuple(Tap(layer + 1, layer + 1 == depth) for layer in layers)
    for key in ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids"):
        if key in settings:
            return tuple(Tap(number + offset) for number in numbers(key, least=0))
    if kind == EAGLE3 or not offset:
        return Tap(2), Tap(depth // 2), Tap(depth - 3)
    if (count := settings.depth("num_hidden_layers")) == 1:
        return (Tap(depth // 2 + 1),)
    return tuple(Tap(round(1 + i * (depth - 4) / (count - 1)) + 1) for i in range(count))
