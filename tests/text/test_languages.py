"""Language codes go where transformers' tokenizers and `generate` put them."""

import json

import pytest
import sentencepiece

from speculative import Error
from speculative.loading.target import Target
from speculative.options import Options
from speculative.processing.input_processor import InputProcessor
from tests import tiny

TEXT, ANSWER, EOS = "the quick brown fox", "a lazy dog", 2
# By tokenizer: the model_type, and two of its codes.
KINDS = {
    "NllbTokenizer": ("m2m_100", "fra_Latn", "deu_Latn"),
    "M2M100Tokenizer": ("m2m_100", "fr", "de"),
    "MBart50Tokenizer": ("mbart", "fr_XX", "de_DE"),
    "MBartTokenizer": ("mbart", "fr_XX", "de_DE"),
}
SHORT = {"max_new_tokens": 6, "min_new_tokens": 4}


def write(folder, kind, generation=None, **settings):
    model_type = KINDS[kind][0] if kind in KINDS else "marian"
    tiny.write_bart(folder, model_type=model_type)
    ids = {"unk_id": 0, "bos_id": 1, "eos_id": 2, "pad_id": -1}
    models = {"sentencepiece.bpe.model": tiny.sentencepiece_model(**ids)}
    pieces = ["<s>", "<pad>", "</s>", "<unk>"]
    if model_type == "marian":
        models = {
            "source.spm": tiny.sentencepiece_model(**ids),
            "target.spm": tiny.sentencepiece_model([*tiny.WORDS, *ANSWER.split() * 9], **ids),
        }
        pieces += [">>deu<<", ">>fra<<"]
    for name, content in models.items():
        (folder / name).write_bytes(content)
        pieces += sentencepiece.SentencePieceProcessor(model_proto=content).id_to_piece(
            [*range(tiny.PIECES)]
        )
    if kind in ("M2M100Tokenizer", "MarianTokenizer"):
        vocabulary = {piece: token for token, piece in enumerate(dict.fromkeys(pieces))}
        (folder / "vocab.json").write_text(json.dumps(vocabulary))
    if kind == "NllbTokenizer":
        settings["extra_special_tokens"] = ["eng_Latn", "deu_Latn", "fra_Latn"]
    tiny.reconfigure(folder / "tokenizer_config.json", tokenizer_class=kind, **settings)
    tiny.reconfigure(folder / "generation_config.json", **generation or {})
    return str(folder)


def theirs(folder, **settings):
    Target.open(folder).tokenizer.wait()  # Two threads must not import transformers at once.
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder, **settings)


def processor(folder):
    return InputProcessor.of(Target.open(folder))


@pytest.mark.parametrize("kind", KINDS)
def test_inputs_and_labels_have_the_ids_of_transformers(tmp_path, kind):
    folder, (_, source, target) = write(tmp_path / "model", kind), KINDS[kind]
    ours, options = processor(folder), {"source_lang": source, "target_lang": target}
    auto = theirs(folder, src_lang=source, tgt_lang=target)
    expected = auto(TEXT, text_target=ANSWER)
    prompt, labels = ours.scored(TEXT, ANSWER, Options(**options), ("In", "Out"))
    assert prompt.tokens == expected.input_ids
    # mBART's last label is its language, which transformers turns round to start the decoder.
    assert labels + [prompt.start] * (kind == "MBartTokenizer") == expected.labels
    assert ours.tokenizer.decode(expected.labels) == ANSWER
    cut = ours.prompt(0, TEXT, Options(**options, max_input_tokens=4))
    assert cut.tokens == auto(TEXT, truncation=True, max_length=4).input_ids


@pytest.mark.parametrize("kind", KINDS)
def test_text_without_its_languages_is_refused_with_some_codes(tmp_path, kind):
    ours, (_, source, target) = processor(write(tmp_path / "model", kind)), KINDS[kind]
    for given, message in [
        ({"source_lang": source}, "needs a target_lang"),
        ({"target_lang": target}, "needs a source_lang"),
        ({"source_lang": source, "target_lang": "German"}, "no target_lang 'German'"),
    ]:
        with pytest.raises(Error, match=f"{message}.*such as.*{target}"):
            ours.prompt(0, TEXT, Options(**given))
    assert ours.prompt(0, [7, 8], Options()).tokens == [7, 8]


