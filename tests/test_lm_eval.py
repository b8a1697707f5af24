"""The back end for lm-evaluation-harness. The comparison with `hf` also needs torch."""

import json
import os
import shutil
import types

import numpy as np
import pytest
import scipy.special

from speculative import Error
from tests import tiny
from tests.text import test_languages as languages

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # `datasets` would report even a local file's use.
pytest.importorskip("lm_eval")
pytestmark = pytest.mark.slow


def backend(target, **model_args):
    from speculative.lm_eval import SpeculativeLM

    return SpeculativeLM(target=target, **{"draft": None} | model_args)


def requests(*arguments):
    return [types.SimpleNamespace(args=each) for each in arguments]


def expected_score(folder, context, continuation):
    """From one pass over the whole sequence."""
    model = tiny.network(folder)
    source, start = (context, [0]) if model.has_encoder else ([0], context)
    logits = tiny.forced_logits(model, [source], [[*start, *continuation[:-1]]])[0]
    logprobs = scipy.special.log_softmax(logits[len(start) - 1 :], -1)
    return logprobs[np.arange(len(continuation)), continuation].sum()


def test_likelihoods_use_the_model_s_last_position_and_roll_over_longer_text(folders):
    lm, text = backend(folders.gpt2), " ".join(tiny.WORDS)
    ids = list(text.encode())
    found = lm.loglikelihood(requests(("a fox ", "jumps"), ("", "a"), (text[:-4], text[-4:])))
    pairs = (list(b"a fox"), list(b" jumps")), ([256], [97]), (ids[-49:-4], ids[-4:])
    expected = [expected_score(folders.gpt2, *pair) for pair in pairs]
    assert [total for total, _ in found] == pytest.approx(expected, abs=1e-3)
    windows = ([256], ids[:48]), (ids[-49:48], ids[48:])
    whole = sum(expected_score(folders.gpt2, *window) for window in windows)
    assert lm.loglikelihood_rolling(requests((text,), ("",))) == pytest.approx([whole, 0], abs=1e-2)
    with pytest.raises(Error, match="max_length is 48"):
        lm.loglikelihood(requests(("a", text)))


def test_an_encoder_decoder_s_continuation_gets_no_eos(folders):
    lm = backend(folders.t5)
    ((total, _),) = lm.loglikelihood(requests(("a fox", " my dog")))
    pair = lm.tokenizer.encode_input("a fox"), lm.tokenizer.encode(" my dog")
    assert total == pytest.approx(expected_score(folders.t5, *pair), abs=1e-3)


def test_generation_follows_each_request_s_settings(folders, load):
    lm, plain = backend(folders.llama, draft="copy", gamma=2), load(folders.llama, "none")
    (free,) = plain.generate(["a fox"], max_new_tokens=20)
    stop = next(letter for letter in free.text[3:] if letter.isascii())
    sampled = ("a fox", {"max_gen_toks": 20, "do_sample": True, "temperature": 2})
    whole, stopped, one, another = lm.generate_until(
        requests(
            ("a fox", {"max_gen_toks": 20, "top_p": 0.1}),
            ("a fox", {"max_gen_toks": 20, "until": [stop, ""]}),
            sampled,
            sampled,
        )
    )
    assert whole.rstrip("\ufffd") == free.text and stopped == free.text.partition(stop)[0]
    assert len({whole, one, another}) == 3
    with pytest.raises(Error, match="no option typical_p"):
        lm.generate_until(requests(("a", {"typical_p": 0.5})))
    with pytest.raises(Error, match="max_gen_toks is 1024"):
        lm.generate_until(requests(("a", {"max_gen_toks": 1024})))


@pytest.mark.parametrize(
    ("gen_kwargs", "message"),
    [
        ({"max_length": 5}, "max_length in gen_kwargs is 5, which counts a prompt's 5"),
        ({"max_length": "long"}, "max_length in gen_kwargs is 'long'"),
        ({"source_lang": "fr"}, "tokenizer takes none"),
        ({"chat_template_kwargs": {"mood": "!"}}, "gen_kwargs has no chat_template_kwargs"),
    ],
)
def test_bad_gen_kwargs(folders, gen_kwargs, message):
    with pytest.raises(Error, match=message):
        backend(folders.llama).generate_until(requests(("a fox", gen_kwargs)))


@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("NllbTokenizer", {"source_lang": "fra_Latn", "target_lang": "deu_Latn"}),
        ("MBartTokenizer", {"source_lang": "fr_XX", "target_lang": "de_DE"}),
        ("MarianTokenizer", {"target_lang": "deu"}),
    ],
)
def test_languages_are_followed_as_by_generate_and_score(tmp_path, monkeypatch, kind, codes):
    folder, text, answer = languages.write(tmp_path / "model", kind), "a fox", "my dog"
    bare, told = backend(folder), backend(folder, **codes)
    asked, complete = [], bare.generator.shared_scheduler.complete
    monkeypatch.setattr(
        bare.generator.shared_scheduler, "complete", lambda new: asked.extend(new) or complete(new)
    )
    (expected,) = bare.generator.generate([text], max_new_tokens=7, logprobs=True, **codes)
    bare.generate_until(requests((text, codes | {"max_length": 8})))
    assert asked[1].prompt.tokens == asked[0].prompt.tokens
    assert asked[1].completions[0].tokens == expected.tokens
    assert told.generate_until(requests((text, {"max_length": 8}))) == [expected.text]

    labels = told.generator.score([text], [answer], **codes)[0].tokens
    labels = labels[: kind == "NllbTokenizer"] + told.tokenizer.encode(answer)
    (score,) = told.generator.score([text], [labels], **codes)
    assert told.loglikelihood(requests((text, answer)))[0][0] == pytest.approx(score.total)
    for call, second in ((bare.generate_until, {}), (bare.loglikelihood, answer)):
        with pytest.raises(Error, match="text needs a (source|target)_lang"):
            call(requests((text, second)))

    bare.generate_until(requests((text * 30, codes | {"max_length": 2})))
    cut, is_code = asked[-1].prompt.tokens, bare.tokenizer.languages.is_code
    assert len(cut) == 64 and (is_code(cut[0]) or is_code(cut[-1]))


