"""A target that has been opened. Settings and inputs can be checked before its weights are read."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from speculative import generation_config
from speculative.engine.prompts import Prompter
from speculative.errors import excerpt, logger
from speculative.hardware import host
from speculative.models.opening import open_model
from speculative.models.stored import StoredModel
from speculative.options import Options, require
from speculative.text import Tokenizer, read_tokenizer

Name = str | os.PathLike[str]


class Target(NamedTuple):
    stored: StoredModel
    tokenizer: Tokenizer | None

    @classmethod
    def open(cls, name: Name, vocabulary: Name | None = None, revision: str | None = None) -> Self:
        host.require_unforked()
        is_text = revision is None or (isinstance(revision, str) and revision != "")
        require("revision", revision, is_text, "a branch, a tag or a commit, as text")
        stored = open_model(as_name("target", name), revision)
        if vocabulary is None:
            return cls(stored, stored.tokenizer)
        return cls(stored, read_tokenizer(as_name("vocabulary", vocabulary), stored.has_encoder))

    @property
    def prompter(self) -> Prompter:
        return Prompter(self.stored.config, self.tokenizer)

    def options(self, given: Mapping[str, Any], **defaults: Any) -> Options:
        """What was given wins over the generation config, and that over `defaults`."""
        stored = self.stored
        options = generation_config.follow(
            given, stored.generation_config, stored.has_encoder, defaults
        )
        usual = Options().keywords | {"length_penalty": 1.0}
        followed = [
            f"{name}={excerpt(value)}"
            for name, value in options.keywords.items()
            if name in options.inherited.names and value != usual[name]
        ]
        if followed:
            logger.info("From the generation config: %s.", ", ".join(followed))
        if idle := options.idle_settings():
            logger.warning("Greedy decoding ignores %s; set a temperature.", " and ".join(idle))
        return options


def as_name(option: str, value: Any) -> str:
    is_name = isinstance(value, str | os.PathLike) and bool(os.fspath(value))
    require(option, value, is_name, "a name or a path")
    return os.fspath(value)
