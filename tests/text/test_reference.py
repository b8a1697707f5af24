"""Ids in and text out are transformers', on random text: special tokens, odd spaces, scripts."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speculative.text import read_tokenizer
from speculative.text.chat import Conversation
from tests.text.opening import tokenizer_of

OLDER = ["t5", "t5_added_tokens_json", "t5_declared", "mt5", "byt5", "codet5", "gpt2",
         "gpt2_prefixed", "llama", "llama_legacy", "qwen2", "qwen3"]  # fmt: skip
FOLDERS = [*OLDER, *(f"{name}_tuned" for name in OLDER), "umt5", "llama3"]
PUBLIC = ["google-t5/t5-small", "google-t5/t5-base", "google/flan-t5-small",
          "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]  # fmt: skip
WITH_BYTE_TOKENS, T5_UNKNOWN = ("mt5", "mt5_tuned", "umt5"), 2
STREAMED = ["mt5", "t5_declared", "byt5", "gpt2_tuned", "llama_tuned"]


@functools.cache
def references(saved):
    return json.loads((saved / "reference.json").read_text("utf-8"))["tokenizers"]


@pytest.mark.parametrize(
    "name", [*FOLDERS, *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLIC)]
)
def test_ids_in_and_text_out_are_transformers(saved, hub, name):
    if name in PUBLIC:
        hub(PUBLIC[0])  # Shows that the hub can be reached. The others' weights are not needed.
    tokenizer = tokenizer_of(name if name in PUBLIC else saved / name)
    reference = references(saved)[name]
    assert tokenizer.size == reference["size"]
    # Where transformers gives <unk>, or spells a byte token out, we do as SentencePiece does.
    has_bytes, as_bytes = name in WITH_BYTE_TOKENS, {T5_UNKNOWN, *range(3, 3 + 256)}
    inputs = [row for row in reference["inputs"] if not (has_bytes and as_bytes & {*row[2]})]
    outputs = [row for row in reference["outputs"] if not (has_bytes and as_bytes & {*row[0]})]
    assert min(len(inputs), len(outputs)) >= 20
    for text, framed, bare in inputs:
        assert (tokenizer.encode_input(text), tokenizer.encode(text)) == (framed, bare), text
    for tokens, text in outputs:
        assert tokenizer.decode(tokens) == text, tokens
    for messages, tokens in reference["chats"]:
        assert tokenizer.encode_chat(Conversation(messages, {}, is_verbatim=True)) == tokens
        # The stored template skips the role `tool`, which is refused unless a chat is verbatim.
        if all(message["role"] != "tool" for message in messages):
            found = tokenizer.encode_chat(Conversation.parse(messages))
            assert [t for t in found if t in tokenizer.added] == [
                t for t in tokens if t in tokenizer.added
            ]
            assert tokenizer.decode(found) == tokenizer.decode(tokens), messages
            spells = any(tokenizer.pieces[t] in str(messages) for t in tokenizer.added)
            assert spells or found == tokens, messages


@pytest.mark.parametrize("name", WITH_BYTE_TOKENS)
def test_byte_tokens_are_read_and_written_as_by_sentencepiece(saved, name):
    tokenizer, trained = tokenizer_of(saved / name), read_tokenizer(f"{saved}/mt5/spiece.model")
    text = "🙂 The fox, नमस्ते 한국어 dogs"
    assert tokenizer.encode(text) == trained.encode(text)
    assert tokenizer.decode(trained.encode(text)) == text


def test_every_stored_reference_is_checked(saved):
    assert set(references(saved)) == {*FOLDERS, *PUBLIC}
    assert sum(bool(reference["chats"]) for reference in references(saved).values()) == 8


@pytest.mark.parametrize("name", STREAMED)
@settings(deadline=None, max_examples=60, derandomize=True, database=None)
@given(words=st.lists(st.sampled_from([*"an .,'ü語🙂\n", " n't", " 's", " ' ", "</s>", "<dose>"])))
def test_settled_text_is_never_taken_back(saved, name, words):
    tokenizer = tokenizer_of(saved / name)
    tokens = tokenizer.encode("".join(words))
    texts = [tokenizer.decode_settled(tokens[:count]) for count in range(len(tokens) + 1)]
    for earlier, later in zip(texts, [*texts[1:], tokenizer.decode(tokens)], strict=True):
        assert later.startswith(earlier)


@pytest.mark.parametrize("name", ["t5_tuned", "byt5", "codet5", "gpt2", "llama_tuned", "qwen3"])
def test_the_bytes_of_tokens_join_to_their_text(saved, name):
    tokenizer = tokenizer_of(saved / name)
    spelled, start = tokenizer.token_bytes(), tokenizer.encode("The")
    for _, _, tokens in references(saved)[name]["inputs"]:
        rest = b"".join(spelled[token] for token in tokens).decode()
        assert tokenizer.decode(start + tokens) == "The" + rest