def test_a_system_message_that_the_template_rejects_is_left_out(folders, tmp_path, caplog):
    folder = shutil.copytree(folders.llama, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role != 'user' %}{{ raise_exception('No') }}{% endif %}"
        "{{ m.content }}{% endfor %} {{ enable_thinking }}"
    )
    lm, asked = backend(folder, enable_thinking=False), {"role": "user", "content": "Why?"}
    for _ in range(2):
        assert lm.apply_chat_template([{"role": "system", "content": "a"}, asked]) == "Why? False"
    assert caplog.text.count("System messages are left out") == 1
    with pytest.raises(Error, match="template fails"):
        lm.apply_chat_template([{"role": "tool", "content": "a"}, asked])


def test_the_answer_is_what_follows_the_last_end_of_thinking(folders):
    asked = requests(("a fox", {"max_gen_toks": 20}))
    (whole,) = backend(folders.llama).generate_until(asked)
    end = next(letter for letter in whole if letter.isascii() and letter.isalpha())
    expected = whole.rpartition(end)[2].lstrip()
    for token in (end, ord(end), str(ord(end))):
        assert backend(folders.llama, think_end_token=token).generate_until(asked) == [expected]


def test_the_default_length_is_the_one_that_hf_finds(folders, saved, tmp_path):
    t5 = shutil.copytree(folders.t5, tmp_path / "t5")
    assert backend(t5).max_length == 2048
    tiny.reconfigure(t5 / "tokenizer_config.json", model_max_length=40)
    assert backend(t5).max_length == 40
    assert backend(saved / "t5gemma", vocabulary=t5).max_length == 40
    tiny.reconfigure(t5 / "config.json", n_positions=512)
    assert backend(t5).max_length == 512


def test_the_command_runs_a_chat_task(cli, folders, load, tmp_path):
    rows = [{"q": text, "a": "fox"} for text in ("a fox", "my dog")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "choice", "dataset_path": "json", "test_split": "train", "doc_to_text": "q",
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path)},
        "output_type": "multiple_choice", "doc_to_choice": ["fox", "dog"], "doc_to_target": "a",
    }  # fmt: skip
    (tmp_path / "choice.yaml").write_text(json.dumps(task))
    model_args = {"target": folders.llama, "draft": "none", "chat_template_kwargs": {"mood": "!"}}
    run = cli(
        "lm_eval", "--model=speculative", "--model_args", json.dumps(model_args), "--tasks",
        tmp_path / "choice.yaml", "--apply_chat_template", "--log_samples", "--output_path",
        tmp_path / "out",
    )  # fmt: skip
    assert run.status == 0 and "|choice" in run.out
    (log,) = tmp_path.glob("out/*/samples_*.jsonl")
    sample = json.loads(log.read_text().splitlines()[0])
    expected = load(folders.llama, "none").score(["a fox!>"] * 2, ["fox", "dog"])
    found = [float(total) for total, _ in sample["filtered_resps"]]
    assert found == pytest.approx([score.total for score in expected], abs=1e-3)


@pytest.mark.parametrize(
    ("model_args", "message"),
    [
        ({"pretrained": "a"}, "name the model with target"),
        ({"drafts": "a"}, "did you mean draft"),
        ({"temperature": 1}, "give it in --gen_kwargs"),
        ({"device": "mps"}, "JAX runs on"),
        ({"batch_size": "0"}, "batch_size is 0"),
        ({"max_length": 49}, "max_length is 49"),
        ({"source_lang": "fr"}, "tokenizer takes none"),
        ({"enable_thinking": True}, "add think_end_token"),
    ],
)
def test_bad_model_args(folders, model_args, message):
    with pytest.raises(Error, match=message):
        backend(folders.gpt2, **model_args)


@pytest.mark.parametrize("name", ["google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_answers_are_those_of_the_hf_back_end(hub, name):
    pytest.importorskip("torch")
    pytest.importorskip("accelerate")
    from lm_eval.models.huggingface import HFLM

    ours = backend(hub(name), draft="copy", max_length=24)
    theirs = HFLM(name, device="cpu", dtype="float32", max_length=24)
    # `hf` ties the weights, which under transformers 5 overwrites Flan-T5's output matrix.
    theirs._model = theirs.AUTO_MODEL_CLASS.from_pretrained(name, dtype="float32")
    question, long = "Q: What is the capital of France?\nA:", " ".join(tiny.WORDS * 2)
    pairs = requests((question, " Paris"), (question + " ", "a dog"), ("", "Hi."), (long, " a"))
    found, expected = (np.array(lm.loglikelihood(pairs)) for lm in (ours, theirs))
    np.testing.assert_allclose(found, expected, atol=1e-3)
    found, expected = (lm.loglikelihood_rolling(requests((long,))) for lm in (ours, theirs))
    assert found == pytest.approx(expected, abs=1e-2)
    asked = requests(*((text, {"until": ["."], "max_gen_toks": 6}) for text in (question, long)))
    assert ours.generate_until(asked) == theirs.generate_until(asked)
