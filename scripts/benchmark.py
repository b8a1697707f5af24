"""Measures speed, and writes NAME.md, NAME.json and, for `peers`, NAME.png. Run nothing beside it.

suites:
  plain     against our own plain decoding, native and XLA
  default   the default against plain decoding and fixed γ, by back end, dtype and batch size
  peers     against transformers, CTranslate2, T5X and llama.cpp
  batches   batch sizes 1 to 64, against plain decoding and CTranslate2
  beams     beam search, plain and speculative, against CTranslate2 and transformers
  saved     a checkpoint's own settings, such as bart-large-cnn's, against CTranslate2
  drafters  each drafter, verifier and γ
  scaling   long outputs, large limits and long files
  editing   correcting misspelt paragraphs, with copy alone
  prefixes  a second turn and four questions on a long document, against llama.cpp's prompt cache
  records   a JSON record from each sentence, against plain decoding and llama.cpp's grammar
  threads   eight threads with mixed settings, against the same calls in a row
  file      all the inputs in one call, against the checkout that --release names

PEERS_PYTHON and T5X_PYTHON name the interpreters that have the peers and T5X, and LLAMA_CPP a
source folder of llama.cpp in which its server has been built.
"""

import argparse
import json
import sys
from importlib import metadata
from pathlib import Path

import speculative
from bench import (
    batches,
    beams,
    default,
    drafters,
    editing,
    prefixes,
    race,
    records,
    samples,
    saved,
    scaling,
    threads,
)
from bench.report import Report
from speculative.hardware import host
from speculative.kernels.native import build
from speculative.options.loading import DTYPES

# Each suite, and its default numbers of sentences and articles.
SUITES = {
    "plain": (race.against_plain, 20, 0),
    "default": (default.run, 200, 0),
    "peers": (race.against_peers, 30, 8),
    "batches": (batches.run, 256, 0),
    "beams": (beams.run, 16, 0),
    "saved": (saved.run, 0, 8),
    "drafters": (drafters.run, 20, 5),
    "scaling": (scaling.run, 3000, 0),
    "editing": (editing.run, 36, 0),
    "prefixes": (prefixes.run, 0, 3),
    "records": (records.run, 16, 0),
    "threads": (threads.run, 200, 0),
    "file": (batches.against_release, 1000, 0),
}
# Where the default is not T5-large.
TARGETS = dict.fromkeys(("editing", "prefixes", "records"), "HuggingFaceTB/SmolLM2-360M-Instruct")
TARGETS |= dict.fromkeys(("threads", "file"), "google/flan-t5-base")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    suites = parser.add_subparsers(dest="suite", required=True)
    for name, (_, sentences, articles) in SUITES.items():
        suite = suites.add_parser(name)
        samples.add_arguments(suite, sentences, articles)
        if name in TARGETS:
            suite.set_defaults(target=TARGETS[name])
        suite.add_argument("--draft", default="google-t5/t5-small", help="where one must be named")
        suite.add_argument("--without", nargs="+", default=[], help="contenders to leave out")
        suite.add_argument("--only", nargs="+", help="the only contenders to run")
        suite.add_argument("--perturb", action="store_true", help="as a fine-tune in a folder")
        suite.add_argument("--output", type=Path, default=Path("benchmark", name), metavar="NAME")
        if name in ("plain", "peers", "file"):
            suite.add_argument("--release", metavar="FOLDER", help="another checkout, to race too")
        if name == "default":
            suite.add_argument("--kernels", nargs="+", default=["native", "xla"])
            suite.add_argument("--dtypes", nargs="+", default=DTYPES)
            suite.add_argument("--sizes", nargs="+", type=int, default=default.SIZES)
            suite.add_argument("--gammas", nargs="+", type=int, default=[], help="to race too")
            suite.add_argument("--temperature", type=float, default=0.0)
            suite.add_argument("--verifier", help="for sampling")
            suite.add_argument("--seconds", type=float, default=10, help="of the default, a cell")
            suite.add_argument("--warm_ups", type=int, default=1, help="uncounted races before it")
        if name == "drafters":
            suite.add_argument("--temperatures", nargs="+", type=int, default=drafters.TEMPERATURES)
        if name == "saved":
            suite.add_argument("--beams", nargs="+", type=int, help="default: 1, and its own")
        if name == "batches":
            suite.add_argument("--sizes", nargs="+", type=int, default=batches.SIZES)
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    if arguments.perturb:
        arguments.target = samples.perturbed(arguments.target)

    report: Report = SUITES[arguments.suite][0](arguments, samples.by_task(arguments))
    about = {
        "cpu": host.cpu_name(),
        "instruction_set": build.instruction_set(),
        "threads": host.thread_count(),
        "versions": {"speculative": speculative.__version__, "jax": metadata.version("jax")},
        "arguments": {name: str(value) for name, value in vars(arguments).items()},
    }
    text = f"{arguments.target} on {about['cpu']}, {about['threads']} threads.\n\n{report.markdown}"
    Path(f"{arguments.output}.json").write_text(json.dumps(about | report.data, indent=1) + "\n")
    Path(f"{arguments.output}.md").write_text(text + "\n", "utf-8")
    print(text)


if __name__ == "__main__":
    try:
        main()
    except speculative.Error as error:
        sys.exit(f"error: {error}")
