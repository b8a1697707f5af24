"""usage: speculative reproduce [table1 … table5 figure1 … figure5 beyond] [flags]

Makes the paper's tables and figures, all of them if none is named, and report.html.
Run it again to resume. Table 1 and Figures 2 to 4 need no model. For example:

  speculative reproduce --output_dir paper --wmt newstest2013.jsonl \\
      --cnn articles.jsonl --lm1b heldout.txt
"""

import dataclasses
from typing import TYPE_CHECKING, Any

from speculative.cli import flags, hosts, settings
from speculative.errors import Error, logger, require_extra
from speculative.options import LoadOptions
from speculative.options.validation import require, require_choice, require_whole, suggestion
from speculative.reproduction.setting import (
    CHAT_DRAFTS,
    DIALOG,
    DRAFTS,
    FILE_FLAGS,
    ITEMS,
    LOG,
    SCALES,
    Measurement,
)

if TYPE_CHECKING:
    from speculative.reproduction.experiments import Experiments
    from speculative.runs.replay import Origin
    from speculative.runs.run_folder import RunFolder

FLAGS = (
    flags.OUTPUT_DIR,
    flags.text("scale", "paper (T5-XXL; the default on a TPU) or laptop (T5-large)."),
    flags.text("wmt", "A file with the fields en and de. Default: TensorFlow Datasets."),
    flags.text("cnn", "A file with the fields article and highlights. Default: the same."),
    flags.text("lm1b", "A file with a sentence a line. Default: the same."),
    flags.TFDS_DATA_DIR,
    *flags.TARGET,
    flags.texts("draft", "In place of T5-small, -base and -large in turn; any drafts for beyond."),
    flags.text("lm_target", "The decoder-only target. Default: GPT-2."),
    flags.text("lm_draft", "The decoder-only draft. Default: DistilGPT2."),
    flags.text("chat_target", "Stands in for LaMDA, or none. Default: SmolLM2-1.7B-Instruct."),
    flags.texts("chat_draft", "Its drafts; repeatable. Default: SmolLM2-135M and -360M."),
    flags.whole("alpha_tokens", "Tokens that each α is measured on. Default 10000."),
    flags.whole("sentences", "Sentences timed for each row of Table 2. Default: by the scale."),
    flags.whole("articles", "Articles timed for each row of Table 2. Default: by the scale."),
    *flags.HARDWARE,
    *hosts.FLAGS,
    *flags.GIN,
)


def run(arguments: flags.Arguments) -> None:
    calls = settings.read(arguments, needs_target=False)
    for name in calls["generate"]:
        raise Error(f"reproduce decodes as the paper did; leave generate.{name} out.")
    given = arguments.flags | calls["load"]
    if "draft" in given and type(given["draft"]) not in (list, tuple):
        given["draft"] = [given["draft"]]
    for name in arguments.texts:
        if name not in ITEMS:
            raise Error(f"The paper has no {name}; {suggestion(name, ITEMS)}")
    names = [name for name in ITEMS if name in arguments.texts or not arguments.texts]
    if not given.get("output_dir"):
        raise Error("No output_dir was named; add --output_dir paper.")
    require_choice("scale", given.get("scale", "laptop"), SCALES)
    for name in given.keys() & {"alpha_tokens", "sentences", "articles"}:
        require_whole(name, given[name], 1)
    drafts = given.get("draft", [])
    if None in drafts or "none" in (*drafts, given.get("lm_draft"), *given.get("chat_draft", [])):
        raise Error("The tables measure drafts, so none cannot be one; name a model.")
    planned = {measurement for name in names for measurement in ITEMS[name].measurements}
    if not _is_only_beyond(planned):
        require("draft", drafts, len(drafts) <= len(DRAFTS), "at most three, except for beyond")
        if "auto" in (*drafts, given.get("lm_draft"), *given.get("chat_draft", [])):
            raise Error("The paper's tables need a fixed draft, so only beyond takes auto.")
    chat_drafts = given.get("chat_draft", [])
    require("chat_draft", chat_drafts, len(chat_drafts) <= len(CHAT_DRAFTS), "at most three")
    if given.get("chat_target") == "none":
        planned = {measurement for measurement in planned if measurement.task != DIALOG}
    for flag in sorted({FILE_FLAGS[m.task] for m in planned if m.task != DIALOG} - given.keys()):
        require_extra("seqio", f"Without --{flag} FILE, reading its data", "seqio", "tensorflow")
    hosts.join(arguments)

    from speculative.reproduction import report
    from speculative.runs.run_folder import RunFolder

    with RunFolder(given["output_dir"], LOG) as folder:
        experiments = _resume(given, settings.origin(calls), folder, planned) if planned else None
        for name in names:
            report.make(name, experiments, folder)
            folder.write("report.html", report.page(folder.folder))
            logger.info("Made %s.", name)
    print(f"{folder.folder}/report.html")


