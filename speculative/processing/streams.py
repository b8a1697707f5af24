"""One request's text, as it grows."""

import weakref
from collections.abc import Iterator

from speculative.engine.request import Request
from speculative.engine.scheduler import Scheduler
from speculative.errors import Error
from speculative.processing.output_processor import OutputProcessor
from speculative.results import Result


class Stream(Iterator[str]):
    """Decoding starts at the first `next`. Any thread may close it, as does garbage collection."""

    def __init__(self, scheduler: Scheduler, request: Request, outputs: OutputProcessor) -> None:
        request.is_streamed = request.options.num_beams == 1
        request.is_urgent = request.is_streamed
        request.caller = object()
        self.result: Result | None = None  # It is set when the stream has come to its end.
        self._scheduler = scheduler
        self._request = request
        self._outputs = outputs
        self._seen = request.completions[0]
        self._tokens: list[int] = []  # The tokens behind the text that was yielded so far.
        self._shown_characters = 0
        self._is_submitted = False
        self._finalizer = weakref.finalize(self, scheduler.remove, request)
        self._finalizer.atexit = False

    def __next__(self) -> str:
        self._request.is_paused = False
        try:
            while self._finalizer.alive:
                if piece := self._next_piece():
                    return piece
        except BaseException:
            self.close()
            raise
        finally:
            self._request.is_paused = True
        raise StopIteration

    def close(self) -> None:
        self._finalizer()

    def _next_piece(self) -> str:
        request = self._request
        if not self._is_submitted:
            self._is_submitted = True
            self._scheduler.submit([request])
        self._scheduler.wait(request, self._has_new_tokens)
        is_finished = request.is_finished  # Read first, since another thread may be decoding.
        if request.is_cancelled:
            return ""
        if request.error:
            raise request.error
        self._seen = request.completions[0]
        self._update_tokens(self._seen.tokens)
        if is_finished:
            self.close()
            (self.result,) = self._outputs.results(request)
            text = self.result.text
        else:
            text = self._outputs.settled_text(request.prompt, self._tokens)
        piece = text[self._shown_characters :]
        self._shown_characters += len(piece)
        request.is_urgent &= not piece
        return piece

    def _has_new_tokens(self) -> bool:
        return self._request.is_streamed and self._request.completions[0] is not self._seen

    def _update_tokens(self, tokens: list[int]) -> None:
        """Refuses tokens that contradict those already streamed.

        A request restarts if its batch fails, and may then break a near tie differently.
        """
        if tokens[: len(self._tokens)] != self._tokens[: len(tokens)]:
            raise Error("The stream had to start again, and took another course; ask once more.")
        self._tokens = max(tokens, self._tokens, key=len)
