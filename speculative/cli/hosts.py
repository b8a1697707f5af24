"""Runs one command across several hosts. All run the same program, and process 0 prints."""

import os
import re
import sys

from speculative.cli import flags
from speculative.errors import Error, first_line
from speculative.options.validation import require, require_whole

FLAGS = (
    flags.text("coordinator", "For several hosts: auto on a TPU pod, else process 0's HOST:PORT."),
    flags.whole("num_processes", "With a HOST:PORT coordinator: how many processes there are."),
    flags.whole("process_id", "With a HOST:PORT coordinator: this process's number, from 0."),
)


def join(arguments: flags.Arguments) -> bool:
    """Joins the other hosts, if there are any. Returns whether this is the only process."""
    address, count, rank = (arguments.flags.get(flag.name) for flag in FLAGS)
    if address is None:
        if (count, rank) != (None, None):
            raise Error("num_processes and process_id need a coordinator; add --coordinator.")
        return True
    keywords = {}
    if address != "auto":
        require("coordinator", address, bool(re.fullmatch(r".+:\d+", address)), "auto or HOST:PORT")
        require_whole("num_processes", count, 1)
        require_whole("process_id", rank, 0, arguments.flags["num_processes"] - 1)
        keywords = {"coordinator_address": address, "num_processes": count, "process_id": rank}
        if address.startswith(("127.", "localhost:")):  # JAX would listen on every interface.
            keywords["coordinator_bind_address"] = address

    import jax

    # Gloo logs to standard output, which must hold only results.
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        jax.distributed.initialize(**keywords)
    except (ValueError, RuntimeError) as error:
        raise Error(
            f"Cannot join the other hosts ({first_line(error)}); check coordinator on each."
        ) from error
    destination = results if jax.process_index() == 0 else os.devnull
    sys.stdout = open(destination, "w", encoding="utf-8")  # noqa: SIM115
    return False
