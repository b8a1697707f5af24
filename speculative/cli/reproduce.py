"""usage: speculative reproduce [table1 … table5 figure1 … figure5 beyond] [flags]

Makes the paper's tables and figures, all of them if none is named, and report.html.
Run it again to resume. Table 1 and Figures 2 to 4 need no model. For example:

  speculative reproduce --output_dir paper --wmt newstest2013.jsonl \\
      --cnn articles.jsonl --lm1b heldout.txt
"""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from speculative.cli import flags, hosts
from speculative.errors import Error, logger, require_extra
from speculative.options import check_placement
from speculative.reproduction.items import ITEMS, Need
from speculative.reproduction.setting import DIALOG, DRAFTS, SCALES
from speculative.validation import require, require_choice, require_whole, suggestion

if TYPE_CHECKING:
    from speculative.evaluation.run_folder import RunFolder
    from speculative.reproduction.study import Study

FLAGS = (
    flags.OUTPUT_DIR,
    flags.text("scale", "paper (T5-XXL; the default on a TPU) or laptop (T5-large)."),
    flags.text("wmt", "A file with the fields en and de. Default: TensorFlow Datasets."),
    flags.text("cnn", "A file with the fields article and highlights. Default: the same."),
    flags.text("lm1b", "A file with a sentence a line. Default: the same."),
    flags.TFDS_DATA_DIR,
    *flags.TARGET,
    flags.texts("draft", "In place of T5-small; repeat it for T5-base and T5-large."),
    flags.text("lm_target", "The decoder-only target. Default: GPT-2."),
    flags.text("lm_draft", "The decoder-only draft. Default: DistilGPT2."),
    flags.text("chat_target", "Stands in for LaMDA, or none. Default: SmolLM2-1.7B-Instruct."),
    flags.texts("chat_draft", "Its drafts; repeatable. Default: SmolLM2-135M and -360M."),
    flags.whole("alpha_tokens", "Tokens that each α is measured on. Default 10000."),
    flags.whole("sentences", "Sentences timed for each row of Table 2. Default: by the scale."),
    flags.whole("articles", "Articles timed for each row of Table 2. Default: by the scale."),
    *flags.HARDWARE,
    *hosts.FLAGS,
)
_FILES = {"EnDe": "wmt", "CNNDM": "cnn", "lm1b": "lm1b"}


def run(arguments: flags.Arguments) -> None:
    given = arguments.flags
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
    require("draft", drafts, len(drafts) <= len(DRAFTS), "at most three models")
    if "none" in (*drafts, given.get("lm_draft"), *given.get("chat_draft", [])):
        raise Error("The tables measure drafts, so none cannot be one; name a model.")
    needs = [need for name in names for need in ITEMS[name].needs]
    if given.get("chat_target") == "none":
        needs = [need for need in needs if need.task != DIALOG]
    for flag in sorted({_FILES[need.task] for need in needs if need.task in _FILES} - given.keys()):
        require_extra("seqio", f"Without --{flag} FILE, reading its data", "seqio", "tensorflow")
    hosts.join(arguments)

    from speculative.evaluation.run_folder import RunFolder
    from speculative.reproduction import ledger, report

    with RunFolder(given["output_dir"], ledger.LOG) as folder:
        study = _open_study(given, folder, needs) if needs else None
        for name in names:
            report.make(name, study, folder)
            folder.write("report.html", report.page(folder.folder))
            logger.info("Made %s.", name)
    print(f"{folder.folder}/report.html")


def _open_study(given: dict[str, Any], folder: "RunFolder", needs: list[Need]) -> "Study":
    import jax

    from speculative.evaluation import provenance, seqio_tasks
    from speculative.loading.names import pinned
    from speculative.reproduction import ledger, report
    from speculative.reproduction.materials import Materials
    from speculative.reproduction.study import Study

    usual = SCALES[given.get("scale", "paper" if jax.default_backend() == "tpu" else "laptop")]
    changes: dict[str, Any] = {name: pinned(given[name]) for name in vars(usual) if name in given}
    for name in changes.keys() & {"draft", "chat_draft"}:
        changes[name] = tuple(map(pinned, changes[name]))
    scale = dataclasses.replace(usual, **changes)
    placement = {flag.name: given[flag.name] for flag in flags.HARDWARE if flag.name in given}
    check_placement(**placement)
    # Sample sizes may change between runs: more pieces are measured, or fewer are used.
    models = {name: getattr(scale, name) for name in ("target", "draft", "lm_target", "lm_draft")}
    unset = dict.fromkeys(flag.name for flag in flags.HARDWARE)
    vocabulary = pinned(given.get("vocabulary"))
    seqio_tasks.use_data_folder(given.get("tfds_data_dir"))
    begun = folder.begun().get("models", {}).get(scale.target, {})
    revision = given.get("revision") or begun.get("revision")
    files = {task: given.get(flag) for task, flag in _FILES.items()}
    materials, tasks = (
        Materials(scale, files, vocabulary, revision, placement),
        {n.task for n in needs},
    )
    identity = models | unset | placement | {"vocabulary": vocabulary}
    records = folder.resume(identity, {}, materials.fingerprints(sorted(tasks)), ledger.RECORD)
    data = {task: materials.data(task).fingerprint for task in sorted(tasks)}
    about = {"device": provenance.device_name()} | placement | provenance.versions()
    if folder.writes:
        folder.folder.write(report.ABOUT, json.dumps(about))
    return Study(materials, ledger.Ledger(folder, records, needs, data))
