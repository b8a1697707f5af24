"""Runs a command, and turns its errors into one line and an exit status."""

import atexit
import contextlib
import gc
import importlib
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any

import speculative
from speculative.errors import (
    Error,
    PartlyFailed,
    first_line,
    is_out_of_memory,
    logger,
    printable,
    shortened,
)
from speculative.hardware import spare_cores
from speculative.options.validation import suggestion

COMMANDS = {
    "generate": "Decode text with a target and a drafter.",
    "score": "Give the target's log-probabilities of given outputs.",
    "evaluate": "Decode a task plainly and speculatively, and score it.",
    "reproduce": "Make the paper's tables and figures.",
    "plan": "Check whether a pair fits on a TPU slice or a GPU, without one.",
    "tune": "Measure drafts on your text and hardware, and write the best settings.",
    "distill": "Train a draft on what the target writes for your inputs.",
    "ngram": "Count a unigram or bigram drafter from a text file.",
}
# This command's flags are the harness's own.
_HARNESS = {"lm_eval": "Run lm-evaluation-harness, with --model speculative available."}
_OUT_OF_MEMORY = "Out of memory; use a smaller model, batch_size or max_input_tokens."
_SIGNAL_DELAY_SECONDS = 0.05
_MAX_MESSAGE_LENGTH = 1000
# Imports create many objects and little garbage. With Python's default threshold of 700, the
# garbage collector would take much of the start-up time.
_ALLOCATIONS_PER_COLLECTION = 50_000
# The threads that read weights need the GIL often, and briefly, while transformers is imported.
_SWITCH_SECONDS = 0.0005


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which is how a scheduler or a preempted TPU asks a job to stop."""


def _terminate(*_: object) -> None:
    raise _Terminated


def _repeat_lost_signal(unraisable: Any) -> None:
    """Sends a signal again if its handler ran in JAX's garbage collector callback.

    Python ignores exceptions that are raised there, so the signal would be lost.
    """
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
        return
    number = signal.SIGTERM if isinstance(unraisable.exc_value, _Terminated) else signal.SIGINT
    threading.Timer(_SIGNAL_DELAY_SECONDS, os.kill, (os.getpid(), number)).start()


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar may have wrapped it."""

    def emit(self, record: logging.LogRecord) -> None:
        _print_message("warning: " * (record.levelno >= logging.WARNING), record.getMessage())


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may lack the output's.
        sys.stdout.reconfigure(encoding="utf-8")
    if sys.stdout is None:
        return _fail("Standard output is closed; send it to a file, or to /dev/null.")
    if argv is None:  # A program that calls `main` keeps its own signal handlers.
        signal.signal(signal.SIGTERM, _terminate)
        sys.unraisablehook = _repeat_lost_signal
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        sys.setswitchinterval(_SWITCH_SECONDS)
    status = _run(argv)
    is_compiling = argv is None and not status and spare_cores.are_busy()
    if is_compiling:
        atexit._run_exitfuncs()  # noqa: SLF001
    if is_compiling or (status and argv is None):
        # A normal exit would wait for XLA's work, or for hosts that wait for this host.
        # Its flush would also fail again on output that could not be written.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    return status


def _run(argv: Sequence[str] | None) -> int:
    handler = _StderrHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    # These libraries' retries and hints would bury the error message.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except PartlyFailed as error:  # Status 2 says that a rerun would not help.
        return _fail(str(error), status=2)
    except Error as error:
        return _fail(str(error))
    except _Terminated:
        return _fail("Terminated.", status=143)
    except KeyboardInterrupt:
        return _fail("Interrupted.", status=130)
    except MemoryError:
        return _fail(_OUT_OF_MEMORY)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return _fail(_OUT_OF_MEMORY)
    except BrokenPipeError:
        # Python flushes standard output again at exit, which would fail the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"{first_line(error)}.")
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True
    return 0


def _fail(message: str, status: int = 1) -> int:
    _print_message("error: ", message)
    return status


def _print_message(label: str, message: str) -> None:
    words = shortened(message, _MAX_MESSAGE_LENGTH).split()
    print(label + " ".join(map(printable, words)), file=sys.stderr)


def _dispatch(argv: list[str]) -> None:
    name = argv[0] if argv else "--help"
    if name in ("--help", "-h", "help"):
        print("Exact speculative decoding in JAX.\n\nusage: speculative COMMAND [flags]\n")
        print("\n".join(f"  {each:11}{about}" for each, about in (COMMANDS | _HARNESS).items()))
        print("\n`speculative COMMAND --help` lists a command's flags.")
    elif name == "--version":
        print(speculative.__version__)
    elif name in _HARNESS:
        importlib.import_module("speculative.cli.lm_eval").run(argv[1:])
    elif name not in COMMANDS:
        raise Error(f"There is no command {name}; {suggestion(name, COMMANDS | _HARNESS)}")
    else:
        from speculative.cli import flags

        command = importlib.import_module(f"speculative.cli.{name}")
        if arguments := flags.parse(argv[1:], (*command.FLAGS, flags.QUIET), command.__doc__ or ""):
            if arguments.flags.get("quiet"):
                logger.setLevel(logging.ERROR)
                os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
            command.run(arguments)
