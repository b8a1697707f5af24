"""usage: speculative generate --target MODEL [flags] [TEXT ...]

Decodes each TEXT, or each input in --input or standard input. For example:

  speculative generate --target google-t5/t5-large --draft google-t5/t5-small \\
      "translate English to German: The house is wonderful."
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.console import Console

from speculative.cli import display, flags, hosts, job, settings
from speculative.cli.inputs import FIRST_WINDOW, LARGEST_WINDOW, open_inputs
from speculative.cli.row_options import RowOptions, to_request
from speculative.errors import Error, logger, one_line, printable
from speculative.io import progress
from speculative.io.inputs import Row
from speculative.options import LoadOptions, Options
from speculative.results import Result

if TYPE_CHECKING:
    from speculative.engine.request import Prompt, Request
    from speculative.generator import Generator
    from speculative.processing.output_processor import OutputProcessor
    from speculative.processing.streams import Stream

FLAGS = (
    *flags.TARGET,
    *flags.DRAFT,
    *flags.of_options("sampling", "controls", "config", "sizes", "beams"),
    *flags.INPUT,
    flags.switch("keep_blank_lines", "A blank input line gives a blank output line."),
    flags.IGNORE_ROW_SETTINGS,
    flags.PREFIX,
    *flags.of_options("prompt"),
    flags.switch("json", "Print JSON Lines."),
    flags.text("output", "Write JSON Lines to this file. Repeat the command to resume."),
    flags.texts("keep_field", "A field of the input's row to copy into the JSON. Repeatable."),
    *flags.of_options("output"),
    flags.switch("compare", "Also decode plainly, and compare the output and the time."),
    flags.switch("trace", "Show each block, with its tokens coloured by their origin."),
    *flags.HARDWARE,
    *hosts.FLAGS,
    *flags.GIN,
)


class _Input(NamedTuple):
    row: Row
    request: "Request | None"  # None for a blank line that is kept.


# A result and, with --compare, the result of plain decoding.
_Pair = tuple[Result, Result | None]


def run(arguments: flags.Arguments) -> None:
    calls = settings.read(arguments)
    load = calls["load"]
    given = calls["generate"]
    compare = arguments.flags.get("compare", False)
    trace = arguments.flags.get("trace", False)
    if trace and given.setdefault("num_beams", 1) > 1:
        raise Error("trace shows one sequence, not beams; leave it or num_beams out.")
    if "output" in arguments.flags:
        job.check(arguments)
        job.run(arguments, calls, hosts.join(arguments))
        return
    source = open_inputs(arguments, given.get("chat", False), answers_rows=True)
    single_host = hosts.join(arguments)
    target = settings.open_target(load)
    row_options = RowOptions(target, given)
    options = row_options.common
    source.refuse_long_inputs(target, options)
    as_json = arguments.flags.get("json") or options.logprobs or "keep_field" in arguments.flags
    live = single_host and sys.stdout.isatty() and not (as_json or trace)
    # Texts are decoded one at a time for a person who is waiting, unless a file or a batch size
    # asks for throughput.
    if source.interactive or (live and arguments.texts and options.batch_size is None):
        options = dataclasses.replace(options, batch_size=1)

    def options_of(row: Row) -> Options:
        if not row.settings:
            return options
        own = row_options.of(row)
        if own.logprobs and not as_json:
            raise Error(f"Line {row.line} asks for logprobs; add --json.")
        return dataclasses.replace(own, batch_size=options.batch_size)

    for row in source.rows(target.tokenizer) if source.has_settings else ():
        options_of(row)  # A bad setting is reported before the weights load.

    from speculative.generator import load_generators
    from speculative.processing.input_processor import InputProcessor

    first = options.batch_size or (FIRST_WINDOW if compare else source.first_window())

    def first_call() -> tuple[list["Prompt"], Options]:
        """Guesses the first batch, to compile it early. A bad input is reported later, in order."""
        read = InputProcessor.of(target).prompt
        prompts = []
        with contextlib.suppress(Error):
            for row in itertools.islice(source.rows(target.tokenizer), first):
                prompts += [read(0, content, options) for content in row.contents[:1]]
        return prompts, options

    drafts = [load.get("draft", "auto")]
    can_reread = source.total is not None
    (generator,) = load_generators(
        target, drafts, LoadOptions.among(load), first_call if can_reread else None
    )
    input_processor = generator.input_processor
    outputs = generator.output_processor()
    summary = display.Summary()
    indices = itertools.count()
    has_text = generator.tokenizer is not None
    is_single = options.batch_size == options.num_return_sequences == 1
    streams = live and has_text and is_single and not compare  # Both sides must be timed alike.

    def inputs() -> Iterator[_Input]:
        for row in source.rows(generator.tokenizer):
            label = "" if arguments.texts else f"Line {row.line}"
            if row.contents:
                own = options_of(row)
                prompt = input_processor.prompt(next(indices), row.contents[0], own, label)
                yield _Input(row, to_request(row, prompt, own))
            else:
                yield _Input(row, None)

    def show(entry: _Input, pairs: list[_Pair]) -> None:
        if not pairs and not as_json:  # Blank lines keep the output aligned with the input.
            print(end="\n" * options.num_return_sequences, flush=True)
        elif entry.request is None:
            blank = json.dumps(display.to_json(entry.row, display.BLANK), default=str)
            print(*[blank] * options.num_return_sequences, sep="\n", flush=True)
        for result, plain in pairs:
            summary.add(result, plain)
            for block in result.blocks.lines() if trace else ():
                Console(stderr=bool(as_json)).print(display.coloured(block), soft_wrap=True)
            if as_json:
                print(json.dumps(_to_json(entry.row, result, plain), default=str), flush=True)
            elif not (streams and len(pairs) == 1):
                print(one_line(result.text) if has_text else json.dumps(result.tokens), flush=True)

    if trace and not arguments.flags.get("quiet"):
        Console(stderr=True).print(display.LEGEND)
    largest = first if compare or streams else LARGEST_WINDOW
    with progress.bar("Decoding", source.total, not streams and source.total != 1) as advance:
        for window in source.windows(inputs(), first, largest, single_host):
            for entry, pairs in _decode(generator, outputs, window, streams, compare):
                with progress.paused():
                    show(entry, pairs)
                advance()
    for line in summary.lines(options, generator.programs.seconds):
        logger.info("%s", line)


def _decode(
    generator: "Generator",
    outputs: "OutputProcessor",
    window: list[_Input],
    streams: bool,
    compare: bool,
) -> Iterator[tuple[_Input, list[_Pair]]]:
    """Yields each input with its results. A blank one has none, nor has one that Ctrl-C cut."""
    from speculative.processing.streams import Stream

    requests = [entry.request for entry in window if entry.request]
    waiting = iter(window)
    scheduler = generator.shared_scheduler
    plains: dict[Request, list[Result]] = {}
    decoded: Iterable[tuple[Request, list[Result]]]
    if compare:
        drafted, plain = _compared(generator, outputs, window)
        decoded = zip(requests, drafted, strict=True)
        plains = dict(zip(requests, plain, strict=True))
    elif streams and all(request.options.num_return_sequences == 1 for request in requests):
        decoded = ((r, [_streamed(Stream(scheduler, r, outputs))]) for r in requests)
    else:
        decoded = ((r, outputs.results(r)) for r in scheduler.complete(requests))
    for request, results in decoded:
        while (entry := next(waiting)).request is not request:
            yield entry, []
        yield entry, list(itertools.zip_longest(results, plains.get(request, ())))
    yield from ((entry, []) for entry in waiting)


def _compared(
    generator: "Generator", outputs: "OutputProcessor", window: list[_Input]
) -> tuple[list[list[Result]], list[list[Result]]]:
    """Each input's results with the requested options, and with plain decoding."""
    from speculative.profiling.benchmark import warm

    entries = [(row, request) for row, request in window if request]

    def decode(changes: dict[str, Any]) -> list[list[Result]]:
        requests = [
            to_request(row, request.prompt, dataclasses.replace(request.options, **changes))
            for row, request in entries
        ]
        return [outputs.results(each) for each in generator.scheduler().complete(requests)]

    # The order alternates from window to window, so that neither side is always first.
    is_plain_first = bool(entries) and entries[0][1].prompt.index // len(entries) % 2
    sides: list[dict[str, Any]] = [{}, {"gamma": 0}]
    order = -1 if is_plain_first else 1
    decoded = [warm(generator, functools.partial(decode, side)) for side in sides[::order]]
    drafted, plain = decoded[::order]
    return drafted, plain


def _streamed(stream: "Stream") -> Result:
    for piece in stream:
        print(printable(piece), end="", flush=True)
    print(flush=True)
    assert stream.result is not None
    return stream.result


def _to_json(row: Row, result: Result, plain: Result | None) -> dict[str, object]:
    fields = display.to_json(row, result.to_json())
    if plain is not None:
        fields |= {"identical": result.tokens == plain.tokens, "plain_seconds": plain.seconds}
    return fields
