"""The options of loading and of decoding, which are checked before anything heavy is imported."""

from speculative.options.declarations import Group
from speculative.options.decoding import (
    CONTINUATION_TOKENS,
    DECLARATIONS,
    MAX_ENCODER_INPUT,
    MAX_GAMMA,
    ONE_SEQUENCE,
    VERIFIERS,
    Inherited,
    Options,
    overridden,
    remedy_for,
)
from speculative.options.loading import DEFAULT_LOADING, LOAD_DECLARATIONS, LoadOptions

__all__ = [
    "CONTINUATION_TOKENS",
    "DECLARATIONS",
    "DEFAULT_LOADING",
    "Group",
    "Inherited",
    "LOAD_DECLARATIONS",
    "LoadOptions",
    "MAX_ENCODER_INPUT",
    "MAX_GAMMA",
    "ONE_SEQUENCE",
    "Options",
    "VERIFIERS",
    "overridden",
    "remedy_for",
]
