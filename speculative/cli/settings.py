"""Merges gin and flags. Gin's names are `load.*`, `generate.*` and `evaluate.*`."""

import ast
import dataclasses
import io
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gin

from speculative.cli.flags import Arguments
from speculative.errors import Error, first_line
from speculative.io.storage import is_remote, read_file
from speculative.options import DECLARATIONS, LoadOptions, Options
from speculative.options.validation import parse_literal, suggestion

if TYPE_CHECKING:
    from speculative.loading.target import Target

_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

LOAD_DEFAULTS = {"target": None, "draft": "auto"} | dataclasses.asdict(LoadOptions())
_KEYWORDS = {
    "load": tuple(LOAD_DEFAULTS),
    "generate": tuple(DECLARATIONS),
    "evaluate": (
        "task", "split", "module_import", "input", "field", "reference_field", "prefix", "limit",
        "output_dir", "references", "metric", "quoting", "tfds_data_dir", "bleu_tokenizer",
        "group_by", "ignore_row_settings",
    ),
}  # fmt: skip
for _name in _KEYWORDS:
    gin.register(_name, module="speculative")(lambda **keywords: None)
_CHECKPOINT_LENGTHS = ("max_length", "min_length")  # Only a generation config sets these.
_INCLUDE = re.compile(r"""^(include\s+)(['"])(.+?)\2""", re.MULTILINE)

Calls = dict[str, dict[str, Any]]  # Keywords, by the name of the call that takes them.


def read(arguments: Arguments) -> Calls:
    """Only what was given, by a flag or else by gin."""
    literals = {name for name, option in DECLARATIONS.items() if option.domain.flag == "literal"}
    flags = {k: parse_literal(v) if k in literals else v for k, v in arguments.flags.items()}
    bound = _read_gin(flags.get("gin_file", []), flags.get("gin_bindings", []))
    calls = {
        call: bound[call] | {name: flags[name] for name in names if name in flags}
        for call, names in _KEYWORDS.items()
    }
    targets = {str(source["target"]) for source in (flags, bound["load"]) if "target" in source}
    if len(targets) > 1 and "revision" not in flags:
        calls["load"].pop("revision", None)  # Gin's revision is for another target.
    if flags.get("lenience", 1) != 1 and "verifier" not in flags:
        calls["generate"].pop("verifier", None)  # --lenience implies the token verifier.
    Options.check_given(calls["generate"])
    LoadOptions.among(calls["load"])
    if "target" not in calls["load"]:
        raise Error("No target was named; add --target google-t5/t5-small, or a gin_file.")
    return calls


def open_target(load: dict[str, Any]) -> "Target":
    from speculative.loading.target import Target

    return Target.open(load["target"], LoadOptions.among(load))


def open_pinned(
    load: dict[str, Any], revision_of: Callable[[str], str | None]
) -> tuple["Target", dict[str, Any]]:
    """For a run that may resume: also gives all of `load`'s keywords, with no moving names."""
    from speculative.drafters.registry import pinned_draft
    from speculative.kernels import default_dtype
    from speculative.loading.names import pinned

    load = LOAD_DEFAULTS | load
    load |= {name: pinned(load[name]) for name in ("target", "vocabulary")}
    load["draft"] = pinned_draft(load["draft"])
    load["dtype"] = load["dtype"] or default_dtype()  # A run may resume on other hardware.
    target = open_target(load | {"revision": load["revision"] or revision_of(load["target"])})
    return target, load | {"revision": target.checkpoint.revision}


def run_identity(load: dict[str, Any], options: Options) -> dict[str, Any]:
    """The settings as plain values. A user's object is represented by its gin lines."""
    values = load | options.keywords
    del values["revision"]  # The target's fingerprint holds the revision.
    values |= {name: getattr(options.inherited, name) or None for name in _CHECKPOINT_LENGTHS}
    return {name: value if _is_literal(value) else _user_lines() for name, value in values.items()}


