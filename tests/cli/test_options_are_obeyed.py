"""A command that takes a decoding option makes the request that Python's `generate` would."""

import dataclasses
import importlib

import pytest

from speculative.engine.scheduler import Scheduler
from speculative.options import DECLARATIONS

SAMPLED, BEAMS = {"temperature": 0.5}, {"num_beams": 2, "draft_beams": 2}
THEIRS = BEAMS | {"beam_search": "transformers"}
# Each option's value, and the options that it needs beside it.
CASES = {
    "gamma": (3, {}), "draft_nodes": (5, {}), "draft_beams": (3, BEAMS),
    "verifier": ("block", SAMPLED), "lenience": (0.5, {}), "temperature": (0.5, {}),
    "top_k": (3, SAMPLED), "top_p": (0.5, SAMPLED), "min_p": (0.1, SAMPLED), "seed": (7, SAMPLED),
    "num_return_sequences": (2, SAMPLED), "num_beams": (2, {}),
    "beam_search": ("t5x", BEAMS), "length_penalty": (2.0, BEAMS),
    "early_stopping": ("never", THEIRS), "max_new_tokens": (5, {}), "min_new_tokens": (4, {}),
    "repetition_penalty": (1.5, {}), "no_repeat_ngram_size": (2, {}), "bad_words": ("fox", {}),
    "stop": ("dog", {}), "output_prefix": ("my", {}), "generation_config": ("other.json", {}),
    "logprobs": (True, {}), "chat": (True, {}), "max_input_tokens": (3, {}), "batch_size": (2, {}),
    "json_schema": ('{"type": "null"}', {}), "regex": ("fox|dog", {}), "choices": ("fox", {}),
    "chat_template_kwargs": ({"mood": "glad"}, {"chat": True}),
}  # fmt: skip
COMMANDS = {"generate": [], "evaluate": ["--output_dir=run"], "tune": ["--output=tuned.gin"]}
TEXTS = ["a lazy fox", "a fine dog"]


class Captured(BaseException):
    """Carries the first drafted request."""


def capture(submit):
    def capturing(scheduler, requests):
        prompt, options = requests[0].prompt, requests[0].options
        if options.gamma == 0:  # The plain decoding that is compared with.
            for request in requests:
                request.options = dataclasses.replace(options, max_new_tokens=4)
            return submit(scheduler, requests)
        table = prompt.constraint  # Two loads give equal tables that are not the same object.
        prompt = prompt._replace(constraint=table and table.transitions.tobytes())
        raise Captured(prompt, dataclasses.replace(options, seed=options.seed or 0))

    return capturing


def first_batch(work):
    with pytest.raises(Captured) as caught:
        work()
    return caught.value.args


def test_every_option_has_a_case():
    # The first is no flag. The others need another model, and have tests/text/test_languages.py.
    assert CASES.keys() == {*DECLARATIONS} - {"processors", "source_lang", "target_lang"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (command, flag.name)
        for command in COMMANDS
        for flag in importlib.import_module(f"speculative.cli.{command}").FLAGS
        if flag.name in CASES
    ],
)
def test_an_option_reaches_the_scheduler(cli, folders, load, tmp_path, monkeypatch, command, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Scheduler, "submit", capture(Scheduler.submit))
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    (tmp_path / "other.json").write_text('{"no_repeat_ngram_size": 3}')
    value, beside = CASES[name]
    without = {"gamma": 2, "batch_size": 1} | beside
    keywords, generator = without | {name: value}, load(folders.llama, folders.llama_draft)
    given = [f"--{key}={value}".replace("'", '"') for key, value in keywords.items()]
    models = "--target", folders.llama, "--draft", folders.llama_draft, "--input=in.txt"

    def of_python(keywords):
        return first_batch(lambda: generator.generate(TEXTS, **{"seed": 0} | keywords))

    found = first_batch(lambda: cli(command, *models, *given, *COMMANDS[command]))
    assert found == of_python(keywords) != of_python(without)
