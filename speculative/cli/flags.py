"""The flags that commands share, and their parsing with absl."""

import dataclasses
import os
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags as absl_flags

from speculative.errors import Error
from speculative.options import suggestion


class Flag(NamedTuple):
    name: str
    define: Callable[..., Any]
    help: str


def text(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_string, help)


def texts(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_multi_string, help)


def whole(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_integer, help)


def number(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_float, help)


def switch(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_boolean, help)


TARGET = (
    text("target", "A Hugging Face name or folder, a T5X checkpoint, or a name like t5_11B."),
    text("vocabulary", "A spiece.model or tokenizer.json, in place of the target's own."),
)
DRAFT = (
    text(
        "draft",
        "A model, none, copy, random, an n-gram file or MODEL+copy. "
        "Default: the best known for the target, else copy.",
    ),
    text("gamma", "Tokens drafted for each call of the target, or auto (default)."),
)
HARDWARE = (
    text("kernels", "auto (default), native or xla."),
    text("dtype", "The target's precision: float32 (default on a CPU) or bfloat16."),
    whole("model_parallel", "Devices that share one copy of the target. Default: chosen to fit."),
)
DECODING = (
    number("temperature", "Default 0: greedy."),
    whole("top_k", "Sample among the k likeliest tokens. Default: all."),
    number("top_p", "Sample among the likeliest tokens that hold this much. Default: all."),
    whole("seed", "Default 0."),
    text("verifier", "coupled (default), token, block or rejection."),
    number("lenience", "Below 1, accepts more drafts and changes the output. Default 1."),
    whole("max_new_tokens", "Default 256."),
    whole("max_input_tokens", "Longer inputs are cut. Default 512."),
    whole("batch_size", "Inputs decoded together. Default: chosen for you."),
)
BEAMS = (
    whole("num_beams", "Beam search with this many beams. Default 1: none."),
    whole("draft_beams", "The width of the draft's search. Default: chosen for you."),
    number("length_penalty", "T5X's alpha. Default 0.6."),
)
INPUT = (
    text("input", "A file of text, JSON Lines, JSON, CSV or TSV, or - for standard input."),
    text("field", "The field or column that holds the text."),
    whole("limit", "Use only the first N inputs."),
)
PREFIX = text("prefix", "Text put before each input.")
OUTPUT_DIR = text("output_dir", "The folder to write to, local or gs://.")
GIN = (
    texts("gin_file", "A gin file, or a packaged one such as pairs/t5_large_small.gin."),
    texts("gin_bindings", "A gin binding; --gin.NAME=VALUE is short for it. Flags win over gin."),
)


@dataclasses.dataclass(frozen=True)
class Arguments:
    flags: dict[str, Any]  # Only those that were given.
    texts: list[str]


def parse(argv: Sequence[str], known: Sequence[Flag], usage: str) -> Arguments | None:
    """None after printing the help."""
    end = argv.index("--") if "--" in argv else len(argv)
    if {"--help", "-h"} & set(argv[:end]):
        print(f"{usage}\nflags:")
        for flag in known:
            line = f"--{flag.name:18}{flag.help}"
            print(textwrap.fill(line, 80, initial_indent="  ", subsequent_indent=" " * 22))
        return None

    values = absl_flags.FlagValues()
    for flag in known:
        flag.define(flag.name, None, flag.help, flag_values=values, module_name=__name__)
    try:
        rest = values(["speculative", *_respell(argv[:end]), *argv[end:]])[1:]
    except absl_flags.UnrecognizedFlagError as error:
        raise Error(
            f"There is no flag --{error.flagname}; {suggestion(error.flagname, values)}"
        ) from error
    except absl_flags.Error as error:
        raise Error(f"{str(error).rstrip('.')}; see --help.") from error
    return Arguments({name: values[name].value for name in values if values[name].present}, rest)


def _respell(argv: Sequence[str]) -> list[str]:
    """Hyphens in a flag's name become underscores, and --gin.NAME=VALUE a binding."""
    respelt, remaining = [], iter(argv)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name.startswith("--gin."):
            value = value if equals else next(remaining, "")
            argument = f"--gin_bindings={name.removeprefix('--gin.')}={value}"
        elif name.startswith("--") and " " not in name:
            argument = f"--{name[2:].replace('-', '_')}{equals}{value}"
        respelt.append(argument)
    return respelt


def refuse_texts(arguments: Arguments) -> None:
    if arguments.texts:
        raise Error(f"This command takes only flags, not {arguments.texts[0]!r}; see --help.")


def output_path(arguments: Arguments, default: str | None) -> Path:
    """The file named by --output, checked before the work that it will hold is done."""
    name = arguments.flags.get("output", default)
    if not name:
        raise Error("No output was named; add --output FILE.")
    path = Path(name).expanduser()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise Error(f"Cannot write the output {path}; name a file in a writable folder.")
    source = arguments.flags.get("input", "")
    if path.exists() and os.path.exists(source) and path.samefile(source):
        raise Error(f"The output {path} is also the input; name another file.")
    return path
