"""usage: speculative evaluate --target MODEL --output_dir DIR [--task TASK] [flags]

Decodes a task or a file plainly and speculatively, and writes predictions.jsonl,
metrics.json and config.gin. Run it again to resume. For example:

  speculative evaluate --gin_file=pairs/t5_large_small.gin --task wmt_ende \\
      --input newstest2014.jsonl --limit 100 --output_dir runs/wmt
  speculative evaluate --target my-t5 --input test.en --references test.de \\
      --metric bleu --metric chrf --output_dir runs/mine
"""

import json
from typing import TYPE_CHECKING, Any

from speculative import progress
from speculative.cli import flags, hosts, settings
from speculative.errors import Error, logger
from speculative.evaluation import format_1
from speculative.evaluation.job import Job
from speculative.options import Options, placement_of

if TYPE_CHECKING:
    from speculative.evaluation.run_folder import Json, RunFolder
    from speculative.evaluation.tasks import Dataset
    from speculative.loading.target import Target

FLAGS = (
    *flags.TARGET,
    *flags.DRAFT,
    flags.text("task", "wmt_ende, cnn_dailymail, lm1b, or a registered seqio Task or Mixture."),
    flags.OUTPUT_DIR,
    flags.text("split", "Default: validation, or test for lm1b."),
    flags.texts("module_import", "A Python module that registers seqio tasks."),
    flags.TFDS_DATA_DIR,
    flags.text("input", "A local file, in place of TensorFlow Datasets."),
    *flags.without(flags.INPUT, "input"),
    flags.texts("references", "A file of references, row for row. Repeat the flag for several."),
    flags.text("reference_field", "The field or column that holds the reference output."),
    flags.texts("metric", "bleu, chrf, rouge or exact_match; repeatable. Default: the task's."),
    flags.text("bleu_tokenizer", "sacreBLEU's name for it. Default: by the references' script."),
    flags.PREFIX,
    *flags.of_options("chat", "sampling", "controls", "config"),
    flags.whole("max_new_tokens", "Default: the task's, or as for generate."),
    flags.whole("max_input_tokens", "Cut longer inputs. Default: the task's, or no cut."),
    flags.whole("batch_size", "Inputs decoded together. Default 1."),
    *flags.of_options("beams"),
    *flags.HARDWARE,
    *hosts.FLAGS,
    *flags.GIN,
)
_SAVED_LENGTHS = ("max_length", "min_length")  # They have no keyword.


def run(arguments: flags.Arguments) -> None:
    flags.refuse_texts(arguments)
    calls = settings.read(arguments)
    job = Job(**calls["evaluate"])
    if calls["generate"].setdefault("num_return_sequences", 1) != 1:
        raise Error("evaluate scores one output for each input; leave num_return_sequences out.")
    hosts.join(arguments)

    from speculative.evaluation.run_folder import RunFolder

    with RunFolder(job.output_dir, "predictions.jsonl") as folder:
        summary = json.dumps(_evaluate(folder, job, calls), indent=1)
        folder.write("metrics.json", summary + "\n")
    print(summary)


def _evaluate(folder: "RunFolder", job: Job, calls: settings.Calls) -> "Json":
    from speculative.evaluation import evaluating, provenance
    from speculative.input_processor import InputProcessor
    from speculative.kernels import default_dtype
    from speculative.loading.names import pinned

    begun = folder.begun()
    is_format_1 = begun.get("format") == 1
    former = format_1.defaults_of(begun["settings"], calls["generate"]) if is_format_1 else {}
    load: dict[str, Any] = settings.LOAD_DEFAULTS | calls["load"]
    load |= {name: pinned(load[name]) for name in ("target", "draft", "vocabulary")}
    load["dtype"] = load["dtype"] or default_dtype()  # A run may resume on other hardware.
    # A run keeps its commit when the hub gets a newer one.
    first_used = begun.get("models", {}).get(load["target"], {})
    load["revision"] = load["revision"] or first_used.get("revision")
    target = settings.open_target(load)
    load["revision"] = target.checkpoint.revision
    options = target.options(former | calls["generate"], batch_size=1, seed=0, **job.lengths)
    dataset = job.read(InputProcessor.of(target), options, as_format_1=is_format_1)
    job.bleu_tokenizer = job.bleu_tokenizer or (format_1.BLEU_TOKENIZER if is_format_1 else None)
    metrics = job.metrics(dataset)

    identity = settings.identity({"load": load, "generate": options.keywords}) | job.identity
    del identity["revision"]  # It is among the models' fingerprints.
    identity |= {name: getattr(options.inherited, name) or None for name in _SAVED_LENGTHS}
    # In place of the data's path, so that a file may move but not change.
    identity["examples' SHA-256"] = dataset.fingerprint
    keywords = options.keywords
    if options.inherited.min_length:  # Even a 0 would take its place.
        del keywords["min_new_tokens"]
    config = settings.to_gin({"load": load, "generate": keywords, "evaluate": job.given})
    models = provenance.of_model(load["target"], *target)
    records = folder.resume(identity, Options().keywords, models, evaluating.PREDICTION)
    if [record["index"] for record in records] != list(range(len(records))):
        raise Error(f"{folder.folder}/predictions.jsonl was edited; name another output_dir.")
    measured = _complete(folder, records, target, load, dataset, options, config)
    known = measured | {"models": folder.manifest["models"]}
    return evaluating.summarise(dataset, metrics, records, options.batch_size or 1, known)


def _complete(
    folder: "RunFolder",
    records: list["Json"],
    target: "Target",
    load: dict[str, Any],
    dataset: "Dataset",
    options: Options,
    config: str,
) -> "Json":
    """Adds the missing records, and gives the figures that need the models."""
    from speculative.evaluation import evaluating, provenance
    from speculative.generator import load_generators

    draft, name = load["draft"], load["target"]
    if draft == "auto":  # Its choice can change, and a run keeps the one that it began with.
        is_first_release = folder.manifest.get("unverified")
        draft = folder.manifest.get(
            "draft", format_1.default_draft(name) if is_first_release else draft
        )
    if isinstance(draft, str) and draft != "auto":
        folder.require_models(provenance.of_draft(draft, name))
    left = len(dataset.examples) - len(records)
    if not left and (earlier := folder.read_json("metrics.json", evaluating.MEASURED)):
        kept = (*evaluating.MEASURED, "alpha_interval", "draft")
        return {figure: earlier.get(figure) for figure in kept}

    (generator,) = load_generators(target, [draft], **placement_of(load))
    if draft == "auto":  # One draft for the whole run, so that α and the timings describe it.
        generator = evaluating.with_one_draft(generator, dataset, options)
        folder.require_models(provenance.of_draft(generator.draft_name, name))
    folder.note(draft=generator.draft_name)
    logger.info("Draft: %s.", generator.draft_name)
    with progress.bar("Decoding", left) as advance:
        for batch in evaluating.predict(generator, dataset, options, len(records)):
            if not records:
                folder.write("config.gin", config)
            folder.append(batch)
            records += batch
            advance(len(batch))
    return evaluating.measure(generator, dataset, options, records) | {
        "draft": generator.draft_name
    }
