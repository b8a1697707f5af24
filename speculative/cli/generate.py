"""usage: speculative generate --target MODEL [flags] [TEXT ...]

Decodes each TEXT, or each input in --input or standard input. For example:

  speculative generate --target google-t5/t5-large --draft google-t5/t5-small \\
      "translate English to German: The house is wonderful."
"""

import dataclasses
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console

from speculative import progress
from speculative.cli import display, flags, hosts, settings, windows
from speculative.cli.inputs import open_inputs
from speculative.cli.summary import Summary
from speculative.errors import Error, logger, one_line, printable
from speculative.options import Options, placement_of
from speculative.results import Result

if TYPE_CHECKING:
    from speculative.engine.request import Prompt
    from speculative.generator import Generator
    from speculative.output_processor import OutputProcessor

FLAGS = (
    *flags.TARGET,
    *flags.DRAFT,
    *flags.of_options("sampling", "controls", "config", "sizes", "beams"),
    *flags.INPUT,
    flags.switch("keep_blank_lines", "A blank input line gives a blank output line."),
    flags.PREFIX,
    *flags.of_options("chat"),
    flags.switch("json", "Print JSON Lines."),
    *flags.of_options("output"),
    flags.switch("compare", "Also decode plainly, and compare the output and the time."),
    flags.switch("trace", "Show each block, with its tokens coloured by their origin."),
    *flags.HARDWARE,
    *hosts.FLAGS,
    *flags.GIN,
)
_FIRST_WINDOW = 16


class _Entry(NamedTuple):
    line: int
    prompt: "Prompt | None"  # None for a blank line that is kept.


# A result, and when comparing the plain one.
_Pair = tuple[Result, Result | None]


def run(arguments: flags.Arguments) -> None:
    calls = settings.read(arguments)
    load, given = calls["load"], calls["generate"]
    compare, trace = arguments.flags.get("compare", False), arguments.flags.get("trace", False)
    if trace and given.setdefault("num_beams", 1) > 1:
        raise Error("trace shows one sequence, not beams; leave it or num_beams out.")
    source = open_inputs(arguments, given.get("chat", False))
    alone = hosts.join(arguments)
    target = settings.open_target(load)
    options = target.options(given)
    source.refuse_long_inputs(target, options)
    as_json = arguments.flags.get("json") or options.logprobs
    live = alone and sys.stdout.isatty() and not (as_json or trace)
    # A person is waiting for each text, unless a file or a batch size asks for throughput.
    if source.typed or (live and arguments.texts and options.batch_size is None):
        options = dataclasses.replace(options, batch_size=1)

    from speculative.generator import load_generators

    (generator,) = load_generators(target, [load.get("draft", "auto")], **placement_of(load))
    summary, indices, input_processor = Summary(), itertools.count(), generator.input_processor
    outputs = generator.output_processor()
    has_text = generator.tokenizer is not None
    streams = live and has_text and options.batch_size == options.num_return_sequences == 1

    def entries() -> Iterator[_Entry]:
        for line, contents in source.rows(generator.tokenizer):
            label = "" if arguments.texts else f"Line {line}"
            prompt = (
                input_processor.prompt(next(indices), contents[0], options, label)
                if contents
                else None
            )
            yield _Entry(line, prompt)

    def show(entry: _Entry, pairs: list[_Pair]) -> None:
        if not pairs and not as_json:  # Blank lines keep the output in step with the input.
            print(end="\n" * options.num_return_sequences, flush=True)
        elif entry.prompt is None:
            blank = json.dumps({"line": entry.line, "text": "", "tokens": []})
            print(*[blank] * options.num_return_sequences, sep="\n", flush=True)
        for result, plain in pairs:
            summary.add(result, plain)
            for block in result.blocks.lines() if trace else ():
                Console(stderr=bool(as_json)).print(display.coloured(block), soft_wrap=True)
            if as_json:
                print(json.dumps(_to_json(entry.line, result, plain)), flush=True)
            elif not streams:
                print(one_line(result.text) if has_text else json.dumps(result.tokens), flush=True)

    if trace and not arguments.flags.get("quiet"):
        Console(stderr=True).print(display.LEGEND)
    # Hosts must all cut the same windows, whenever their inputs arrive.
    cut = windows.as_they_arrive if source.total is None and alone else windows.growing
    first = options.batch_size or _FIRST_WINDOW
    largest = first if compare or streams else windows.LARGEST
    with progress.bar("Decoding", source.total, not streams and source.total != 1) as advance:
        for window in cut(entries(), first, largest):
            for entry, pairs in _decode(generator, outputs, window, options, streams, compare):
                with progress.paused():
                    show(entry, pairs)
                advance()
    for line in summary.lines(options, generator.programs.seconds):
        logger.info("%s", line)


def _decode(
    generator: "Generator",
    outputs: "OutputProcessor",
    window: list[_Entry],
    options: Options,
    streams: bool,
    compare: bool,
) -> Iterator[tuple[_Entry, list[_Pair]]]:
    """Each entry in turn. It has no results if it is blank, or if an interruption skipped it."""
    prompts, waiting = [entry.prompt for entry in window if entry.prompt], iter(window)
    decoded: Iterable[tuple[Prompt, list[Result]]]
    if streams:
        decoded = (
            (prompt, [_streamed(generator.pieces(prompt, options, outputs))]) for prompt in prompts
        )
    else:
        decoded = generator.results(prompts, options, outputs)
    plains: dict[int, list[Result]] = {}
    if compare:
        decoded, plain = list(decoded), dataclasses.replace(options, gamma=0)
        plains = {p.index: results for p, results in generator.results(prompts, plain, outputs)}
    for prompt, results in decoded:
        while (entry := next(waiting)).prompt is not prompt:
            yield entry, []
        yield entry, list(itertools.zip_longest(results, plains.get(prompt.index, ())))
    yield from ((entry, []) for entry in waiting)


def _streamed(pieces: Iterable[tuple[str, Result | None]]) -> Result:
    for piece, result in pieces:
        print(printable(piece), end="" if result is None else "\n", flush=True)
    assert result is not None
    return result


def _to_json(line: int, result: Result, plain: Result | None) -> dict[str, object]:
    fields = {"line": line, **result.to_json()}
    if plain is not None:
        fields |= {"identical": result.tokens == plain.tokens, "plain_seconds": plain.seconds}
    return fields
