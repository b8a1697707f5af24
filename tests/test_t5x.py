"""T5X's own programs and decoding functions, with and without the adapter."""

import functools
import importlib.util
import json
import re

import jax
import numpy as np
import pytest
from flax import traverse_util

import speculative
from speculative import Error
from speculative.drafters.registry import draft_configs
from speculative.engine.in_t5x import Counts, T5xDecoding
from speculative.formats.t5x_arrays import open_arrays
from speculative.io.storage import Folder
from speculative.options import Options
from tests import processes

needs_t5x = pytest.mark.skipif(
    not importlib.util.find_spec("t5x"), reason="T5X is not installed: it is the t5x extra"
)


def stored(folder):
    """The parameter tree as T5X restores it, the padded inputs, and T5X's outputs."""
    arrays = open_arrays(Folder(folder / "checkpoint_1000"))
    flat = {name: np.float32(array.read().result()) for name, array in arrays.items()}
    expected = json.loads((folder / "expected.json").read_text())
    inputs = [case["encoder_input_tokens"] for case in expected["cases"]]
    return traverse_util.unflatten_dict(flat, sep="/"), padded(inputs, 160), expected


def padded(rows, length):
    return np.int32([row + [0] * (length - len(row)) for row in rows])


def check_counts(aux, gamma):
    """Each call adds one token of the target's own, unless an accepted EOS ends the last."""
    generated, calls, drafted, accepted = (np.asarray(aux[name]) for name in Counts._fields)
    assert set((calls + accepted - generated).flat) <= {0, 1}
    assert (accepted <= drafted).all() and (drafted <= gamma * calls).all() and drafted.any()


@pytest.mark.parametrize(
    "name", ["v1_0_legacy_bf16", pytest.param("scalable_scanned", marks=pytest.mark.slow)]
)
def test_decoding_inside_a_jit_gives_t5x_s_tokens_and_scores(t5x_folders, name):
    params, source, expected = stored(t5x_folders / name)
    drafts = draft_configs(t5x_folders / "v1_1_orbax", None)

    @jax.jit
    def decode(params, source):
        inside = T5xDecoding(params, "float32", 1, drafts)
        start, options = np.zeros((len(source), 1), np.int32), Options(gamma=3, max_new_tokens=32)
        return inside.sample(source, start, 32, options, 0, rescale=False)

    tokens, scores, counts = decode(params, source)
    cases = expected["cases"]
    np.testing.assert_array_equal(tokens[:, 0], padded([c["greedy_tokens"] for c in cases], 32))
    np.testing.assert_allclose(scores[:, 0], [c["greedy_log_prob"] for c in cases], atol=1e-3)
    assert counts.generated[:, 0].tolist() == [len(c["greedy_tokens"]) for c in cases]
    check_counts(counts._asdict(), gamma=3)
    params["decoder"]["decoder_norm"]["scale"] = np.full(32, np.nan, np.float32)
    with pytest.raises(Exception, match="logits are not numbers"):
        jax.block_until_ready(decode(params, source))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 2, "draft_beams": 4}, {"temperature": 1.0, "num_return_sequences": 3}],
)
def test_the_counts_are_those_of_generate(t5x_folders, settings):
    target = t5x_folders / "v1_1_legacy"
    params, source, _ = stored(target)
    draft = t5x_folders / "v1_1_orbax" if "temperature" in settings else target
    options = Options(gamma=2, max_new_tokens=12, **settings)

    @jax.jit
    def decode(params, source):
        inside = T5xDecoding(params, "float32", 1, draft_configs(draft, None))
        start = np.zeros((len(source), 1), np.int32)
        if options.num_beams > 1:
            return inside.beam_search(source, start, 12, options)
        return inside.sample(source, start, 12, options, 7, rescale=False)

    tokens, scores, counts = decode(params, source[:2])
    generator = speculative.load(target, draft, kernels="xla")
    inputs = [np.trim_zeros(row).tolist() for row in source[:2]]
    results = generator.generate(inputs, gamma=2, max_new_tokens=12, seed=7, **settings)
    assert (np.diff(scores) >= 0).all() and counts.accepted.any()
    for i, result in enumerate(results):
        row = i // options.samples
        place = tokens[row].tolist().index(padded([result.tokens], 12)[0].tolist())
        found = [count[row, place] for count in counts[1:]]
        assert found == [result.target_calls, result.drafted, result.accepted]


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Error, match="install the t5x extra"):
        exec(compile(open(speculative.__path__[0] + "/t5x.py").read(), "t5x", "exec"), {})  # noqa: SIM115


