"""What becomes of a batch's requests when it fails: only those that caused it may end."""

import dataclasses
from collections.abc import Sequence

from speculative.engine.request import Request
from speculative.errors import Error, is_out_of_memory, logger


def lacks_memory(error: BaseException) -> bool:
    is_from_xla = isinstance(error, RuntimeError) and is_out_of_memory(error)
    return is_from_xla or isinstance(error, MemoryError)


def revise(
    running: Sequence[Request], waiting: Sequence[Request], error: Exception
) -> Exception | None:
    """Ends the failed batch's requests, or changes them so that they start again apart.

    `waiting` are the same callers' requests that were to follow. Gives the failure, if it has ended
    all of a caller's requests.
    """
    keys = {request.caller: object() for request in running}
    if len(keys) > 1:  # Whoever caused the failure will meet it again, alone.
        for request in running:
            request.batch_key = keys[request.caller]
        return None
    if not lacks_memory(error):
        return _fail([*running, *waiting], error)

    first = running[0]
    if len(running) == 1 and first.is_downsized and first.options.batch_size == 1:
        options = first.options
        rows = "num_beams" if options.num_beams > 1 else "num_return_sequences"
        settings = f"{rows}, " * (options.num_beams * options.samples > 1) + "max_input_tokens"
        first.error = Error(
            f"Out of memory for an input of {len(first.prompt.tokens)} tokens and up to "
            f"{first.limit} new ones; lower {settings} or max_new_tokens, or use a smaller model."
        )
        first.unfinished = 0
    elif len(running) == 1:
        _downsize(running, 1)
    elif first.options.batch_size and not first.is_downsized:
        message = f"Out of memory with batch_size {first.options.batch_size}; set a lower one."
        return _fail([*running, *waiting], Error(message))
    else:
        size = max(1, min(len(running), first.options.batch_size or len(running)) // 2)
        logger.warning("Out of memory, so this call goes on in batches of %d.", size)
        _downsize([*running, *waiting], size)
    return None


def _fail(requests: Sequence[Request], failure: Exception) -> Exception:
    for request in requests:
        request.failure = failure
    return failure


def _downsize(requests: Sequence[Request], size: int) -> None:
    for request in requests:
        request.options = dataclasses.replace(request.options, batch_size=size)
        request.is_downsized = True
