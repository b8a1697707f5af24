"""Questions about a long document, with the prefix cache and with llama.cpp's prompt cache."""

import argparse
import collections
import itertools

from bench import samples
from bench.contenders import Contender, Worker, started
from bench.race import OURS
from bench.report import Report, table
from speculative import Error
from speculative.loading.target import Target
from speculative.processing.input_processor import InputProcessor

_DOCUMENT_TOKENS, _NEW_TOKENS = 1500, 8
_QUESTIONS = (
    "What is this text about?",
    "Who is mentioned first, and why?",
    "Where do these events take place?",
    "What is likely to happen next?",
)
_CONTENDERS = (
    Contender(OURS, "ours", {"caches_prompts": True}),
    Contender("llama.cpp", "llama_cpp", {"caches_prompts": True}),
)


class _Chat:
    def __init__(self, target: str) -> None:
        self._processor = InputProcessor.of(Target.open(target))
        assert self._processor.tokenizer is not None
        self.tokenizer = self._processor.tokenizer

    def prompt(self, *turns: str) -> list[int]:
        roles = itertools.cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": turn} for turn in turns]
        return self._processor.tokens(messages, "The chat", chat=True)

    def documents(self, articles: list[str], count: int) -> list[str]:
        """Of equal length. No two share an article, so none is in a cache when it is first read."""
        documents = []
        tokens = []
        for article in articles:
            tokens += self.tokenizer.encode(f"{article}\n\n")
            if len(tokens) >= _DOCUMENT_TOKENS:
                documents.append(self.tokenizer.decode(tokens[:_DOCUMENT_TOKENS]))
                tokens = []
            if len(documents) == count:
                return documents
        raise Error(f"These articles make only {len(documents)} of {count} documents; give more.")


def _time(worker: Worker, chat: _Chat, first: str, second: str) -> dict[str, float]:
    """Two turns on the first document, and four questions in one call on the second."""

    def ask(*inputs: list[int]) -> dict:
        return worker.ask("decode", inputs=inputs, limit=_NEW_TOKENS)

    opening = f"{first}\n\n{_QUESTIONS[0]}"
    one = ask(chat.prompt(opening))
    answer = chat.tokenizer.decode(one["outputs"][0])
    two = ask(chat.prompt(opening, answer, _QUESTIONS[1]))
    four = ask(*(chat.prompt(f"{second}\n\n{question}") for question in _QUESTIONS))
    return {"first": one["seconds"], "second": two["seconds"], "four": four["seconds"]}


def run(arguments: argparse.Namespace, tasks: dict[str, list[str]]) -> Report:
    if not arguments.cnn or not arguments.articles:
        raise Error("prefixes needs articles; give --cnn FILE.")
    chat = _Chat(arguments.target)
    articles = samples.shuffled(arguments.cnn, "article")
    documents = chat.documents(articles[arguments.skip :], 2 * arguments.articles)
    seconds: dict[str, dict[str, float]] = collections.defaultdict(
        lambda: collections.defaultdict(float)
    )
    with started(_CONTENDERS, arguments, is_timed=False) as workers:
        for number, pair in enumerate(zip(documents[::2], documents[1::2], strict=True)):
            for name in list(workers)[:: -1 if number % 2 else 1]:
                for part, taken in _time(workers[name], chat, *pair).items():
                    seconds[name][part] += taken / arguments.articles

    header = ["", "First turn, s", "Second turn, s", "Over the first"]
    header += ["Four questions, s", "Over one"]
    rows = (
        [
            name,
            *(f"{figure:.2f}" for figure in (s["first"], s["second"])),
            f"{s['second'] / s['first']:.3f}",
            *(f"{figure:.2f}" for figure in (s["four"], s["four"] / s["first"])),
        ]
        for name, s in seconds.items()
    )
    caption = f"A document of {_DOCUMENT_TOKENS} tokens, and answers of {_NEW_TOKENS}."
    return Report(f"{caption}\n\n{table(header, rows)}", {"seconds": seconds})