@pytest.fixture
def model_with(t5x_folders):
    import seqio
    from t5x import models
    from t5x.examples.t5 import network

    params, source, expected = stored(t5x_folders / "v1_1_legacy")
    known = {k: v for k, v in expected["config"].items() if hasattr(network.T5Config, k)}
    module = network.Transformer(network.T5Config(vocab_size=256, **known))
    vocabulary = seqio.PassThroughVocabulary(256, eos_id=1)
    batch = {"encoder_input_tokens": source, "decoder_input_tokens": np.zeros((5, 24), np.int32)}
    build = functools.partial(models.EncoderDecoderModel, module, vocabulary, vocabulary, None)
    return build, params, batch


@needs_t5x
@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "settings", "decodes"),
    [
        ("temperature_sample", {"temperature": 0.0, "topk": 0}, 1),
        ("temperature_sample", {"temperature": 0.0, "rescale_log_probs": False}, 1),
        ("temperature_sample", {"max_decode_steps": 5}, 2),
        ("beam_search", {}, 1),
        ("beam_search", {"alpha": 1.0}, 3),
    ],
)
@pytest.mark.parametrize("prompted", [False, True])
def test_predictions_and_scores_equal_t5x_s(
    model_with, t5x_folders, function, settings, decodes, prompted
):
    from t5x import decoding

    from speculative.t5x import SpeculativeModel

    build, params, batch = model_with
    theirs = build(decode_fn=functools.partial(getattr(decoding, function), **settings))
    ours = SpeculativeModel(theirs, t5x_folders / "v1_1_orbax", gamma=2)
    options = {"num_decodes": decodes, "return_all_decodes": True, "prompt_with_targets": prompted}
    batch["decoder_input_tokens"][:3, :4] = [[0, 7, 8, 9], [0, 5, 0, 0], [0, 9, 9, 0]]
    (tokens, aux), (wanted, wanted_aux) = (
        jax.jit(functools.partial(model.predict_batch_with_aux, **options))(params, batch)
        for model in (ours, theirs)
    )
    np.testing.assert_array_equal(tokens, wanted)
    np.testing.assert_allclose(aux["scores"], wanted_aux["scores"], atol=1e-3)
    assert {name: value.shape for name, value in aux.items()} == dict.fromkeys(
        ["scores", *Counts._fields], (5, decodes)
    )
    check_counts(aux, gamma=2)


@needs_t5x
@pytest.mark.slow
def test_the_best_sample_keeps_its_own_counts(model_with, t5x_folders):
    from t5x import decoding

    from speculative.t5x import SpeculativeModel, draft_metrics

    build, params, batch = model_with
    theirs = build(decode_fn=functools.partial(decoding.temperature_sample, topk=0))
    ours = SpeculativeModel(theirs, t5x_folders / "v1_1_orbax", gamma=2)
    predict = functools.partial(ours.predict_batch_with_aux, num_decodes=3)
    (_, best), (_, every) = (
        jax.jit(functools.partial(predict, return_all_decodes=all_))(params, batch)
        for all_ in (False, True)
    )
    check_counts(every, gamma=2)
    assert (every["target_calls"][:, 0] != every["target_calls"][:, -1]).any()
    for name, value in best.items():
        np.testing.assert_allclose(value, every[name][:, -1], rtol=1e-5)
    assert draft_metrics([], [], {"scores": best["scores"]}) == {}


@needs_t5x
@pytest.mark.slow
def test_what_would_decode_otherwise_is_refused(model_with):
    from t5x import decoding

    from speculative.t5x import SpeculativeModel

    build, *_ = model_with
    with pytest.raises(Error, match="logit_callback_fn is not supported"):
        SpeculativeModel(
            build(functools.partial(decoding.temperature_sample, logit_callback_fn=id)), "copy"
        )
    with pytest.raises(Error, match="use T5X's beam_search or temperature_sample"):
        SpeculativeModel(build(print), "copy")


