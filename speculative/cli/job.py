"""`generate --output`: a job that writes JSON Lines, and resumes when its command is repeated."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from speculative.cli import display, flags, settings
from speculative.cli.inputs import LARGEST_WINDOW, Source, open_inputs
from speculative.cli.row_options import RowOptions, to_request
from speculative.errors import Error, PartlyFailed, logger
from speculative.io import progress
from speculative.io.inputs import Row
from speculative.io.storage import is_remote
from speculative.options import LoadOptions, Options
from speculative.runs.identity import open_pinned, run_identity

if TYPE_CHECKING:
    from speculative.engine.request import Request
    from speculative.generator import Generator
    from speculative.loading.target import Target
    from speculative.processing.output_processor import OutputProcessor
    from speculative.runs.output_file import OutputFile
    from speculative.runs.resuming import Json

# A window is stored once all of its rows are done, so a kill loses at most one window. It holds at
# most this many inputs and bytes for each device, and this many batches of a size that the user
# set.
_WINDOW_INPUTS = 256
_WINDOW_BYTES = 1 << 18
_WINDOW_BATCHES = 8
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".gz", ".bz2", ".xz")
_INPUT_FLAGS = ("field", "keep_field", "keep_blank_lines", "prefix", "limit", "ignore_row_settings")
# A job may resume with other values of these, as it must after running out of memory.
_SPEED_SETTINGS = ("batch_size", "kernels", "model_parallel", "draft_beams")
_DRAFT_SETTINGS = ("draft", "gamma", "draft_nodes")

# A row and its index among the inputs, which seeds its samples. A blank row takes no index.
_Indexed = tuple[int, Row]


def check(arguments: flags.Arguments) -> None:
    """Refuses what a job cannot do, before the inputs are read."""
    name = arguments.flags["output"]
    for flag in filter(arguments.flags.get, ("compare", "trace")):
        raise Error(f"{flag} does not go with output; leave one of them out.")
    if name == "-":
        raise Error("Standard output cannot be resumed; name a file, or use --json without output.")
    if name.lower().endswith((*_OTHER_FORMATS, "/")):
        raise Error(f"The output {name} would hold plain JSON Lines; end its name with .jsonl.")
    if not is_remote(name):
        flags.output_path(arguments, None)


def run(arguments: flags.Arguments, calls: settings.Calls, single_host: bool) -> None:
    from speculative.runs import resuming
    from speculative.runs.output_file import OutputFile

    with OutputFile(arguments.flags["output"]) as file:
        given = calls["generate"]
        version = resuming.input_version(file.manifest)
        source = open_inputs(
            arguments, given.get("chat", False), keep_bad_rows=True, answers_rows=True,
            version=version,
        )  # fmt: skip
        target, load = open_pinned(calls["load"], file.revision_of)
        row_options = RowOptions(target, given, seed=0, **resuming.kept_defaults(file.manifest))
        options = row_options.common
        _resume(file, arguments, source, target, load, options)

        decoder = _Decoder(target, load, row_options, version)
        windows = _windows(source, target, options, single_host)
        total = _write_missing_lines(file, windows, decoder, source.total)
        errors, first_error = file.finish()

    for line in decoder.summary():
        logger.info("%s", line)
    if errors:
        raise PartlyFailed(
            f"{file.name} is complete, but {errors} of its {total} lines hold an error in "
            f"place of a result. The first: {first_error}"
        )
    logger.info("%s", f"{file.name} is complete: {total} lines." if total else display.NO_INPUTS)


def _resume(
    file: "OutputFile",
    arguments: flags.Arguments,
    source: Source,
    target: "Target",
    load: "Json",
    options: Options,
) -> None:
    from speculative.drafters.registry import draft_configs
    from speculative.runs import provenance, resuming

    models = provenance.of_model(load["target"], *target)
    identity = run_identity(load, options, settings.origin({}).as_typed)
    identity |= {name: arguments.flags.get(name) for name in _INPUT_FLAGS}
    identity |= resuming.input_setting(resuming.input_version(file.manifest))
    if options.chat and target.tokenizer:
        models[load["target"]]["chat template"] = provenance.of_template(target.tokenizer)
    may_change: Sequence[str] = _SPEED_SETTINGS
    # A row may sample although the command does not.
    may_sample = source.has_settings and options.chosen_verifier != "coupled"
    if not (options.depends_on_draft or may_sample):
        may_change = (*may_change, *_DRAFT_SETTINGS)  # The draft cannot change the tokens.
    else:
        models |= provenance.of_drafts(draft_configs(load["draft"], target))
    identity = {name: value for name, value in identity.items() if name not in may_change}
    models |= provenance.of_objects(load | options.keywords, without=may_change)
    file.resume(identity, Options().keywords, models, source.fingerprint)


def _windows(
    source: Source, target: "Target", options: Options, single_host: bool
) -> Iterator[list[_Indexed]]:
    """A file's windows are the same wherever a job resumes, and so are its batches."""
    import jax

    rows = source.rows(target.tokenizer)
    indices = itertools.count()
    indexed = ((next(indices) if row.contents or row.error else -1, row) for row in rows)
    size = min(_WINDOW_INPUTS, int(_WINDOW_BYTES / max(1, source.mean_bytes))) * jax.device_count()
    first = options.batch_size or min(size, source.first_window())
    largest = min(size, LARGEST_WINDOW, _WINDOW_BATCHES * (options.batch_size or size))
    return source.windows(indexed, first, largest, single_host)


