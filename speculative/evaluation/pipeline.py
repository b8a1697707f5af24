"""`speculative.evaluate`, and the run that it shares with the command."""

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from speculative.errors import Error, logger
from speculative.evaluation import format_1, given_inputs
from speculative.evaluation.config import EvalConfig
from speculative.evaluation.datasets import read_dataset
from speculative.options import DECLARATIONS, LOAD_DECLARATIONS, LoadOptions, Options, remedy_for
from speculative.options.loading import is_name
from speculative.options.validation import require
from speculative.runs import replay, resuming
from speculative.runs.identity import open_pinned, run_identity
from speculative.runs.replay import Calls, Origin
from speculative.runs.resuming import Json
from speculative.runs.run_folder import COMPARISON_FORMAT, RunFolder

if TYPE_CHECKING:
    from speculative.drafters.registry import Draft
    from speculative.loading.target import Name

_KEYWORDS = {
    "load": LOAD_DECLARATIONS.keys(),
    "generate": DECLARATIONS.keys(),
    "evaluate": {field.name for field in dataclasses.fields(EvalConfig)} - {"input"},
}


def evaluate(
    target: "Name",
    drafts: "Draft | Sequence[Draft]",
    inputs: "Iterable[Any] | Name | None",
    output_dir: "Name",
    **options: Any,
) -> Json:
    """Decodes each batch plainly and with each draft, and returns the content of metrics.json.

    The same call resumes a run that was stopped. docs/evaluation.md has more.

    Args:
        drafts: Any that `load` takes. The others are compared with the first.
        inputs: A file, a list of `generate`'s inputs or of rows as dictionaries, or None for the
            data of a `task`.
        options: The keywords of `load` and `generate`, and the command's other flags. With a list
            of inputs, `references` has a text, or a list of texts, for each.
    """
    for name, value in {"target": target, "output_dir": output_dir}.items():
        require(name, value, is_name(value), "a name or a path")
    known = [name for names in _KEYWORDS.values() for name in names]
    for name in options.keys() - known:
        raise Error(f"evaluate has no option {name}; {remedy_for(name, known)}")
    calls = {
        call: {name: _without_paths(value) for name, value in options.items() if name in names}
        for call, names in _KEYWORDS.items()
    }
    Options.check_given(calls["generate"])
    LoadOptions.among(calls["load"])
    calls["load"] |= {"target": os.fspath(target), "draft": _without_paths(drafts)}
    calls["evaluate"]["output_dir"] = os.fspath(output_dir)
    if isinstance(inputs, str | os.PathLike):
        calls["evaluate"]["input"] = os.fspath(inputs)
    elif inputs is not None:
        calls["evaluate"] = given_inputs.stored(inputs, calls["evaluate"])
    return run(check(calls), calls, Origin())


def check(calls: Calls) -> EvalConfig:
    """Checks the settings that can be checked without opening a model."""
    config = EvalConfig(**calls["evaluate"])
    if not config.output_dir:
        raise Error("No output_dir was named; add --output_dir runs/first.")
    if calls["generate"].get("num_return_sequences", 1) != 1:
        raise Error("evaluate scores one output for each input; leave num_return_sequences out.")
    if not (drafts := _drafts(calls["load"])):
        raise Error("The list of drafts is empty; give at least one, or none for plain decoding.")
    if len(drafts) > 1 and calls["generate"].get("gamma") == 0:
        raise Error("Nothing drafts at gamma 0, so there is nothing to compare; raise gamma.")
    return config


def run(config: EvalConfig, calls: Calls, origin: Origin) -> Json:
    from speculative.evaluation.table import to_table
    from speculative.profiling import markup

    drafts = _drafts(calls["load"])
    load = calls["load"] | {"draft": drafts if len(drafts) > 1 else drafts[0]}
    given = calls["generate"] | {"num_return_sequences": 1}
    with RunFolder(config.output_dir, "predictions.jsonl") as folder:
        summary = _evaluate(folder, config, load, given, origin)
        folder.write("metrics.json", json.dumps(summary, indent=1) + "\n")
        table = to_table(summary, folder.manifest["settings"])
        folder.write("metrics.md", markup.to_markdown(table))
        folder.write("metrics.tex", markup.to_latex(table, label=str(folder.folder).split("/")[-1]))
    return summary


def _evaluate(
    folder: RunFolder, config: EvalConfig, load: Json, given: Json, origin: Origin
) -> Json:
    from speculative.evaluation.evaluator import Evaluator, Prediction
    from speculative.processing.input_processor import InputProcessor
    from speculative.runs import provenance

    manifest = folder.read_manifest()
    config, given, reader = format_1.migrate_command(manifest, config, given)
    target, load = open_pinned(load, folder.revision_of)
    defaults = config.spec.lengths | resuming.kept_defaults(manifest)
    options = target.options(config.keywords | given, batch_size=1, seed=0, **defaults)
    version = resuming.input_version(manifest)
    dataset = read_dataset(config, InputProcessor.of(target, version), options, reader)
    metrics = config.metrics(dataset)

    is_as_typed = origin.lines and origin.lines in manifest.get("settings", {}).values()
    identity = run_identity(load, options, origin.as_typed if is_as_typed else origin.describe)
    identity |= config.identity | resuming.input_setting(version)
    # The run records a digest and no path, so the data's file may move but not change.
    identity["examples' SHA-256"] = dataset.fingerprint
    keywords = options.keywords
    if options.inherited.min_length:  # Even min_new_tokens = 0 would override min_length.
        del keywords["min_new_tokens"]
    models = provenance.of_model(load["target"], *target)
    objects = provenance.of_objects(load | keywords)
    drafts = _drafts(load)
    records = folder.resume(identity, Options().keywords, models | objects, Prediction)
    if manifest and (unknown := objects.keys() - manifest["models"].keys()):
        message = "%s has no fingerprint of %s. If that may have changed, name another output_dir."
        logger.warning(message, folder.folder, min(unknown))
    if len(drafts) > 1:
        folder.update_manifest(format=COMPARISON_FORMAT)
    if code := provenance.code_of(load | keywords):
        folder.update_manifest(code=code)

    def write_config() -> None:
        own = config.given | {"output_dir": str(folder.folder)}
        calls = {"load": load, "generate": keywords, "evaluate": own}
        text, pickles = replay.to_gin(calls, origin, prefix=f"{folder.folder}/")
        for name, content in pickles.items():
            folder.write(name, content)
        folder.write("config.gin", text)

    evaluator = Evaluator(folder, dataset, options, drafts, records)
    return evaluator.run(target, LoadOptions.among(load), write_config, metrics)


def _drafts(load: Json) -> list[Any]:
    drafts = load.get("draft", "auto")
    return [*drafts] if type(drafts) in (list, tuple) else [drafts]  # A NamedTuple is one drafter.


def _without_paths(value: object) -> object:
    """Path objects become text, which a run folder can store."""
    if type(value) in (list, tuple):
        return [*map(_without_paths, value)]  # type: ignore[call-overload]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