def _is_only_beyond(planned: set[Measurement]) -> bool:
    return all(measurement.kind == "methods" for measurement in planned)


def _resume(
    given: dict[str, Any], origin: "Origin", folder: "RunFolder", planned: set[Measurement]
) -> "Experiments":
    import jax

    from speculative.drafters.registry import pinned_draft
    from speculative.loading.names import pinned
    from speculative.reproduction import report
    from speculative.reproduction.experiments import Experiments, LoggedPiece
    from speculative.reproduction.loader import Loader, OwnDraft
    from speculative.runs import provenance
    from speculative.runs.draft_names import with_names

    drafts = [*given.get("draft", ())]
    named = with_names(drafts)
    own = {
        config.name: OwnDraft(config, draft, origin.own_lines)
        for config, draft in zip(named, drafts, strict=True)
        if not isinstance(config, str)
    }
    preset = SCALES[given.get("scale", "paper" if jax.default_backend() == "tpu" else "laptop")]
    changes: dict[str, Any] = {name: given[name] for name in vars(preset) if name in given}
    for name, value in changes.items():
        if name == "draft":
            changes[name] = tuple(pinned_draft(d) if isinstance(d, str) else d.name for d in named)
        elif name == "chat_draft":
            changes[name] = tuple(map(pinned_draft, value))
        elif name.endswith(("target", "draft")):  # These take words such as none too.
            changes[name] = pinned_draft(value)
    scale = dataclasses.replace(preset, **changes, own_drafts=changes.get("draft", ()))
    vocabulary = pinned(given.get("vocabulary"))
    revision = given.get("revision") or folder.revision_of(scale.target)
    loading = LoadOptions.among(given | {"vocabulary": vocabulary, "revision": revision})
    loader = Loader(scale, given, loading, own)
    # Sample sizes may change between runs: more pieces are measured, or fewer are used.
    identity = {name: getattr(scale, name) for name in ("target", "draft", "lm_target", "lm_draft")}
    identity |= {flag.name: given.get(flag.name) for flag in flags.HARDWARE}
    if _is_only_beyond(planned):  # Its log keys name their drafts, so any draft may join a run.
        suits_tables = len(scale.draft) <= len(DRAFTS) and "auto" not in scale.draft
        first = scale.draft if suits_tables else preset.draft
        identity["draft"] = folder.read_manifest().get("settings", {}).get("draft", first)
    models = loader.fingerprints(planned)
    records = folder.resume(identity | {"vocabulary": vocabulary}, {}, models, LoggedPiece)
    if code := provenance.code_of({"draft": drafts}):
        folder.update_manifest(code=folder.manifest.get("code", {}) | code)
    experiments = Experiments(loader, folder, records, planned)
    hardware = {flag.name: given[flag.name] for flag in flags.HARDWARE if flag.name in given}
    about = {"device": provenance.device_name()} | hardware | provenance.versions()
    if folder.is_writer:  # `folder.write` would store run.json before any work is done.
        report.record_set_up(folder.folder, about)
    return experiments
