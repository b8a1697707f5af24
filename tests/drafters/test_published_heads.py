"""EAGLE-3, DFlash and DSpark, against what scripts/make_head_reference.py stored of their makers'.

A wrong layer or offset would keep the output exact, so the heads' own logits are compared.
"""

import dataclasses
import importlib.util
import json
import shutil
import tarfile
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from safetensors.numpy import load_file

import speculative
from speculative import Error
from speculative.decoding import pacing, rows, trees
from speculative.decoding.protocols import Draw, Proposal
from speculative.drafters.published import dflash
from speculative.drafters.registry import parse_draft
from speculative.kernels import NativeBackend
from speculative.loading import kernel_check
from speculative.loading.target import Target
from tests import processes, tiny, toy
from tests.cuda import emulator

KINDS = ["eagle3_specforge", "dflash_z_lab", "dspark_speculators"]
VARIANTS = [
    "eagle3_specforge_wide", "eagle3_speculators", "eagle3_speculators_deep",
    "dflash_z_lab_windowed", "dflash_specforge", "dflash_speculators", "dspark_specforge",
    "dspark_specforge_gated",
]  # fmt: skip
GUESSES = 4
PROMPTS = [[5, 9, 13, 7, 22, 31, 8, 40, 11, 6, 17, 4], [30]]
SEEN = {}  # By the anchor and the depth, or "confidence".
CAPACITIES = set()


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    with tarfile.open(processes.ROOT / "tests/data/heads.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture
def edited(heads, tmp_path):
    def copy(name, **changes):
        folder = shutil.copytree(heads / name, tmp_path / name)
        tiny.reconfigure(folder / "config.json", **changes)
        return folder

    return copy


def record(anchors, limits, key, values):
    for anchor, limit, row in zip(anchors, limits, values, strict=True):
        if limit == GUESSES:
            SEEN.setdefault((int(anchor), np.asarray(key).item()), np.array(row))


class Scripted(struct.PyTreeNode):
    """Makes a head draft the target's text, but for a wrong token at each anchor."""

    head: object
    text: jax.Array
    anchors: jax.Array

    needs_states = True

    @property
    def state_layers(self):
        return self.head.state_layers

    def init(self, inputs, capacity):
        return self.head.init(inputs, capacity)

    def propose(self, state, context):
        CAPACITIES.add(context.tokens.shape[1])
        anchor = context.length - 1

        def draw(logits, i, *_):
            depth = jnp.max(i)  # Every live row is at the same depth.
            jax.debug.callback(record, anchor, context.limit, depth, logits)
            return Draw(self.text[context.length + i], *context.draw(logits, i)[1:])

        draft, state = self.head.propose(state, dataclasses.replace(context, draw=draw))
        jax.debug.callback(record, anchor, context.limit, -1, draft.confidence)
        places = context.length[:, None] + jnp.arange(GUESSES)
        tokens = jnp.where(jnp.isin(places, self.anchors), draft.tokens ^ 1, draft.tokens)
        return draft.replace(tokens=tokens, q=None), state


def error_of(heads, name, folder=None, kernels="xla", last=-1):
    """The largest difference from the makers' outputs, for two rows at different places."""
    stored = np.load(heads / "target/text.npz")
    text = stored["ids"].tolist()
    anchors = stored["anchors"][:last]
    generator = speculative.load(heads / "target", folder or heads / name, kernels=kernels)
    scripted = Scripted(generator.drafter, jnp.array(text), jnp.array(stored["anchors"]))
    SEEN.clear()
    CAPACITIES.clear()
    generator.with_draft(scripted).generate(
        [text[: anchors[0] + 1], text[: anchors[1] + 1]],
        gamma=GUESSES,
        max_new_tokens=int(anchors[-1] - anchors[0]) + GUESSES + 1,
    )
    jax.effects_barrier()
    expected = load_file(heads / name / "expected.safetensors")
    logits = np.array([[SEEN[anchor, i] for i in range(GUESSES)] for anchor in anchors])
    wanted = expected["logits"][:last]
    is_proposed = np.isfinite(wanted)
    assert (np.isfinite(logits) == is_proposed).all() and wanted[is_proposed].std() > 0.5
    errors = [logits[is_proposed] - wanted[is_proposed]]
    if "confidence" in expected:
        errors.append([SEEN[anchor, -1] for anchor in anchors] - expected["confidence"][:last])
    return max(np.abs(each).max() for each in errors)


@pytest.mark.parametrize("name", KINDS)
def test_logits_are_the_makers_through_rejections_and_a_cache_s_growth(heads, profile, name):
    profile(first_capacity=8)
    assert error_of(heads, name) < 1e-3
    assert len(CAPACITIES) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_s_logits_are_its_makers(heads, name):
    assert error_of(heads, name) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("eagle3_specforge", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}}),
        ("dflash_z_lab", {"target_layer_ids": [0, 4]}),
        ("dspark_speculators", {"aux_hidden_state_layer_ids": [3, 5, 6]}),
    ],
)
def test_the_comparison_fails_when_the_tapped_layers_are_off_by_one(heads, edited, name, changes):
    assert error_of(heads, name, edited(name, **changes)) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3_speculators_deep", "dflash_z_lab_windowed"])
