"""usage: speculative generate --target MODEL [flags] [TEXT ...]

Decodes each TEXT, or each line of --input or of standard input. For example:

  speculative generate --target google-t5/t5-large --draft google-t5/t5-small \\
      "translate English to German: The house is wonderful."
"""

import dataclasses
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from rich.console import Console

import speculative
from speculative import progress
from speculative.cli import display, flags, settings
from speculative.cli.inputs import Source, open_inputs
from speculative.cli.summary import Summary
from speculative.options import Options
from speculative.results import Result

if TYPE_CHECKING:
    from speculative.generator import Generator
    from speculative.running.batching import Prompt

FLAGS = (
    *flags.TARGET,
    flags.text(
        "draft",
        "A model, none, copy, random, an n-gram file or MODEL+copy. "
        "Default: the best known for the target, else copy.",
    ),
    flags.text("gamma", "Tokens drafted for each call of the target, or auto (default)."),
    *flags.DECODING,
    *flags.HARDWARE,
    *flags.INPUT,
    flags.PREFIX,
    flags.switch("json", "Print JSON Lines."),
    flags.switch("compare", "Also decode plainly, and compare the output and the time."),
    flags.switch("trace", "Show each block, with its tokens coloured by their origin."),
    *flags.GIN,
)


def run(arguments: flags.Arguments) -> None:
    load, options = settings.resolve(arguments)
    source = open_inputs(arguments)
    as_json, compare, trace = (arguments.flags.get(name) for name in ("json", "compare", "trace"))
    live = sys.stdout.isatty() and not (as_json or trace)
    # A person is waiting for each text, unless a file or a batch size asks for throughput.
    if source.typed or (live and arguments.texts and options.batch_size is None):
        options = dataclasses.replace(options, batch_size=1)
    streams = live and options.batch_size == 1

    generator = speculative.load(**load)
    summary = Summary()
    if trace:
        Console(stderr=True).print(display.LEGEND)
    shows_bar = not streams and source.total != 1
    with progress.bar("Decoding", source.total, shown=shows_bar) as advance:
        for line, result, plain in _decode(generator, source, options, streams, compare, advance):
            summary.add(result, plain)
            with progress.paused():
                if trace:
                    _print_trace(generator, result, Console(stderr=bool(as_json)))
                if as_json:
                    print(json.dumps(_to_json(line, result, plain)), flush=True)
                elif not streams:
                    print(display.printable(result.text), flush=True)
    print(*summary.lines(options, generator._programs.seconds), sep="\n", file=sys.stderr)


def _decode(
    generator: "Generator",
    source: Source,
    options: Options,
    streams: bool,
    compare: bool | None,
    advance: Callable[[int], None],
) -> Iterator[tuple[int, Result, Result | None]]:
    """Each input's line, its result and, when comparing, its plain result."""
    numbered, records = itertools.tee(source.records)
    prompts = generator._prompts((record.content for record in records), options)
    plains: Iterator[Result | None] = itertools.repeat(None)
    if compare:
        prompts, again = itertools.tee(prompts)
        plains = generator._results(again, dataclasses.replace(options, gamma=0))
    if streams:
        results = _streamed(generator, prompts, options)
    else:
        results = generator._results(prompts, options, advance)
    return zip((record.line for record in numbered), results, plains, strict=False)


def _streamed(
    generator: "Generator", prompts: Iterable["Prompt"], options: Options
) -> Iterator[Result]:
    for prompt in prompts:
        for piece, result in generator._stream(prompt, options):
            print(display.printable(piece), end="" if result is None else "\n", flush=True)
            if result is not None:
                yield result


def _to_json(line: int, result: Result, plain: Result | None) -> dict[str, object]:
    fields = {"line": line, **result.to_json()}
    if plain is not None:
        fields |= {"identical": result.tokens == plain.tokens, "plain_seconds": plain.seconds}
    return fields


def _print_trace(generator: "Generator", result: Result, console: Console) -> None:
    for line in display.trace(result, generator._text, generator._target.config.eos):
        console.print(line, soft_wrap=True)
