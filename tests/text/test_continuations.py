"""A decoder-only model's output goes on from its prompt, whatever spaces its tokenizer adds."""

import pickle
import shutil
from dataclasses import replace

import pytest

import speculative
from speculative.loading.target import Target
from speculative.options import Options
from speculative.processing.input_processor import InputProcessor
from speculative.text import read_tokenizer
from tests import tiny


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def folder(request, saved, tmp_path_factory):
    """A tiny Llama with a SentencePiece tokenizer, or a byte-level one."""
    folder = tmp_path_factory.mktemp("continuing") / "model"
    tiny.write_llama(folder, vocab_size=450, eos_token_id=2, bos_token_id=1)
    (folder / "tokenizer.json").unlink()
    shutil.copytree(
        saved / request.param, folder, dirs_exist_ok=True, ignore=lambda *_: "config.json"
    )
    if request.param == "gpt2":
        tiny.reconfigure(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    return folder


@pytest.mark.parametrize(
    ("prompt", "output"),
    [
        ("The fox", "."),
        ("The", " fox"),
        ("The ", "fox"),
        ("a:\n", "    b"),
        ("Th", "e"),
        ("", "So"),
    ],
)
def test_scores_and_forced_starts_take_the_ids_of_the_joined_text(folder, load, prompt, output):
    target = Target.open(folder)
    joined = target.tokenizer.encode(prompt + output)
    scored, tokens = InputProcessor.of(target).scored(prompt, output, Options(), ("In", "Out"))
    assert tokens and [*scored.tokens, *tokens][-len(joined) :] == joined
    assert len(scored.tokens) + len(tokens) <= len(joined) + 1  # With BOS.

    keywords, generator = {"output_prefix": output, "max_new_tokens": 3}, load(folder, "none")
    (result,) = generator.generate([prompt], **keywords)
    assert result.tokens[: len(tokens)] == tokens and result.text.startswith(output)
    assert "".join(generator.stream(prompt, **keywords)) == result.text


def test_a_prompt_keeps_the_eos_that_its_tokenizer_appends(folders, saved):
    target = Target.open(folders.llama)
    tokenizer = read_tokenizer(str(saved / "t5"))
    processor = InputProcessor(replace(target.checkpoint.config, vocab_size=999), tokenizer)
    for prompt, output in (("The", " fox"), ("Th", "e")):
        scored, tokens = processor.scored(prompt, output, Options(), ("In", "Out"))
        assert scored.tokens == tokenizer.encode_input(prompt)
        assert tokenizer.decode(tokens) == output.strip()


def test_an_output_after_an_empty_prompt_gains_no_space(folders, saved):
    config = replace(Target.open(folders.llama).checkpoint.config, vocab_size=999)
    tokenizer = read_tokenizer(f"{saved}/llama/tokenizer.model", has_encoder=False)
    prompt, tokens = InputProcessor(config, tokenizer).scored("", "The", Options(), ("In", "Out"))
    assert tokenizer.decode(tokens, prompt.continues) == "The"


def test_a_pickled_result_keeps_its_trace(folder, load):
    keywords = {"gamma": 2, "max_new_tokens": 20, "temperature": 5.0, "seed": 0}
    generator = load(folder, "random")
    (result,) = generator.generate(["The fox"], **keywords)
    lines = list(pickle.loads(pickle.dumps(result)).blocks.lines())
    assert lines == list(result.blocks.lines()) and len(lines) == result.target_calls
    assert any(text for line in lines for _, text in line)


def test_the_prompt_and_the_text_are_the_whole_text(folder, load):
    tokenizer, prompt = Target.open(folder).tokenizer, "def add(a, b):\n"
    (spaced,) = tokenizer.encode("a the")[1:]
    others = [[token] for token in range(450) if token != spaced]
    generator, keywords = load(folder, "none"), {"bad_words": others, "max_new_tokens": 2}
    assert generator.generate([prompt], **keywords)[0].text == " the the"
    assert "".join(generator.stream(prompt, **keywords)) == " the the"
    assert generator.generate([prompt], stop=" t", **keywords)[0].tokens == [spaced]


def test_a_forced_start_may_not_hold_a_stop_token(folders, load):
    with pytest.raises(speculative.Error, match="output_prefix holds </s>"):
        load(folders.t5, "none").generate(["a"], output_prefix="a</s>")
