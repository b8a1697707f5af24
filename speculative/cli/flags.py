"""The flags that commands share, and their parsing with absl."""

import dataclasses
import os
import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags as absl_flags

from speculative.errors import Error, excerpt
from speculative.io.storage import is_remote
from speculative.options import DECLARATIONS, LOAD_DECLARATIONS, Group, remedy_for


class Flag(NamedTuple):
    name: str
    define: Callable[..., Any]
    help: str

    @property
    def takes_one_value(self) -> bool:
        return self.define in (
            absl_flags.DEFINE_string,
            absl_flags.DEFINE_integer,
            absl_flags.DEFINE_float,
        )


def text(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_string, help)


def texts(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_multi_string, help)


def whole(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_integer, help)


def number(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_float, help)


def numbers(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_multi_float, help)


def switch(name: str, help: str) -> Flag:
    return Flag(name, absl_flags.DEFINE_boolean, help)


def of_options(*groups: Group) -> tuple[Flag, ...]:
    """The flags of the options in these groups."""
    kinds = {"whole": whole, "number": number, "texts": texts, "switch": switch}
    return tuple(
        kinds.get(option.domain.flag, text)(name, option.help)
        for name, option in (LOAD_DECLARATIONS | DECLARATIONS).items()
        if option.group in groups and option.domain.flag
    )


def without(group: Sequence[Flag], *names: str) -> tuple[Flag, ...]:
    return tuple(flag for flag in group if flag.name not in names)


TARGET = (
    text("target", "A Hugging Face name or folder, a T5X checkpoint, or a name like t5_11B."),
    *of_options("target"),
)
DRAFT = (
    text(
        "draft",
        "A model, a folder from distill, self, copy, random, none, an n-gram file, MODEL+copy, or "
        "a cascade A,B with the cheapest first. Default: chosen for the target and the device.",
    ),
    *of_options("draft"),
)
HARDWARE = of_options("hardware")
INPUT = (
    text("input", "Text, JSON, CSV, TSV, Parquet or SGML, compressed or not; - is standard input."),
    text("field", "The field or column that holds the text. a.b is a nested field."),
    text("quoting", "How a table is quoted: csv or none. Default: detected."),
    whole("limit", "Use only the first N inputs."),
)
IGNORE_ROW_SETTINGS = switch(
    "ignore_row_settings", "Leave out a request's own max_tokens, stop, etc."
)
PREFIX = text("prefix", "Text put before each input.")
QUIET = switch("quiet", "Print only results and errors.")
OUTPUT_DIR = text("output_dir", "The folder to write to, local or gs://.")
MODULE_IMPORT = texts("module_import", "A Python module that registers seqio tasks.")
TFDS_DATA_DIR = text("tfds_data_dir", "Where TensorFlow Datasets keeps its data, local or gs://.")
GIN = (
    texts("gin_file", "A gin file, or a packaged one such as pairs/t5_large_small.gin."),
    texts("gin_bindings", "A gin binding; --gin.NAME=VALUE is short for it. Flags win over gin."),
)


@dataclasses.dataclass(frozen=True)
class Arguments:
    flags: dict[str, Any]  # Holds only the flags that were given.
    texts: list[str]


def parse(argv: Sequence[str], known: Sequence[Flag], usage: str) -> Arguments | None:
    """Returns None if it printed the help."""
    end = argv.index("--") if "--" in argv else len(argv)
    if {"--help", "-h"} & set(argv[:end]):
        print(f"{usage}\nflags:")
        for flag in known:
            line = f"--{flag.name:22}{flag.help}"
            print(textwrap.fill(line, 80, initial_indent="  ", subsequent_indent=" " * 26))
        return None

    values = absl_flags.FlagValues()
    for flag in known:
        flag.define(flag.name, None, flag.help, flag_values=values, module_name=__name__)
        if flag.takes_one_value or values[flag.name].boolean:
            _refuse_a_second_value(values[flag.name])
    try:
        rest = values(["speculative", *_normalize(argv[:end]), *argv[end:]])[1:]
    except absl_flags.UnrecognizedFlagError as error:
        remedy = remedy_for(error.flagname, values)
        raise Error(f"There is no flag --{error.flagname}; {remedy}") from error
    except absl_flags.Error as error:
        raise Error(f"{str(error).rstrip('.')}; see --help.") from error
    return Arguments({name: values[name].value for name in values if values[name].present}, rest)


def _refuse_a_second_value(flag: absl_flags.Flag) -> None:
    """Refuses a flag that is repeated with another value. absl would silently keep the last."""
    parse = flag.parse

    def parse_once(argument: str) -> None:
        first = flag.value
        parse(argument)
        if flag.present > 1 and flag.value != first:
            raise Error(
                f"--{flag.name} takes one value, and was given {excerpt(first)} and "
                f"{excerpt(flag.value)}; give it once."
            )

    flag.parse = parse_once  # type: ignore[method-assign,assignment]


def _normalize(argv: Sequence[str]) -> list[str]:
    """Hyphens in a flag's name become underscores, and --gin.NAME=VALUE a binding."""
    normalized = []
    remaining = iter(argv)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name.startswith("--gin."):
            value = value if equals else next(remaining, "")
            argument = f"--gin_bindings={name.removeprefix('--gin.')}={value}"
        elif re.fullmatch(r"--[a-z][\w-]*", name):  # Not a value such as ---.
            argument = f"--{name[2:].replace('-', '_')}{equals}{value}"
        normalized.append(argument)
    return normalized


def refuse_texts(arguments: Arguments) -> None:
    if arguments.texts:
        raise Error(f"This command takes only flags, not {arguments.texts[0]!r}; see --help.")


def output_path(arguments: Arguments, default: str | None, flag: str = "output") -> Path:
    """The file that `flag` names, checked now so that no work is lost to a bad path."""
    name = arguments.flags.get(flag, default)
    if not name:
        raise Error(f"No {flag} was named; add --{flag} FILE.")
    if is_remote(name):
        raise Error(f"This command cannot write {name} to a bucket; name a local file.")
    if "://" in name:
        raise Error(f"Cannot write to the address {name}; name a local file.")
    path = Path(name).expanduser()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise Error(f"Cannot write the output {path}; name a file in a writable folder.")
    if path.exists() and not path.is_file():
        raise Error(f"The output {path} is a device or a pipe; name an ordinary file.")
    source = arguments.flags.get("input", "")
    if path.exists() and os.path.exists(source) and path.samefile(source):
        raise Error(f"The output {path} is also the input; name another file.")
    return path
