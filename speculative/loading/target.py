"""A target that has been opened. Settings and inputs can be checked before its weights are read."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from speculative.errors import excerpt, logger
from speculative.hardware import host
from speculative.loading import generation_config
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.names import open_checkpoint
from speculative.loading.state_dict import Arrays
from speculative.options import DEFAULT_LOADING, LoadOptions, Options
from speculative.options.loading import is_name
from speculative.options.validation import require
from speculative.text import Tokenizer, read_tokenizer

Name = str | os.PathLike[str]


class Target(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Tokenizer | None

    @classmethod
    def open(
        cls, name: Name, loading: LoadOptions = DEFAULT_LOADING, params: Arrays | None = None
    ) -> Self:
        host.require_unforked()
        checkpoint = open_checkpoint(as_name("target", name), loading.revision, params)
        if loading.vocabulary is None:
            return cls(checkpoint, checkpoint.tokenizer)
        location = os.fspath(loading.vocabulary)
        return cls(checkpoint, read_tokenizer(location, checkpoint.config.has_encoder))

    def quiet_options(self, given: Mapping[str, Any], **defaults: Any) -> Options:
        """`given` overrides the generation config, which overrides `defaults`."""
        checkpoint = self.checkpoint
        defaults = {"beam_search": checkpoint.beam_search} | defaults
        return generation_config.follow(
            given, checkpoint.generation_config, checkpoint.config.has_encoder, defaults
        )

    def options(self, given: Mapping[str, Any], **defaults: Any) -> Options:
        """`quiet_options`, with notices of what was inherited and of what has no effect."""
        options = self.quiet_options(given, **defaults)
        usual = Options().keywords | {"length_penalty": 1.0}
        usual["beam_search"] = self.checkpoint.beam_search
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
    require(option, value, is_name(value), "a name or a path")
    return os.fspath(value)
