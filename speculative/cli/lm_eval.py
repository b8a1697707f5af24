"""Runs lm-evaluation-harness with our back end, for its releases that read no entry points."""

import importlib
import sys
from collections.abc import Sequence


def run(argv: Sequence[str]) -> None:
    importlib.import_module("speculative.lm_eval")  # Registers the back end.
    from lm_eval.__main__ import cli_evaluate

    original_argv = sys.argv
    sys.argv = ["speculative lm_eval", *argv]
    try:
        cli_evaluate()
    finally:
        sys.argv = original_argv
