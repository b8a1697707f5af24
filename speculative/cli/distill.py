"""usage: speculative distill --target MODEL --input FILE --output_dir DIR [flags]

Trains a draft on what the target writes for your inputs, which need no references. The
folder is then a --draft. Run it again to resume. For example:

  speculative distill --target google/flan-t5-base --input english.txt \\
      --prefix "translate English to German: " --minutes 20 --output_dir drafts/german
"""

import dataclasses
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from speculative.cli import flags, settings
from speculative.cli.inputs import open_inputs
from speculative.distillation.config import DEFAULT_MINUTES, DistillConfig
from speculative.errors import Error
from speculative.evaluation.config import EvalConfig
from speculative.options import LoadOptions, Options

if TYPE_CHECKING:
    from speculative.loading.target import Target

FLAGS = (
    *flags.TARGET,
    flags.text("output_dir", "The local folder to write the draft to."),
    flags.text("student", "auto (default), sibling, head, or a small model of your own to train."),
    flags.number("minutes", f"The time for everything. Default {DEFAULT_MINUTES}."),
    flags.number("learning_rate", "As a share of each tensor's size. Default: the student's."),
    *flags.INPUT,
    flags.PREFIX,
    flags.text("task", "In place of input: wmt_ende, cnn_dailymail, lm1b or a seqio Task."),
    flags.text("split", "The task's split. Default: train."),
    flags.MODULE_IMPORT,
    flags.TFDS_DATA_DIR,
    *flags.without(flags.of_options("prompt", "sampling", "controls"), "verifier", "lenience"),
    *flags.of_options("config"),
    flags.whole("max_new_tokens", "The longest output to learn from. Default 256."),
    flags.whole("max_input_tokens", "Cut longer inputs. Default 1024."),
    flags.whole("batch_size", "Inputs that the target writes for together."),
    *flags.HARDWARE,
    *flags.GIN,
)
_TASK_FLAGS = ("task", "split", "module_import", "tfds_data_dir")


def run(arguments: flags.Arguments) -> None:
    began = time.monotonic()
    given = arguments.flags
    calls = settings.read(arguments)
    own = {field.name for field in dataclasses.fields(DistillConfig)}
    config = DistillConfig(**{name: given[name] for name in own & given.keys()})
    if given.get("task") == "spec_bench":
        raise Error("spec_bench is for evaluate; give distill other inputs, with --input FILE.")
    if "task" in given and ("input" in given or arguments.texts):
        raise Error("Both a task and input were given; leave one of them out.")
    if "task" not in given and (stray := given.keys() & _TASK_FLAGS):
        raise Error(f"{min(stray)} goes with a task; add --task, or leave it out.")
    chat = calls["generate"].get("chat", False)

    from speculative.distillation import pipeline as distillation

    version = distillation.input_version(config)
    source = None if "task" in given else open_inputs(arguments, chat, version=version)
    load = calls["load"]
    target = distillation.open_target(config, load["target"], LoadOptions.among(load))
    options = distillation.writing_options(target, calls["generate"])
    if source is None:
        inputs = _task_inputs(given, target, options, version)
    else:
        inputs = ((f"Line {line}", each) for line, each in source.contents(target.tokenizer))
    done = distillation.run(config, target, options, inputs, LoadOptions.among(load), began)
    print(json.dumps(done.to_json(), indent=1))


def _task_inputs(
    given: dict[str, Any], target: "Target", options: Options, version: int
) -> Iterator[tuple]:
    from speculative.evaluation import seqio_tasks
    from speculative.processing.input_processor import InputProcessor

    names = given.keys() & {*_TASK_FLAGS, "field", "prefix", "limit"}
    keywords: dict[str, Any] = {"split": "train"} | {name: given[name] for name in names}
    task = EvalConfig(**keywords)
    found = seqio_tasks.stream_inputs(task, InputProcessor.of(target, version), options)
    return ((f"An example of {task.task}", tokens) for tokens in found)
