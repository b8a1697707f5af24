"""usage: speculative score --target MODEL [flags] [INPUT OUTPUT ...]

Prints the target's log-probabilities of given outputs, as JSON Lines: of each OUTPUT
after the one INPUT, or of each pair in a file. For example:

  speculative score --target google/flan-t5-base "Is the sky green?" yes no
  speculative score --target google-t5/t5-base --input pairs.jsonl --field en \\
      --output_field de --prefix "translate English to German: "
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from speculative.cli import flags, hosts, settings
from speculative.cli.inputs import LARGEST_WINDOW, Source, input_path, open_inputs
from speculative.errors import Error
from speculative.io import progress
from speculative.io.inputs import Column, Row
from speculative.options import LoadOptions, Options

if TYPE_CHECKING:
    from speculative.engine.scoring import Pair

FLAGS = (
    *flags.TARGET,
    *flags.INPUT,
    flags.text("outputs", "A file of outputs, row for row. Default: a field of the input's file."),
    flags.text("output_field", "The field that holds the output. Default: output, beside input."),
    flags.PREFIX,
    *flags.of_options("prompt"),
    *flags.without(flags.of_options("sizes"), "max_new_tokens"),
    flags.switch("json", "Print JSON Lines, as is the default."),
    *flags.HARDWARE,
    *hosts.FLAGS,
    *flags.GIN,
)
_FIRST_WINDOW = 64
_SCORING_OPTIONS = (
    "chat", "chat_template_kwargs", "source_lang", "target_lang", "max_input_tokens", "batch_size",
)  # fmt: skip


def run(arguments: flags.Arguments) -> None:
    calls = settings.read(arguments)
    load = calls["load"]
    given = calls["generate"]
    options = Options(**{name: given[name] for name in _SCORING_OPTIONS if name in given})
    source = _open_pairs(arguments, options.chat)
    single_host = hosts.join(arguments)
    target = settings.open_target(load)
    source.refuse_long_inputs(target, options)

    from speculative.generator import load_generators

    (generator,) = load_generators(target, ["none"], LoadOptions.among(load))

    def pairs() -> Iterator[tuple[int, "Pair"]]:
        for line, (text, output), *_ in source.rows(generator.tokenizer):
            labels = f"Line {line}", f"The output of line {line}"
            yield line, generator.input_processor.scored(text, output, options, labels)

    with progress.bar("Scoring", source.total) as advance:
        for window in source.windows(pairs(), _FIRST_WINDOW, LARGEST_WINDOW, single_host):
            scores = generator.scores([pair for _, pair in window], options.batch_size)
            with progress.paused():
                for (line, _), score in zip(window, scores, strict=True):
                    print(json.dumps({"line": line, **score._asdict()}), flush=True)
            advance(len(window))


def _open_pairs(arguments: flags.Arguments, chat: bool) -> Source:
    given = arguments.flags
    path = input_path(arguments)
    if path is None:
        text, *outputs = arguments.texts
        if not outputs:
            raise Error("There is an input and no output; give at least one after it.")
        rows = [Row(n, (given.get("prefix", "") + text, o)) for n, o in enumerate(outputs, 1)]
        return Source(lambda tokenizer: iter(rows), len(rows))
    if "outputs" in given:
        column = Column(given["outputs"], given.get("output_field"))
    else:
        arguments = dataclasses.replace(arguments, flags={"field": "input"} | given)
        column = Column(path, given.get("output_field", "output"))
    return open_inputs(arguments, chat, [column], answers_rows=True)
