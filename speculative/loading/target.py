"""A target that has been opened. Settings and inputs can be checked before its weights are read."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from speculative import generation_config
from speculative.errors import excerpt, logger
from speculative.hardware import host
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.names import open_checkpoint
from speculative.loading.t5x import T5xCheckpoint
from speculative.options import Options
from speculative.text import Tokenizer, read_tokenizer
from speculative.validation import require

Name = str | os.PathLike[str]


class Target(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Tokenizer | None

    @classmethod
    def open(cls, name: Name, vocabulary: Name | None = None, revision: str | None = None) -> Self:
        host.require_unforked()
        is_text = revision is None or (isinstance(revision, str) and revision != "")
        require("revision", revision, is_text, "a branch, a tag or a commit, as text")
        checkpoint = open_checkpoint(as_name("target", name), revision)
        if vocabulary is None:
            return cls(checkpoint, checkpoint.tokenizer)
        location = as_name("vocabulary", vocabulary)
        return cls(checkpoint, read_tokenizer(location, checkpoint.config.has_encoder))

    @property
    def beam_search(self) -> str:
        """The search of the library that the checkpoint comes from."""
        return "t5x" if isinstance(self.checkpoint, T5xCheckpoint) else "transformers"

    def quiet_options(self, given: Mapping[str, Any], **defaults: Any) -> Options:
        """`given` overrides the generation config, which overrides `defaults`."""
        checkpoint, defaults = self.checkpoint, {"beam_search": self.beam_search} | defaults
        return generation_config.follow(
            given, checkpoint.generation_config, checkpoint.config.has_encoder, defaults
        )

    def options(self, given: Mapping[str, Any], **defaults: Any) -> Options:
        """`quiet_options`, with notices of what was inherited and of what has no effect."""
        options = self.quiet_options(given, **defaults)
        usual = Options().keywords | {"beam_search": self.beam_search, "length_penalty": 1.0}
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
