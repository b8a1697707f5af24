import json
import shutil
from pathlib import Path

import pytest

import speculative
from speculative.formats.hub import ModelFiles
from speculative.text import read_tokenizer
from tests import tiny
from tests.text.opening import tokenizer_of

T5_EOS, T5_UNKNOWN = 1, 2


def test_t5_s_two_tokenizer_files_agree(hub):
    files = ModelFiles(hub("google-t5/t5-small"))
    pieces, converted = (
        read_tokenizer(str(files.find(f))) for f in ("spiece.model", "tokenizer.json")
    )
    assert pieces.fingerprint == converted.fingerprint and pieces.size == converted.size == 32100
    assert pieces.encode("Grüße aus Köln!") == converted.encode("Grüße aus Köln!")

    tokens = pieces.encode("The <extra_id_0> walks in <extra_id_99> park")
    assert [token for token in tokens if token >= 32000] == [32099, 32000]
    assert pieces.decode([0, *tokens, 32127, 1]) == "The <extra_id_0> walks in <extra_id_99> park"


@pytest.mark.parametrize("name", ["t5_tuned", "t5_added_tokens_json", "t5_declared"])
def test_an_added_token_has_its_own_id_though_spiece_model_is_there(saved, name):
    assert (saved / name / "spiece.model").exists()
    tokenizer, first_added = tokenizer_of(saved / name), tokenizer_of(saved / "t5").size
    assert tokenizer.encode("<dose>") == [first_added]
    assert tokenizer.decode([first_added]) == "<dose>"


def test_eos_in_a_text_is_a_token_for_a_folder_and_letters_for_t5x(saved):
    text = "Yes. </s> No."
    assert tokenizer_of(saved / "t5").encode_input(text).count(T5_EOS) == 2
    assert read_tokenizer(f"{saved}/t5/spiece.model").encode_input(text).count(T5_EOS) == 1


def test_sentinels_are_kept_whichever_file_the_folder_has(saved):
    for name in ("t5", "t5_tuned"):
        tokenizer = tokenizer_of(saved / name)
        tokens = [0, *tokenizer.encode("<extra_id_0> fox <extra_id_1>"), T5_UNKNOWN, 9999, T5_EOS]
        assert tokenizer.decode(tokens) == "<extra_id_0> fox<extra_id_1>"


def test_a_bare_sentencepiece_model_starts_a_decoder_s_input_with_bos(saved):
    bare = read_tokenizer(f"{saved}/llama/tokenizer.model", has_encoder=False)
    assert bare.encode_input("The fox") == tokenizer_of(saved / "llama").encode_input("The fox")


