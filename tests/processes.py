"""Runs Python in processes of its own, for what a process can set up only once."""

import importlib
import os
import socket
import subprocess
import sys
from pathlib import Path

from speculative.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]


def with_last_values(arguments):
    """Lets a test override its fixture's flags. The command refuses two values for one flag."""
    arguments = [str(argument) for argument in arguments]
    if not arguments or arguments[0] not in COMMANDS:
        return arguments
    flags = importlib.import_module(f"speculative.cli.{arguments[0]}").FLAGS
    single = {f"--{flag.name}" for flag in flags if flag.takes_one_value}
    kept, rest = {}, enumerate(arguments)
    for index, argument in rest:
        name, equals, _ = argument.partition("=")
        name = name[:2] + name[2:].replace("-", "_")
        value = [next(rest, (0, ""))[1]] if name in single and not equals else []
        kept[name if name in single else index] = [argument, *value]
    return [argument for group in kept.values() for argument in group]


def start(*arguments, devices=1, environment=None, **options):
    if arguments[:2] == ("-m", "speculative"):
        arguments = (*arguments[:2], *with_last_values(arguments[2:]))
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | (environment or {})
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), variables.get("PYTHONPATH", "")])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT} | options
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=variables, text=True, **options
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=1200)
    finally:
        process.kill()
    assert process.returncode == status, err[-4000:]
    return out, err


def run(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def run_on_two_hosts(*arguments, devices):
    """The standard output of each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    command = ("-m", "speculative", *arguments, address, "--num_processes=2")
    hosts = [start(*command, f"--process_id={rank}", devices=devices) for rank in range(2)]
    try:
        return [finish(host)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()


def after(setup):
    """Arguments that run the command after `setup`. A `preexec_fn` could deadlock under JAX."""
    return "-c", f"{setup}; import runpy; runpy.run_module('speculative', run_name='__main__')"
