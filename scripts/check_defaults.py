"""Compares `speculative generate`, given no decoding flag, with transformers' `model.generate()`.

Each tokenizes for itself. PEERS_PYTHON names an interpreter that has transformers and torch.
"""

import argparse
import json
import subprocess
import sys

from bench import samples
from bench.contenders import Contender, Worker
from speculative.loading.target import Target
from speculative.options import Options
from speculative.processing.input_processor import InputProcessor

_DOCUMENT_TOKENS = range(1000, 3001)
_QUESTIONS = (
    "Who is named first in this article, and what do they do?",
    "Summarize the article in three sentences.",
    "What does the last paragraph say?",
)
_SYSTEM = {"role": "system", "content": "Answer from the article alone."}


def questions(target: str, articles: list[str]) -> list[object]:
    input_processor = InputProcessor.of(Target.open(target))
    long = [text for text in articles if len(input_processor.tokens(text, "")) in _DOCUMENT_TOKENS]
    return [
        [_SYSTEM, {"role": "user", "content": f"{text}\n\n{_QUESTIONS[i % len(_QUESTIONS)]}"}]
        for i, text in enumerate(long)
    ]


def summaries(target: str, articles: list[str]) -> list[object]:
    """Those that fit the model's positions."""
    input_processor = InputProcessor.of(Target.open(target))
    prefix = "summarize: " * samples.takes_prefix(target)
    texts = (prefix + text for text in articles)
    most = input_processor.most_tokens(Options())
    return [text for text in texts if len(input_processor.tokens(text, "")) <= most]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="google-t5/t5-base")
    parser.add_argument("--cnn", required=True, metavar="FILE", help="with the field `article`")
    parser.add_argument("--articles", type=int, default=10)
    parser.add_argument("--chat", action="store_true", help="ask questions about long articles")
    arguments = parser.parse_args()
    target = arguments.target
    articles = samples.shuffled(arguments.cnn, "article")
    inputs = (questions if arguments.chat else summaries)(target, articles)[: arguments.articles]

    command = [sys.executable, "-m", "speculative", "generate", "--json", "--target", target]
    rows = "".join(json.dumps({"input": given}) + "\n" for given in inputs)
    printed = subprocess.check_output(command + ["--chat"] * arguments.chat, input=rows, text=True)
    ours = [json.loads(line) for line in printed.splitlines()]
    worker = Worker(Contender("transformers", "transformers", {}), target)
    theirs = worker.ask("by_default", inputs=inputs)
    worker.close()

    equal = 0
    for result, expected in zip(ours, theirs, strict=True):
        equal += (is_equal := result["tokens"] == expected["tokens"])
        lengths = f"{expected['input_tokens']} tokens in, {len(result['tokens'])} out"
        print(f"{lengths}, {result['finish_reason']}: {'equal' if is_equal else 'DIFFERENT'}")
    print(f"{equal} of {len(inputs)} equal")
    return int(equal < len(inputs))


if __name__ == "__main__":
    sys.exit(main())
