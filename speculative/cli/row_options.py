"""Gives each row its options: the command's, overridden by the row's own settings."""

from typing import TYPE_CHECKING, Any

from speculative.errors import Error, logger
from speculative.io.inputs import Row
from speculative.options import overridden, request_settings

if TYPE_CHECKING:
    from speculative.engine.request import Prompt, Request
    from speculative.loading.target import Target
    from speculative.options import Options


class RowOptions:
    def __init__(self, target: "Target", given: dict[str, Any], **defaults: Any) -> None:
        self._target = target
        self._given = given
        self._defaults = defaults
        self.common = target.options(given, **defaults)
        self._has_warned = False
        if self.common.constraint:  # An impossible constraint is refused before the weights load.
            from speculative.processing.input_processor import InputProcessor

            InputProcessor.of(target).prompt(0, "a", self.common)

    def of(self, row: Row) -> "Options":
        if not row.settings:
            return self.common
        try:
            own = request_settings.to_keywords(row.settings)
            options = self._target.quiet_options(overridden(self._given, own), **self._defaults)
        except Error as error:
            raise Error(f"Line {row.line}: {error}") from error
        if (idle := own.keys() & options.idle_settings()) and not self._has_warned:
            self._has_warned = True
            message = "Line %d sets %s, which greedy decoding ignores; set a temperature."
            logger.warning(message, row.line, min(idle))
        return options


def to_request(row: Row, prompt: "Prompt", options: "Options") -> "Request":
    from speculative.engine.request import Request

    return Request(prompt, options, has_own_seed="seed" in row.settings)
