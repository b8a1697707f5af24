"""Migrates a run folder of format 1, which was begun under other defaults."""

from typing import Any

from speculative.errors import Error

Json = dict[str, Any]

BLEU_TOKENIZER = "intl"
_FORMER_DEFAULTS = ("max_new_tokens", "max_input_tokens", "generation_config")
# What `generation_config="model"` brought along, whatever the file held.
_FORMERLY_IMPLIED = ("beam_search", "length_penalty", "early_stopping", "top_k", "bad_words")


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
