"""usage: speculative tune --target MODEL --input FILE [--draft DRAFT ...] [flags]

Measures α, the draft's cost c and the cost v of scoring γ + 1 tokens on this hardware,
prints the predicted and measured speed-up for each γ, and writes the winner as a gin
file. It uses the first 16 inputs at batch size 1 unless told otherwise. For example:

  speculative tune --target google-t5/t5-large --draft google-t5/t5-small --draft self \\
      --input news.txt --prefix "translate English to German: " --chart tuned.png
"""

import dataclasses
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speculative.cli import flags, settings
from speculative.cli.inputs import open_inputs
from speculative.errors import Error, logger
from speculative.io.storage import write_file
from speculative.options import MAX_GAMMA, ONE_SEQUENCE, LoadOptions, Options
from speculative.options.validation import require, require_choice, require_whole
from speculative.runs import replay

if TYPE_CHECKING:
    from speculative.loading.target import Target

FLAGS = (
    *flags.TARGET,
    flags.texts("draft", "As for generate; repeatable. Default: those that auto chooses among."),
    flags.whole("max_gamma", "Try each γ up to this, and auto. Default 8."),
    flags.texts("gamma", "Try only this γ; repeatable."),
    flags.numbers("temperature", "Repeatable. The gin file is for the first. Default 0: greedy."),
    flags.texts("verifier", "coupled (default), token, block or rejection; repeatable."),
    flags.whole("repeats", "How often each setting is timed on each input. Default 3."),
    flags.text("output", "The gin file to write. Default tuned.gin."),
    flags.text("table", "A .csv or .json file to write, with a row for each setting."),
    flags.text("chart", "A .png, .pdf or .svg file to write."),
    *flags.without(flags.of_options("sampling"), "temperature", "verifier"),
    *flags.of_options("controls", "config", "sizes"),
    *flags.HARDWARE,
    *flags.INPUT,
    flags.PREFIX,
    *flags.of_options("prompt"),
    *flags.GIN,
)
Keywords = dict[str, Any]

_SWEPT = ("gamma", "temperature", "verifier")
_EXTENSIONS = {"table": (".csv", ".json"), "chart": (".png", ".pdf", ".svg")}


def run(arguments: flags.Arguments) -> None:
    given = arguments.flags
    fixed = {name: value for name, value in given.items() if name not in _SWEPT}
    calls = settings.read(dataclasses.replace(arguments, flags=fixed))
    load = calls["load"]
    keywords = {"batch_size": 1} | calls["generate"]
    beams = keywords.get("num_beams", 1)
    require("num_beams", beams, beams == 1, "1 for tune")
    sweeps = _sweeps(given, keywords)
    repeats = given.get("repeats", 3)
    require_whole("repeats", repeats, 1)
    output = flags.output_path(arguments, default="tuned.gin")
    table, chart = (_report_path(arguments, flag) for flag in _EXTENSIONS)
    origin = settings.origin(calls)
    drafts = load.pop("draft", "auto")
    drafts = list(drafts) if type(drafts) in (list, tuple) else [drafts]
    if not drafts or any(draft is None or draft == "none" for draft in drafts):
        raise Error("tune always times plain decoding; give a draft to compare with it.")
    chat = bool(keywords.get("chat"))
    source = open_inputs(dataclasses.replace(arguments, flags={"limit": 16} | given), chat)

    from speculative.profiling import tuning_report
    from speculative.profiling.tuning import load_candidates, tune
    from speculative.runs.draft_names import with_names
    from speculative.text.chat import as_question

    named = with_names(drafts)
    pairs = zip(named, drafts, strict=True)
    objects = {config.name: draft for config, draft in pairs if not isinstance(config, str)}
    target = settings.open_target(load)
    resolved = [_options(target, sweep) for sweep in sweeps]
    source.refuse_long_inputs(target, resolved[0][0])
    inputs = [as_question(each, resolved[0][0]) for _, each in source.contents(target.tokenizer)]
    if not inputs:
        raise Error("There is no text to tune on; give input a file with at least one line.")
    trials = []
    for generator in load_candidates(target, list(dict.fromkeys(named)), LoadOptions.among(load)):
        for sweep in resolved:
            trials += (latest := tune(generator, inputs, sweep, repeats))
            print(*tuning_report.lines(latest), "", sep="\n", flush=True)
            # The files are rewritten each time, so that an interruption keeps what was measured.
            winner = tuning_report.ranked(trials, resolved[0][0].temperature)[0]
            draft = objects.get(winner.draft, winner.draft)
            best = winner.options
            if winner.speedup.value <= 1:
                draft = "none"
                best = dataclasses.replace(best, gamma=0)
            _write_gin(output, load | {"draft": draft}, sweeps[0][0], best, origin)
            if table:
                tuning_report.write_table(trials, table)
            if chart:
                tuning_report.write_chart(trials, chart)
    print(*tuning_report.ranking_lines(trials), sep="\n")
    logger.info("Wrote %s; use it with --gin_file=%s.", output, output)


def _sweeps(given: Keywords, base: Keywords) -> list[list[Keywords]]:
    """For each temperature, each verifier with each γ."""
    max_gamma = given.get("max_gamma", 8)
    require_whole("max_gamma", max_gamma, 1, MAX_GAMMA)
    named = given.get("gamma") or [*map(str, range(1, max_gamma + 1)), "auto"]
    gammas: list[int | str] = [*sorted({int(gamma) for gamma in named if gamma.isdecimal()})]
    gammas += dict.fromkeys(gamma for gamma in named if not gamma.isdecimal())
    require("gamma", 0, 0 not in gammas, "1 or more, since plain decoding is always timed")
    verifiers = dict.fromkeys(given.get("verifier", [base.get("verifier")]))
    temperatures = [{"temperature": t} for t in dict.fromkeys(given.get("temperature", ()))]
    sweeps = [
        [base | temperature | {"verifier": v, "gamma": g} for v in verifiers for g in gammas]
        for temperature in temperatures or [{}]
    ]
    for keywords in itertools.chain(*sweeps):
        Options.check_given(keywords)
    return sweeps


def _options(target: "Target", sweep: list[Keywords]) -> list[Options]:
    """A sweep's options, without a checkpoint's beams. Greedy decoding keeps just one verifier."""
    base = target.options(ONE_SEQUENCE | sweep[0])
    return [
        dataclasses.replace(base, verifier=keywords["verifier"], gamma=keywords["gamma"])
        for keywords in sweep
        if base.temperature or keywords["verifier"] == base.verifier
    ]


def _report_path(arguments: flags.Arguments, flag: str) -> Path | None:
    if flag not in arguments.flags:
        return None
    path = flags.output_path(arguments, None, flag)
    require_choice(f"The extension of {flag}", path.suffix.lower(), _EXTENSIONS[flag])
    return path


def _write_gin(
    output: Path, load: Keywords, given: Keywords, best: Options, origin: replay.Origin
) -> None:
    """Writes the fastest trial as gin, with the settings that it was measured under."""
    chosen = given | {"verifier": best.verifier, "gamma": best.gamma}
    if best.inherited.has_beams:
        chosen |= ONE_SEQUENCE
    generate = {k: v for k, v in chosen.items() if k != "verifier" or v is not None}
    calls = {"load": load, "generate": generate}
    text, pickles = replay.to_gin(calls, origin, prefix=f"{output.absolute()}.")
    for name, content in pickles.items():
        write_file(f"{output}.{name}", content)
    write_file(output, f"# Written by `speculative tune`.\n{text}")
