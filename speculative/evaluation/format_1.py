"""Resumes a run folder of format 1 under the defaults and the input handling that it began with.

Folders and commands of the current format pass through unchanged.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

from speculative.errors import Error
from speculative.evaluation.config import EvalConfig
from speculative.evaluation.example_files import ExampleReader

if TYPE_CHECKING:
    from speculative.engine.request import Prompt

Json = dict[str, Any]

_FORMER_DEFAULTS = ("max_new_tokens", "max_input_tokens", "generation_config")
# `generation_config="model"` also changed these defaults, whatever the checkpoint's file held.
_FORMERLY_IMPLIED = ("beam_search", "length_penalty", "early_stopping", "top_k", "bad_words")


def migrate_command(
    manifest: Json, config: EvalConfig, keywords: Json
) -> tuple[EvalConfig, Json, type[ExampleReader]]:
    """The config, the `generate` keywords and the reader with which `evaluate` resumes the run."""
    if manifest.get("format") != 1:
        return config, keywords, ExampleReader
    if keywords.get("output_prefix"):
        raise Error(
            "The run in output_dir was begun by a release that ignored output_prefix; leave that "
            "out to finish the run as it began, or name another output_dir."
        )
    settings = manifest["settings"]
    implied = () if settings.get("generation_config") == "none" else _FORMERLY_IMPLIED
    former = {name: settings[name] for name in (*_FORMER_DEFAULTS, *implied) if name in settings}
    config = dataclasses.replace(config, bleu_tokenizer=config.bleu_tokenizer or "intl")
    return config, former | keywords, _Format1Reader


class _Format1Reader(ExampleReader):
    """Keeps blank inputs, and truncates a chat's tokens without regard to its messages."""

    def skips(self, content: object) -> bool:
        return False

    def truncate(self, prompt: "Prompt", content: object, where: str) -> "Prompt":
        options = dataclasses.replace(self.options, chat=False, chat_template_kwargs=None)
        return self.input_processor.fitted(prompt, "", options, where)
