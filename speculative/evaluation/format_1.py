"""Migrates a run folder of format 1, which was begun under other defaults."""

import re
from typing import Any

from speculative.errors import Error

Json = dict[str, Any]

BLEU_TOKENIZER = "intl"
_FORMER_DEFAULTS = ("max_new_tokens", "max_input_tokens", "generation_config")
# What `generation_config="model"` brought along, whatever the file held.
_FORMERLY_IMPLIED = ("beam_search", "length_penalty", "early_stopping", "top_k", "bad_words")
# The first release recorded no choice for `auto`. Any other target got `copy`.
_PUBLISHER = r"(?i)((google|google-t5|openai-community)/)?"
_FIRST_RELEASE = {
    rf"{_PUBLISHER}t5-(base|large|3b|11b)": "google-t5/t5-small+copy",
    rf"{_PUBLISHER}flan-t5-(base|large|xl|xxl)": "google/flan-t5-small+copy",
    rf"{_PUBLISHER}gpt2-(medium|large|xl)": "distilbert/distilgpt2+copy",
    r"(t5|t5_1_1|flan_t5)_(base|large|xl|xxl|3B|11B)": r"\1_small+copy",
}


def migrated_settings(settings: Json) -> Json:
    """As format 2 would have recorded the same run. `output_prefix` was recorded and not used."""
    if "max_new_tokens" not in settings:  # A folder of `reproduce`.
        return settings
    source = settings.get("generation_config") or "none"
    return settings | {"generation_config": source, "output_prefix": ""}


def defaults_of(settings: Json, given: Json) -> Json:
    """The keywords that a repeated command leaves open, and that must stay as they were."""
    if given.get("output_prefix"):
        raise Error(
            "The run in output_dir was begun by a release that ignored output_prefix; leave that "
            "out to finish the run as it began, or name another output_dir."
        )
    implied = () if settings.get("generation_config") == "none" else _FORMERLY_IMPLIED
    return {name: settings[name] for name in (*_FORMER_DEFAULTS, *implied) if name in settings}


def default_draft(target: str) -> str:
    """What `auto` stood for in a run of the first release."""
    for targets, draft in _FIRST_RELEASE.items():
        if match := re.fullmatch(targets, target):
            return match.expand(draft)
    return "copy"