def to_gin(calls: Calls) -> str:
    """A config that gives these settings with no other file."""
    values = {f"{call}.{name}": value for call in calls for name, value in calls[call].items()}
    literal = [f"{name} = {value!r}" for name, value in values.items() if _is_literal(value)]
    return "\n".join([*(_user_lines() if len(literal) < len(values) else ()), *literal, ""])


def _is_literal(value: object) -> bool:
    if isinstance(value, dict):
        return _is_literal([*value, *value.values()])
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return isinstance(value, str | int | float | None)


def _user_lines() -> list[str]:
    """The user's imports and bindings, and the references to their own objects."""
    lines = gin.config_str(max_line_length=10**6).splitlines()
    built_in = re.compile(rf"#|$|(speculative\.)?({'|'.join(_KEYWORDS)})\.(?!\w+ = .*@)")
    return [line for line in lines if not built_in.match(line)]


def _read_gin(files: list[str], bindings: list[str]) -> dict[str, dict[str, Any]]:
    gin.clear_config()
    for file in files:
        if not _url(file):
            packaged = [str(path.relative_to(CONFIGS)) for path in CONFIGS.rglob("*.gin")]
            raise Error(f"There is no gin_file {file}; {suggestion(file, packaged)}")
    if files or bindings:
        # So that gin can import a user's drafter from the working folder or the gin file's.
        sys.path += [os.getcwd(), *(os.path.dirname(os.path.abspath(file)) for file in files)]
    logging.disable(logging.ERROR)  # Gin logs its search paths before it raises.
    try:
        for file in files:
            gin.parse_config_file(_url(file))
        gin.parse_config(_include_urls("\n".join(map(_quoted, bindings))))
        bound = {call: gin.get_bindings(f"speculative.{call}") for call in _KEYWORDS}
    except Exception as error:  # Gin passes on whatever an import or a constructor raises.
        if unknown := re.search(r"No configurable matching (?:reference )?'@?([^'(]+)", str(error)):
            remedy = "use load, generate, evaluate, or a name that a gin file imports."
            raise Error(f"There is no gin name {unknown[1]}; {remedy}") from error
        place = re.search(r'In file "(.+)", line (\d+)', str(error))
        where = f" at line {place[2]} of {place[1]}" if place else ""
        raise Error(f"The gin config fails{where} ({first_line(error)}); correct it.") from error
    finally:
        logging.disable(logging.NOTSET)

    known = [f"{call}.{name}" for call, names in _KEYWORDS.items() for name in names]
    for name in (f"{call}.{keyword}" for call in bound for keyword in bound[call]):
        if name not in known:
            moved = [other for other in known if other.endswith(name[name.index(".") :])]
            raise Error(f"There is no gin name {name}; {suggestion(name, moved or known)}")
    return bound


def _url(path: str) -> str | None:
    """Gin opens a plain path itself, in the locale's encoding, and leaves a URL to `_open_url`."""
    if is_remote(path):
        return path if read_file(path) is not None else None
    return next((f"file://{file}" for file in (path, CONFIGS / path) if os.path.isfile(file)), None)


def _include_urls(config: str) -> str:
    return _INCLUDE.sub(lambda m: m[1] + repr(url) if (url := _url(m[3])) else m[0], config)


@gin.config.register_file_reader(lambda path: path.startswith(("file://", "gs://")))
def _open_url(url: str) -> io.StringIO:
    path = url.removeprefix("file://")
    content = read_file(path)
    if content is None:
        raise FileNotFoundError(f"There is no file {path}")
    file = io.StringIO(_include_urls(content.decode("utf-8-sig")), newline=None)
    file.name = path  # For gin's messages.
    return file


def _quoted(binding: str) -> str:
    """Restores the quotes that a shell strips from a string value."""
    name, equals, value = binding.partition("=")
    if equals and not value.strip().startswith(("@", "%")):
        try:
            ast.literal_eval(value.strip())
        except (ValueError, SyntaxError):
            return f"{name}={value.lstrip()!r}"
    return binding