def test_codet5_s_sentinels_may_be_listed_in_the_map_of_special_tokens(saved, tmp_path):
    folder = shutil.copytree(saved / "codet5", tmp_path / "codet5")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    listed = {"additional_special_tokens": [*settings.pop("added_tokens_decoder").values()]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text(json.dumps(listed))
    text = "def <extra_id_0>(a): <extra_id_1>"
    assert tokenizer_of(folder).encode(text) == tokenizer_of(saved / "codet5").encode(text)


def test_spaces_are_kept_only_where_they_change_the_ids(saved):
    names = ("t5", "byt5", "gpt2", "llama")
    assert [tokenizer_of(saved / name).keeps_spaces for name in names] == [False, True, True, True]


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("t5", {"tokenizer_class": "MyOwnTokenizer"}, "MyOwnTokenizer, .* never run"),
        ("t5", {"added_tokens_decoder": {"300": 1}}, "Cannot read the tokenizer of .*t5"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(changed, name, settings, named):
    with pytest.raises(speculative.Error, match=named):
        tokenizer_of(changed(name, **settings))


@pytest.mark.parametrize(
    ("name", "file"),
    [("t5", "spiece.model"), ("t5_tuned", "tokenizer.json"), ("gpt2", "vocab.json")],
)
def test_a_file_that_is_cut_short_is_named(changed, name, file):
    path = changed(name) / file
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(speculative.Error, match=f"Cannot read .*{file}"):
        tokenizer_of(path.parent)


def test_a_folder_s_own_code_is_never_run(changed):
    folder = changed("gpt2", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert tokenizer_of(folder).encode("The fox") and not (folder / "ran").exists()


def test_a_t5_vocabulary_that_is_bpe_is_used_as_bpe(folders):
    trained = read_tokenizer(f"{folders.t5}/spiece.model")
    assert [*map(tokenizer_of(folders.t5).encode, tiny.TEXTS)] == [*map(trained.encode, tiny.TEXTS)]


def test_vocabulary_takes_a_folder_with_its_chat_template(folders, load, tmp_path):
    bare = shutil.copytree(
        folders.llama, tmp_path / "bare", ignore=shutil.ignore_patterns("*n*r.*")
    )
    assert not (bare / "tokenizer.json").exists()
    (bare / "chat_template.jinja").unlink()
    found, expected = (
        generator.generate(["Hi"], chat=True, max_new_tokens=5)
        for generator in (load(bare, "none", vocabulary=folders.llama), load(folders.llama, "none"))
    )
    assert (found[0].tokens, found[0].text) == (expected[0].tokens, expected[0].text)
    with pytest.raises(speculative.Error, match="has no tokenizer"):
        speculative.load(bare, vocabulary=bare)


def test_vocab_json_without_its_merges_is_refused(changed):
    folder = changed("gpt2")
    (folder / "merges.txt").unlink()
    with pytest.raises(speculative.Error, match="needs vocab.json and merges.txt"):
        tokenizer_of(folder)


@pytest.mark.parametrize("name", ["t5", "byt5", "gpt2", "llama", "qwen3"])
def test_added_tokens_do_not_part_a_pair(saved, name):
    stock, tuned = tokenizer_of(saved / name), tokenizer_of(saved / f"{name}_tuned")
    assert stock.can_draft_for(tuned) and tuned.can_draft_for(stock)
    assert tuned.accepts(stock.fingerprint) and tuned.fingerprint != stock.fingerprint
    assert not stock.can_draft_for(tokenizer_of(saved / "mt5"))


def test_a_stock_model_drafts_for_one_with_added_tokens(folders, tmp_path):
    size = tiny.T5_VOCAB + 2  # The last two ids are past the draft's embedding.
    target = Path(tiny.write_t5(tmp_path / "tuned", vocab_size=size))
    added = {f"<dose{i}>": i for i in range(tiny.PIECES + 100, size)}
    (target / "added_tokens.json").write_text(json.dumps(added))
    generator, texts = speculative.load(target, folders.t5), [f"a <dose{size - 1}> fox"]
    (drafted,), (plain,) = (generator.generate(texts, gamma=g, max_new_tokens=12) for g in (3, 0))
    assert drafted.tokens == plain.tokens and drafted.drafted


def test_a_vocabulary_of_the_same_size_with_other_tokens_is_refused(folders, tmp_path):
    draft = Path(tiny.write_t5(tmp_path / "draft"))
    (draft / "spiece.model").write_bytes(tiny.sentencepiece_model([w.upper() for w in tiny.WORDS]))
    (draft / "model.safetensors").unlink()  # It is refused before any weights are looked for.
    with pytest.raises(speculative.Error, match="another tokenizer"):
        speculative.load(folders.t5, draft)


def test_without_a_tokenizer_ids_work_and_text_needs_a_vocabulary(folders, tmp_path):
    folder = Path(tiny.write_t5(tmp_path / "model"))
    (folder / "spiece.model").unlink()
    generator = speculative.load(folder, "none")
    assert len(generator.generate([[5, 6, 1]], max_new_tokens=3)[0].tokens) == 3
    with pytest.raises(speculative.Error, match="name one with vocabulary"):
        generator.generate(["a fox"])
    named = speculative.load(folder, "none", vocabulary=f"{folders.t5}/spiece.model")
    assert named.generate(["a fox"], max_new_tokens=9)[0].text