def test_a_checkpoint_s_own_languages_are_the_defaults(tmp_path):
    stock = processor(write(tmp_path / "stock", "NllbTokenizer"))
    saved = {"forced_bos_token_id": stock.tokenizer.languages.ids["deu_Latn"]}
    tuned = processor(write(tmp_path / "tuned", "NllbTokenizer", saved, src_lang="fra_Latn"))
    flags = Options(source_lang="fra_Latn", target_lang="deu_Latn", output_prefix="a")
    assert tuned.prompt(0, TEXT, Options(output_prefix="a")) == stock.prompt(0, TEXT, flags)


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_reads_the_target_s_code_and_splits_outputs_by_its_second_model(tmp_path):
    folder = write(tmp_path / "model", "MarianTokenizer")
    ours, expected = processor(folder), theirs(folder)(f">>deu<< {TEXT}", text_target=ANSWER)
    prompt, labels = ours.scored(TEXT, ANSWER, Options(target_lang="deu"), ("In", "Out"))
    assert (prompt.tokens, labels) == (expected.input_ids, expected.labels)
    assert labels == ours.output_tokens(ANSWER, "Out") != ours.tokenizer.encode_input(ANSWER)
    assert ours.prompt(0, f">>deu<< {TEXT}", Options()).tokens == expected.input_ids
    with pytest.raises(Error, match="needs a target_lang.*deu, fra"):
        ours.prompt(0, TEXT, Options())


@pytest.mark.parametrize("option", ["source_lang", "target_lang"])
def test_a_model_without_languages_refuses_them(folders, option):
    with pytest.raises(Error, match=f"{option} is set, and the target's tokenizer takes none"):
        processor(folders.t5).prompt(0, TEXT, Options(**{option: "de"}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "setting"),
    [("NllbTokenizer", "forced_bos_token_id"), ("MBartTokenizer", "decoder_start_token_id")],
)
def test_the_flag_decodes_as_a_checkpoint_saved_for_that_language(
    tmp_path, load, cli, kind, setting
):
    folder, (_, source, target) = write(tmp_path / "stock", kind), KINDS[kind]
    auto = theirs(folder, src_lang=source)
    tuned = write(tmp_path / "tuned", kind, {setting: auto.convert_tokens_to_ids(target)})
    (expected,) = load(tuned, "none").generate([auto.encode(TEXT)], logprobs=True, **SHORT)
    flags = "--target", folder, "--source_lang", source, "--target_lang", target
    limits = [f"--{name}={value}" for name, value in SHORT.items()]
    found = json.loads(cli("generate", *flags, *limits, "--logprobs", TEXT).out)
    assert found["tokens"] == expected.tokens and target not in found["text"]
    assert found["logprobs"] == pytest.approx(expected.logprobs, abs=1e-5)
    (score,) = load(tuned, "none").score([auto.encode(TEXT)], [ANSWER])
    assert json.loads(cli("score", *flags, TEXT, ANSWER).out)["total"] == pytest.approx(score.total)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("code", "is_special"), [("swg", True), ("swg", False), ("pt-BR", False)])
def test_a_code_that_a_fine_tune_added_is_a_language(tmp_path, kind, code, is_special):
    folder, source = write(tmp_path / "model", kind), KINDS[kind][1]
    auto, spelt = theirs(folder), f"__{code}__" if kind == "M2M100Tokenizer" else code
    auto.add_tokens([spelt], special_tokens=is_special)
    auto.add_tokens(["wizard"])
    auto.save_pretrained(folder)
    token, word = auto.convert_tokens_to_ids([spelt, "wizard"])
    ours = processor(folder)
    assert token in ours.prompt(0, TEXT, Options(source_lang=code, target_lang=source)).tokens
    if kind != "M2M100Tokenizer":  # transformers gives its added words the ids of its languages.
        assert ours.tokenizer.decode([word]) == "wizard"
    with pytest.raises(Error, match="no source_lang '</s>'"):
        ours.prompt(0, TEXT, Options(source_lang="</s>", target_lang=source))

    flags = Options(source_lang=source, target_lang=code, output_prefix="a")
    flagged = ours.prompt(0, TEXT, flags)
    assert token in (flagged.start, flagged.forced[0])
    setting = "decoder_start_token_id" if kind == "MBartTokenizer" else "forced_bos_token_id"
    tiny.reconfigure(tmp_path / "model/generation_config.json", **{setting: token})
    saved = processor(folder).prompt(0, TEXT, Options(source_lang=source, output_prefix="a"))
    assert (saved.tokens, saved.forced) == (flagged.tokens, flagged.forced)
    if kind == "MBart50Tokenizer":
        tiny.reconfigure(tmp_path / "model/tokenizer_config.json", src_lang=code)
        assert token in processor(folder).prompt(0, TEXT, Options()).tokens


def test_mbart_50_has_its_codes_with_only_a_sentencepiece_file(tmp_path):
    folder = write(tmp_path / "model", "MBart50Tokenizer", additional_special_tokens=None)
    prompt = processor(folder).prompt(0, TEXT, Options(source_lang="fr_XX", target_lang="de_DE"))
    assert prompt.tokens == theirs(folder, src_lang="fr_XX").encode(TEXT)