def test_logits_on_the_native_kernels(heads, monkeypatch, name):
    monkeypatch.setattr(NativeBackend, "draft_bits", None)
    assert error_of(heads, name, kernels="native") < 1e-3


@pytest.mark.slow
@pytest.mark.skipif(not emulator.IS_SUPPORTED, reason="it needs the emulated card")
@pytest.mark.parametrize("name", ["eagle3_specforge", "dflash_z_lab_windowed"])
def test_logits_on_the_cuda_kernels_are_as_close_as_bfloat16_allows(heads, monkeypatch, name):
    monkeypatch.setattr(kernel_check, "require_working", lambda config, backend: None)
    with emulator.emulating(emulator.H100):
        assert error_of(heads, name, kernels="cuda", last=4) < 0.1


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dflash_z_lab", {"draft_nodes": 24, "gamma": 6}),
        ("dflash_speculators", {"draft_nodes": 24, "gamma": 2, "repetition_penalty": 1.5}),
        ("dflash_speculators", {"gamma": 6, "repetition_penalty": 1.5}),
        ("dflash_z_lab+copy", {}),
        ("dspark_specforge", {}),
        ("eagle3_specforge", {"gamma": 3}),
    ],
)
def test_a_quantized_head_leaves_the_output_as_it_is(heads, load, name, options):
    """Hot sampling makes any head agree with the target often."""
    generator = load(str(heads / "target"), f"{heads}/{name}", kernels="native")
    options = options | {"temperature": 8.0, "seed": 1, "max_new_tokens": 24}
    drafted = generator.generate(PROMPTS, **options)
    plain = generator.generate(PROMPTS, **options | {"gamma": 0, "draft_nodes": 0})
    assert [result.tokens for result in drafted] == [result.tokens for result in plain]
    assert all(result.accepted > 0 for result in drafted)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "verifier"), [(KINDS[1], "block"), ("dspark_specforge", "token")])
def test_the_other_verifiers_keep_the_distribution(heads, load, name, verifier):
    generator = load(str(heads / "target"), f"{heads}/{name}", kernels="native")
    options = {"gamma": GUESSES, "temperature": 2.0, "top_k": 32, "samples": 1000}
    found = speculative.check_exactness(
        None, verifier, target=generator, inputs=PROMPTS[:1], **options
    )
    assert found.exact and found.tokens_per_call > 1.3


def test_a_block_is_cut_where_it_stops_paying_but_never_by_a_draw_s_own_luck():
    stats = pacing.AcceptanceStats.empty(3)
    pays = pacing.payoff_rule(toy.costs(0, free_rows=4), stats, jnp.arange(3) == 0, GUESSES)
    confidence = jnp.array([[1, 1, 1, 1], [1, 1, 0.01, 1], [1, 1, 0.01, 1]])
    draft = Proposal(jnp.zeros((3, GUESSES), int), jnp.full(3, GUESSES), None, confidence)
    is_foreseen = jnp.array([[True], [True], [False]])
    context = types.SimpleNamespace(gamma=GUESSES, pays=pays)
    assert dflash._paying(draft, is_foreseen, context).count.tolist() == [4, 2, 3]


