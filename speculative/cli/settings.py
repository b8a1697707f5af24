"""Merges gin and flags. Gin's names are `load.*`, `generate.*` and `evaluate.*`."""

import ast
import io
import logging
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gin

from speculative.cli.flags import Arguments
from speculative.errors import Error, first_line
from speculative.io.storage import is_remote, read_file
from speculative.options import DECLARATIONS, LoadOptions, Options
from speculative.options.validation import parse_literal, suggestion
from speculative.runs import replay
from speculative.runs.identity import LOAD_DEFAULTS
from speculative.runs.replay import Calls, Origin, is_literal

if TYPE_CHECKING:
    from speculative.loading.target import Target

_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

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
_INCLUDE = re.compile(r"""^(include\s+)(['"])(.+?)\2""", re.MULTILINE)


@replay.importing()
def read(arguments: Arguments, needs_target: bool = True) -> Calls:
    """The keywords that were given for each call. A flag overrides gin."""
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
    calls = replay.with_stored_objects(calls)
    Options.check_given(calls["generate"])
    LoadOptions.among(calls["load"])
    if needs_target and "target" not in calls["load"]:
        raise Error("No target was named; add --target google-t5/t5-small, or a gin_file.")
    return calls


def open_target(load: dict[str, Any]) -> "Target":
    from speculative.loading.target import Target

    return Target.open(load["target"], LoadOptions.among(load))


def origin(calls: Calls) -> Origin:
    """How the gin config that `read` parsed made the user's own objects among `calls`."""
    references: dict[int, str] = {}

    def note(value: object, written: object) -> None:
        if isinstance(written, gin.config.ConfigurableReference):
            if repr(written).startswith("%"):
                note(value, gin.query_parameter(repr(written)))
            else:
                references[id(value)] = repr(written)
        elif isinstance(written, list | tuple) and isinstance(value, list | tuple):
            for pair in zip(value, written, strict=False):
                note(*pair)

    for call, keywords in calls.items():
        bound = gin.get_bindings(f"speculative.{call}", resolve_references=False)
        for name in keywords.keys() & bound.keys():
            if not is_literal(keywords[name]):  # Otherwise a flag may have replaced gin's value.
                note(keywords[name], bound[name])
    lines = gin.config_str(max_line_length=10**6).splitlines()
    built_in = re.compile(rf"#|$|(speculative\.)?({'|'.join(_KEYWORDS)})\.(?!\w+ = .*@)")
    return Origin([line for line in lines if not built_in.match(line)], references)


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
    config = replay.add_import_paths(content.decode("utf-8-sig"))
    file = io.StringIO(_include_urls(config), newline=None)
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
