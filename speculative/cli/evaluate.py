"""usage: speculative evaluate --target MODEL --output_dir DIR [--task TASK] [flags]

Decodes a task or a file plainly and speculatively, and writes predictions.jsonl,
metrics.json and config.gin. Run it again to resume. For example:

  speculative evaluate --gin_file=pairs/t5_large_small.gin --task wmt_ende \\
      --input newstest2014.jsonl --limit 100 --output_dir runs/wmt
  speculative evaluate --target my-t5 --input test.en --references test.de \\
      --metric bleu --metric chrf --output_dir runs/mine
  speculative evaluate --target my-chat-model --task spec_bench --input question.jsonl \\
      --limit 8 --output_dir runs/spec_bench
"""

import json
from typing import TYPE_CHECKING

from speculative.cli import flags, hosts, settings
from speculative.errors import Error, logger
from speculative.evaluation import format_1
from speculative.evaluation.config import EvalConfig
from speculative.evaluation.datasets import read_dataset
from speculative.options import Options
from speculative.runs import resuming

if TYPE_CHECKING:
    from speculative.runs.resuming import Json
    from speculative.runs.run_folder import RunFolder

FLAGS = (
    *flags.TARGET,
    *flags.DRAFT,
    flags.text("task", "wmt_ende, cnn_dailymail, lm1b, spec_bench, or a seqio Task or Mixture."),
    flags.OUTPUT_DIR,
    flags.text("split", "Default: validation, or test for lm1b."),
    flags.MODULE_IMPORT,
    flags.TFDS_DATA_DIR,
    flags.text("input", "A local file, in place of TensorFlow Datasets."),
    *flags.without(flags.INPUT, "input"),
    flags.text("group_by", "A field of the input. Each of its values gets figures of its own."),
    flags.texts("references", "A file of references, row for row. Repeat the flag for several."),
    flags.text("reference_field", "The field or column that holds the reference output."),
    flags.texts("metric", "bleu, chrf, rouge or exact_match; repeatable. Default: the task's."),
    flags.text("bleu_tokenizer", "sacreBLEU's name for it. Default: by the references' script."),
    flags.IGNORE_ROW_SETTINGS,
    flags.PREFIX,
    *flags.of_options("prompt", "sampling", "controls", "config"),
    flags.whole("max_new_tokens", "Default: the task's, or as for generate."),
    flags.whole("max_input_tokens", "Cut longer inputs. Default: the task's, or no cut."),
    flags.whole("batch_size", "Inputs decoded together. Default 1."),
    *flags.of_options("beams"),
    *flags.HARDWARE,
    *hosts.FLAGS,
    *flags.GIN,
)


def run(arguments: flags.Arguments) -> None:
    flags.refuse_texts(arguments)
    calls = settings.read(arguments)
    config = EvalConfig(**calls["evaluate"])
    if not config.output_dir:
        raise Error("No output_dir was named; add --output_dir runs/first.")
    if calls["generate"].setdefault("num_return_sequences", 1) != 1:
        raise Error("evaluate scores one output for each input; leave num_return_sequences out.")
    hosts.join(arguments)

    from speculative.runs.run_folder import RunFolder

    with RunFolder(config.output_dir, "predictions.jsonl") as folder:
        summary = json.dumps(_evaluate(folder, config, calls), indent=1)
        folder.write("metrics.json", summary + "\n")
    print(summary)


def _evaluate(folder: "RunFolder", config: EvalConfig, calls: settings.Calls) -> "Json":
    from speculative.evaluation.evaluator import Evaluator, Prediction
    from speculative.processing.input_processor import InputProcessor
    from speculative.runs import provenance

    manifest = folder.read_manifest()
    config, given, reader = format_1.migrate_command(manifest, config, calls["generate"])
    target, load = settings.open_pinned(calls["load"], folder.revision_of)
    defaults = config.spec.lengths | resuming.kept_defaults(manifest)
    options = target.options(config.keywords | given, batch_size=1, seed=0, **defaults)
    version = resuming.input_version(manifest)
    dataset = read_dataset(config, InputProcessor.of(target, version), options, reader)
    metrics = config.metrics(dataset)

    identity = settings.run_identity(load, options) | config.identity
    identity |= resuming.input_setting(version)
    # In place of the data's path, so that a file may move but not change.
    identity["examples' SHA-256"] = dataset.fingerprint
    keywords = options.keywords
    if options.inherited.min_length:  # Even min_new_tokens = 0 would override min_length.
        del keywords["min_new_tokens"]
    gin_config = settings.to_gin({"load": load, "generate": keywords, "evaluate": config.given})
    models = provenance.of_model(load["target"], *target)
    objects = provenance.of_objects(load | keywords)
    if manifest and (unknown := objects.keys() - manifest["models"].keys()):
        message = "%s has no fingerprint of %s. If that may have changed, name another output_dir."
        logger.warning(message, folder.folder, min(unknown))
    models |= objects
    records = folder.resume(identity, Options().keywords, models, Prediction)
    return Evaluator(folder, dataset, options, records).run(target, load, gin_config, metrics)