@pytest.mark.slow
def test_a_head_drafts_alike_from_a_cached_prefix(heads, load):
    generator = load(str(heads / "target"), f"{heads}/{KINDS[1]}", kernels="native")
    options = {"gamma": GUESSES, "temperature": 8.0, "seed": 1, "max_new_tokens": 24}
    first, again = (generator.generate([[*range(60), 1, *range(40)]], **options)[0] for _ in "ab")
    assert not first.cached_tokens and again.cached_tokens == 100
    assert first.accepted and list(first.blocks.lines()) == list(again.blocks.lines())


class Spy(struct.PyTreeNode):
    """Records a head's first tree, and the chain that it would have drafted."""

    head: object

    needs_states = True
    state_layers = Scripted.state_layers
    init = Scripted.init

    def propose(self, state, context):
        chain, _ = self.head.propose(state, dataclasses.replace(context, nodes=0))
        tree, state = self.head.propose(state, context)
        depths = trees.ancestors(tree.parents).sum(-1) - 1
        in_chain = (tree.tokens == rows.take(chain.tokens, depths))[:, None]
        is_on_chain = (in_chain | ~trees.ancestors(tree.parents)).all(-1)
        jax.debug.callback(record, context.length, context.limit, 0, is_on_chain.sum(-1))
        return tree, state


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_sharp_tree_holds_the_head_s_own_chain(heads, edited, name):
    folder = edited(name)
    tiny.edit_tensors(folder, sharpen)
    generator = speculative.load(heads / "target", folder, kernels="xla")
    SEEN.clear()
    spied = generator.with_draft(Spy(generator.drafter))
    spied.generate(PROMPTS[:1], gamma=GUESSES, draft_nodes=12, max_new_tokens=16)
    jax.effects_barrier()
    assert len(SEEN) > 3 and set(map(int, SEEN.values())) == {GUESSES}


def sharpen(tensors):
    for name in tensors.keys() & {"lm_head.weight", "markov_head.markov_w2.weight"} or [
        "norm.weight"
    ]:
        tensors[name] *= 30


def weights_of(heads, folder):
    return parse_draft(str(folder), Target.open(heads / "target")).checkpoint.weights


def config_of(heads, folder):
    return weights_of(heads, folder).config


def test_the_authors_eagle3_is_told_by_its_draft_vocabulary(heads, edited):
    """Its config is a Llama's, and may claim the target's layers."""
    folder = edited(KINDS[0], architectures=["LlamaForCausalLM"], num_hidden_layers=40)
    assert config_of(heads, folder) == config_of(heads, heads / KINDS[0])


@pytest.mark.slow
def test_an_eagle3_head_in_a_bin_file(heads, edited):
    torch = pytest.importorskip("torch")
    folder = edited(KINDS[0])
    tensors = load_file(folder / "model.safetensors")
    torch.save({k: torch.tensor(v) for k, v in tensors.items()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    found, expected = (weights_of(heads, each).tensors for each in (folder, heads / KINDS[0]))
    assert all(np.array_equal(found[name].read(), each.read()) for name, each in expected.items())


def test_deepspec_s_dspark_has_its_settings_at_the_top(heads, edited):
    name = "dspark_specforge"
    own = json.loads((heads / name / "config.json").read_text())["dflash_config"]
    del own["projector_type"]
    folder = edited(name, architectures=["Qwen3DSparkModel"], dflash_config=None, **own)
    assert config_of(heads, folder) == config_of(heads, heads / name)


def own(**settings):
    return {"dflash_config": {"mask_token_id": 63} | settings}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (KINDS[1], {"architectures": ["DFlash2DraftModel"]}, "kind DFlash2, which is not"),
        (KINDS[1], own(selector_rank=8), "kind DFlash2"),
        (KINDS[1], own(selected_prefix_code_bridge=True), "kind DSpine"),
        (KINDS[1], own(projector_type="domino"), "kind Domino"),
        (KINDS[1], own(projector_type="new"), "kind 'new'"),
        (KINDS[2], {"speculators_model_type": "peagle"}, "kind P-EAGLE"),
        (KINDS[2], {"speculators_model_type": "mtp"}, "kind MTP"),
        (KINDS[0], {"architectures": ["LlamaForCausalLMEagle4"]}, "kind EAGLE-4"),
        (KINDS[0], {"architectures": ["EagleLlamaForCausalLM"], "draft_vocab_size": None},
         "kind EAGLE-1 or EAGLE-2"),
        (KINDS[0], {"architectures": None, "draft_vocab_size": None}, "EAGLE-1 or EAGLE-2 head"),
        (KINDS[0], {"vocab_size": 65}, "a vocabulary of 65, and .*target has 64"),
        (KINDS[0], {"target_hidden_size": 64}, "a hidden size of 64, and .*target has 32"),
        (KINDS[0], {"intermediate_size": 32}, "gate_proj.weight has the shape"),
        (KINDS[1], {"num_target_layers": 36}, "36 layers, and .*target has 8"),
        (KINDS[1], own(target_layer_ids=[1, 8]), "states after 9 layers"),
        (KINDS[1], own(target_layer_ids=["1"]), "its target_layer_ids is"),
        (KINDS[1], own(mask_token_id=64), "its mask_token_id is 64"),
        (KINDS[1], {"dflash_config": {}}, "lacks mask_token_id"),
        (KINDS[1], {"model_type": "gemma4"}, "its model_type is 'gemma4'"),
        (KINDS[1], {"num_hidden_layers": 3, "layer_types": None} | own(target_layer_ids=[1, 5]),
         "lacks the tensor layers.2"),
        (KINDS[2], {"enable_confidence_head": False}, "not call for its tensor 'confidence_head"),
    ],
)  # fmt: skip
def test_a_head_that_cannot_run_is_refused_by_name(heads, edited, name, changes, message):
    with pytest.raises(Error, match=message):
        speculative.load(heads / "target", edited(name, **changes))


