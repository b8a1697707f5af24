"""Compares tokens and log-probabilities with the transformers library's, on real articles.

PEERS_PYTHON names an interpreter that has transformers and torch.
"""

import argparse
import sys
from typing import Any

import speculative
from bench import samples
from bench.contenders import Contender, Worker
from speculative.loading.target import Target
from speculative.options import Options
from speculative.processing.input_processor import InputProcessor

_TOLERANCE = 1e-3
_SUMMARIES = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "min_new_tokens": 29,
              "no_repeat_ngram_size": 3, "max_new_tokens": 199}  # fmt: skip
_BEAMS = {"num_beams": 3, "num_return_sequences": 2}
SETTINGS: dict[str, dict[str, Any]] = {
    "summaries": _SUMMARIES,
    "greedy": {},
    "min_new_tokens": {"min_new_tokens": 40},
    "repetition_penalty": {"repetition_penalty": 1.5},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 2},
    "bad_words": {"bad_words": [[8], [5], [262], [13, 198]]},
    "beams": _BEAMS | {"length_penalty": 0.5},
    "beams_never": _BEAMS | {"early_stopping": "never", "repetition_penalty": 1.3},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="google-t5/t5-small")
    parser.add_argument("--cnn", required=True, metavar="FILE", help="with the field `article`")
    parser.add_argument("--articles", type=int, default=20)
    parser.add_argument("--max_input_tokens", type=int, default=512)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_args()
    input_processor = InputProcessor.of(Target.open(arguments.target))
    cut = Options(max_input_tokens=arguments.max_input_tokens)
    inputs = [
        input_processor.prompt(0, f"summarize: {text}", cut).tokens
        for text in samples.shuffled(arguments.cnn, "article")[: arguments.articles]
    ]
    ours = speculative.load(arguments.target)
    theirs = Worker(Contender("transformers", "transformers", {}), arguments.target)
    faults = 0
    for name in arguments.settings:
        settings = {"max_new_tokens": 48} | SETTINGS[name]
        results = ours.generate(inputs, beam_search="transformers", logprobs=True, **settings)
        expected = theirs.ask("with_settings", inputs=inputs, **settings)
        equal = [(r, e) for r, e in zip(results, expected, strict=True) if r.tokens == e["tokens"]]
        gaps = (
            abs(a - b)
            for r, e in equal
            for a, b in zip(r.logprobs or (), e["logprobs"], strict=True)
        )
        gap = max(gaps, default=0)
        print(
            f"{name}: {len(equal)} of {len(results)} equal, logprobs within {gap:.1e}", flush=True
        )
        faults += len(equal) < len(results) or gap > _TOLERANCE
    theirs.close()
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