MODEL = """
from __gin__ import dynamic_registration
import seqio
from t5x import decoding, models, utils
from t5x import partitioning
from t5x.examples.t5 import network
include 't5x/examples/t5/t5_1_1/base.gin'
include 't5x/configs/runs/{program}.gin'
seqio.SentencePieceVocabulary.sentencepiece_model_file = '{vocabulary}'
seqio.SentencePieceVocabulary.extra_ids = 100
network.T5Config:
  vocab_size = 256
  dtype = 'float32'
  emb_dim = 32
  num_heads = 4
  num_encoder_layers = 2
  num_decoder_layers = 2
  head_dim = 6
  mlp_dim = 48
utils.RestoreCheckpointConfig.dtype = 'float32'
utils.DatasetConfig.batch_size = 8
# The four heads cannot be split between eight devices.
partitioning.PjitPartitioner.logical_axis_rules = [
  ('batch', 'data'), ('vocab', 'model'), ('mlp', 'model')]
DROPOUT_RATE = 0.0
MIXTURE_OR_TASK_NAME = 'words'
MIXTURE_OR_TASK_MODULE = 'tests.seqio_task'
TASK_FEATURE_LENGTHS = {{'inputs': 32, 'targets': 16}}
CHECKPOINT_PATH = '{checkpoint}'
""".replace(
    "from t5x import decoding, models, utils",
    "from t5x import decoding\nfrom t5x import models\nfrom t5x import utils",
)
DECODING = {
    "eval": "models.EncoderDecoderModel.predict_batch_with_aux.num_decodes = 3",
    "infer": "models.EncoderDecoderModel.decode_fn = @decoding.temperature_sample\n"
    "decoding.temperature_sample.temperature = 0.0\ndecoding.temperature_sample.topk = 0",
}


@needs_t5x
@pytest.mark.slow
@pytest.mark.parametrize(("program", "devices"), [("eval", 1), ("infer", 8)])
def test_t5x_s_programs_write_the_same_predictions(
    t5x_folders, folders, tmp_path, program, devices
):
    vocabulary, checkpoint = (
        f"{folders.t5}/spiece.model",
        t5x_folders / "v1_1_legacy/checkpoint_1000",
    )
    config = MODEL.format(program=program, vocabulary=vocabulary, checkpoint=checkpoint)
    (tmp_path / "model.gin").write_text(config + DECODING[program])
    adapter = [
        "--gin_file=speculative/configs/t5x/speculative.gin",
        f"--gin.DRAFT='{t5x_folders}/v1_1_orbax'",
        "--gin.GAMMA=2",
        *["--gin.infer.mode='predict_with_aux'"] * (program == "infer"),
    ]
    written = []
    for name, extra in {"theirs": [], "ours": adapter}.items():
        flags = (
            f"--gin_file={tmp_path}/model.gin",
            f"--gin.{program.upper()}_OUTPUT_DIR='{tmp_path / name}'",
        )
        processes.run(
            "-m",
            f"t5x.{program}",
            *flags,
            *extra,
            devices=devices,
            environment={"TEST_VOCABULARY": vocabulary, "TEST_DRAFT_METRICS": "1" * bool(extra)},
        )
        (path,) = (
            p
            for p in (tmp_path / name).rglob("words-*.jsonl*")
            if not re.search("metrics|COMPLETED", p.name)
        )
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        written.append([row["prediction"] for row in rows])
    assert written[0] == written[1] and len(written[0]) == 6
    aux = {
        name: [row["aux"][name] if program == "infer" else row[f"aux_{name}"] for row in rows]
        for name in Counts._fields
    }
    check_counts(aux, gamma=2)
    if program == "eval":
        metrics = json.loads(path.with_name("words-metrics.jsonl").read_text())
        per_call = sum(aux["generated"]) / sum(aux["target_calls"])
        assert metrics["tokens_per_call"] == pytest.approx(per_call)
        share = sum(aux["accepted"]) / sum(aux["drafted"])
        assert metrics["accepted_per_drafted"] == pytest.approx(share)