@pytest.mark.parametrize("offsets", [np.full(40, 30), -np.arange(40), np.zeros(39, int)])
def test_a_wrong_vocabulary_map_is_refused(heads, edited, offsets):
    folder = edited(KINDS[0])
    tiny.edit_tensors(folder, lambda tensors: tensors.update(d2t=offsets))
    with pytest.raises(Error, match="its d2t does not name 40 tokens"):
        config_of(heads, folder)


def test_a_head_is_no_target_and_drafts_for_no_encoder(heads, folders):
    with pytest.raises(Error, match=r"is a draft head \(DFlash\)"):
        speculative.load(heads / KINDS[1])
    with pytest.raises(Error, match="is for a decoder-only target"):
        speculative.load(folders.t5, heads / KINDS[1])


def test_only_a_head_that_names_another_target_warns_and_its_code_is_not_run(heads, edited, caplog):
    config_of(heads, heads / KINDS[2])
    assert not caplog.text
    folder = edited(KINDS[2], speculators_config={"verifier": {"name_or_path": "Qwen/Qwen3-8B"}})
    (folder / "config.py").write_text("raise SystemExit")  # Its auto_map names this.
    config_of(heads, folder)
    assert "was trained for 'Qwen/Qwen3-8B'" in caplog.text


@pytest.mark.slow
def test_a_head_on_a_mesh_drafts_as_on_one_device(heads):
    name = "dspark_specforge"  # It borrows the target's output matrix, which is split.
    options = {"temperature": 8.0, "seed": 1, "max_new_tokens": 16, "gamma": 3}
    script = (
        "import json, sys, speculative\n"
        "generator = speculative.load(*sys.argv[1:3], model_parallel=2)\n"
        f"results = generator.generate({PROMPTS}, **{options})\n"
        "print(json.dumps([[r.tokens, r.accepted] for r in results]))"
    )
    out, _ = processes.run("-c", script, str(heads / "target"), str(heads / name), devices=4)
    alone = speculative.load(heads / "target", heads / name, kernels="xla")
    assert json.loads(out) == [[r.tokens, r.accepted] for r in alone.generate(PROMPTS, **options)]


QWEN3_8B = {  # With 8 of its 36 layers.
    "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288,
    "num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 40960,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="it needs the extra")
def test_on_an_h100_a_block_s_draft_is_one_chained_call(tmp_path):
    head = {"num_hidden_layers": 5, "num_target_layers": 8, "block_size": 16} | own()
    for name, config in {"target": QWEN3_8B, "draft": QWEN3_8B | head}.items():
        (tmp_path / name).mkdir()
        tiny.reconfigure(tmp_path / name / "config.json", **config)
    flags = ["--gpu=h100", f"--target={tmp_path}/target", f"--draft={tmp_path}/draft", "--gamma=15"]
    facts = json.loads(processes.run("tests/devices/for_gpu.py", json.dumps(flags))[0])
    assert facts["chains"] == 2  # The target's, and the draft's.
