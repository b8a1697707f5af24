"""Brings the run.json of an earlier format up to the present one."""

import re

from speculative.runs.resuming import Json

# The first release did not record which draft `auto` chose. These were its choices, by target.
_PUBLISHER = r"(?i)((google|google-t5|openai-community)/)?"
_FIRST_RELEASE_DRAFTS = {
    rf"{_PUBLISHER}t5-(base|large|3b|11b)": "google-t5/t5-small+copy",
    rf"{_PUBLISHER}flan-t5-(base|large|xl|xxl)": "google/flan-t5-small+copy",
    rf"{_PUBLISHER}gpt2-(medium|large|xl)": "distilbert/distilgpt2+copy",
    r"(t5|t5_1_1|flan_t5)_(base|large|xl|xxl|3B|11B)": r"\1_small+copy",
}


def migrate_manifest(manifest: Json) -> Json:
    if "models" not in manifest:  # The first release kept no fingerprints.
        manifest = manifest | {"models": {}, "unverified": True}
    settings = manifest["settings"]
    if manifest["format"] != 1 or "max_new_tokens" not in settings:  # `reproduce` records none.
        return manifest
    if manifest.get("unverified") and settings.get("draft") == "auto":
        manifest = {"draft": _first_release_draft(str(settings.get("target")))} | manifest
    source = settings.get("generation_config") or "none"
    # `output_prefix` was recorded, but ignored.
    return manifest | {"settings": settings | {"generation_config": source, "output_prefix": ""}}


def _first_release_draft(target: str) -> str:
    for targets, draft in _FIRST_RELEASE_DRAFTS.items():
        if match := re.fullmatch(targets, target):
            return match.expand(draft)
    return "copy"
