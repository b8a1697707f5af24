"""usage: speculative evaluate --target MODEL --output_dir DIR [--task TASK] [flags]

Decodes a task or a file plainly and with each draft, and writes predictions.jsonl,
metrics.json, a table and config.gin. Run it again to resume. For example:

  speculative evaluate --gin_file=pairs/t5_large_small.gin --task wmt_ende \\
      --input newstest2014.jsonl --limit 100 --output_dir runs/wmt
  speculative evaluate --target my-t5 --input test.en --references test.de \\
      --metric bleu --metric chrf --output_dir runs/mine
  speculative evaluate --target my-t5 --draft copy --draft self --gamma 4 \\
      --input test.en --output_dir runs/paired
  speculative evaluate --target my-chat-model --task spec_bench --input question.jsonl \\
      --limit 8 --output_dir runs/spec_bench
"""

import json

from speculative.cli import flags, hosts, settings
from speculative.evaluation import pipeline

FLAGS = (
    *flags.TARGET,
    flags.texts("draft", "As for generate. Repeat it to compare others with the first."),
    *flags.without(flags.DRAFT, "draft"),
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
    config = pipeline.check(calls)
    hosts.join(arguments)
    print(json.dumps(pipeline.run(config, calls, settings.origin(calls)), indent=1))