def _write_missing_lines(
    file: "OutputFile", windows: Iterator[list[_Indexed]], decoder: "_Decoder", inputs: int | None
) -> int:
    """Writes the lines that the file lacks, and returns its total number of lines."""
    total = found = 0
    with progress.bar("Decoding", inputs) as advance:
        for window in windows:
            rows = [row for _, row in window for _ in range(decoder.copies(row))]
            stored = file.count_stored(rows)
            if stored < len(rows):
                if found == total and found + stored:
                    logger.info("Resuming after line %d of %s.", found + stored, file.name)
                file.append(list(zip(rows, decoder.lines(window), strict=True))[stored:])
            total += len(rows)
            found += stored
            advance(len(window), timed=stored < len(rows))
    return total


class _Decoder:
    """Loads the weights when a row first needs them, so a finished or refused job never does."""

    def __init__(self, target: "Target", load: "Json", options: RowOptions, version: int) -> None:
        from speculative.processing.input_processor import InputProcessor

        self._target = target
        self._load = load
        self._options = options
        self._processor = InputProcessor.of(target, version)
        self._summary = display.Summary()

    @functools.cached_property
    def _generator(self) -> "Generator":
        from speculative.generator import load_generators

        return next(
            load_generators(self._target, [self._load["draft"]], LoadOptions.among(self._load))
        )

    @functools.cached_property
    def _outputs(self) -> "OutputProcessor":
        return self._generator.output_processor()

    def copies(self, row: Row) -> int:
        """The number of output lines for the row, even if it fails."""
        with contextlib.suppress(Error):
            return self._options.of(row).num_return_sequences
        return self._options.common.num_return_sequences

    def lines(self, window: Sequence[_Indexed]) -> list["Json"]:
        scheduler = self._generator.shared_scheduler
        requests = [self._request(index, row) for index, row in window]
        scheduler.submit([request for request in requests if not isinstance(request, str)])
        while scheduler.has_requests:
            scheduler.step()
        return [
            display.to_json(row, fields)
            for (_, row), request in zip(window, requests, strict=True)
            for fields in self._fields(row, request)
        ]

    def _request(self, index: int, row: Row) -> "Request | str":
        """The row's request, or else its error message, which is empty for a blank row."""
        if not row.contents:
            return row.error
        given = row.contents[0]
        processor = self._processor
        common = self._options.common
        try:
            options = self._options.of(row)
            prompt = processor.prompt(index, given, options, f"Line {row.line}")
            return to_request(row, prompt, options)
        except Error as error:
            # If the simplest input fails too, the settings are at fault, and that ends the job.
            are_ids = isinstance(given, list) and not common.chat
            processor.prompt(index, [0] if are_ids else "a", common)
            return _with_line_number(row, error)

    def _fields(self, row: Row, request: "Request | str") -> list[Mapping[str, object]]:
        copies = self.copies(row)
        if isinstance(request, str):
            return [{"error": request} if request else display.BLANK] * copies
        if request.error:
            return [{"error": _with_line_number(row, request.error)}] * copies
        results = self._outputs.results(request)
        for result in results:
            self._summary.add(result, None)
        return [result.to_json() for result in results]

    def summary(self) -> list[str]:
        if self._summary.is_empty:
            return []
        return self._summary.lines(self._options.common, self._generator.programs.seconds)


def _with_line_number(row: Row, error: Error) -> str:
    label = f"Line {row.line}"
    return str(error) if str(error).startswith(label) else f"{label}: {error}"
