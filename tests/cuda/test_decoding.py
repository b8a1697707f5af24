"""Decoding on the CUDA kernels, as users reach it, and what `auto` does when they cannot run."""

import json
import re
import types

import numpy as np
import pytest

import speculative
from speculative import Error
from speculative.kernels import choose_backend, registry
from speculative.kernels.cuda import toolchain
from speculative.loading import kernel_check
from tests import processes, tiny
from tests.cuda import emulator, families

INPUTS = [[5, 9, 13, 7, 22, 31, 8, 40, 11, 6, 17, 4], [30, 3, 44]]
LENGTH = {"max_new_tokens": 14, "min_new_tokens": 13}


@pytest.fixture
def unchecked(card, monkeypatch):
    """Leaves out the check on first use, which has tests of its own."""
    monkeypatch.setattr(kernel_check, "require_working", lambda config, backend: None)


@pytest.fixture(autouse=True)
def fresh_warnings():
    registry._warn_once.cache_clear()


def outputs(generator, inputs=INPUTS, **options):
    """Log-probabilities show the logits' bits, where equal tokens could be luck."""
    results = generator.generate(inputs, **LENGTH, **options)
    accepted = sum(result.accepted for result in results)
    return [(result.tokens, result.logprobs) for result in results], accepted


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("t5", "bfloat16"), ("qwen3", "int8")])
def test_no_draft_tree_or_beam_changes_a_bit(unchecked, saved, tmp_path, name, dtype):
    target, draft = (families.write(saved, tmp_path, name, noise=noise) for noise in (0.0, 0.1))
    generator = speculative.load(target, draft, kernels="cuda", dtype=dtype)
    assert generator.target.backend.name == generator.drafter.model.backend.name == "cuda"
    cascade = generator.with_draft("copy,self")
    sampled = {"temperature": 1.0, "seed": 3, "logprobs": True}
    for search, ways in [
        (sampled, [(generator, {}), (generator, {"draft_nodes": 6}), (cascade, {})]),
        ({"num_beams": 2, "num_return_sequences": 2}, [(generator, {"draft_beams": 4})]),
    ]:
        plain, _ = outputs(generator, gamma=0, **search)
        for drafting, options in ways:
            found, accepted = outputs(drafting, gamma=3, **options, **search)
            assert accepted > 0 and [tokens for tokens, _ in found] == [
                tokens for tokens, _ in plain
            ]
            if search is sampled:  # XLA's own sums over the vocabulary may differ in the last bit.
                for (_, ours), (_, expected) in zip(found, plain, strict=True):
                    np.testing.assert_allclose(ours, expected, rtol=0, atol=2e-6)


@pytest.mark.slow
def test_score_the_prefix_cache_and_gradients_work_on_them(unchecked, saved, tmp_path):
    folder = families.write(saved, tmp_path, "llama3")
    generator = speculative.load(folder, "none", kernels="cuda")
    first, again = (generator.generate(INPUTS[:1], logprobs=True, **LENGTH)[0] for _ in range(2))
    assert again.cached_tokens > first.cached_tokens == 0 and again.tokens == first.tokens
    (score,) = generator.score(INPUTS[:1], [first.tokens])
    np.testing.assert_allclose(score.logprobs, first.logprobs, rtol=0, atol=2e-6)
    expected = tiny.network(folder, "xla", "bfloat16").trainable_params()
    np.testing.assert_equal(
        *(
            {k: np.array(v) for k, v in each.items()}
            for each in (generator.target.trainable_params(), expected)
        )
    )


@pytest.mark.slow
def test_a_distilled_head_drafts_on_them(unchecked, tmp_path):
    target = tiny.write_t5(tmp_path / "t5", d_model=32, d_kv=8, num_heads=2, d_ff=48)
    head = str(tmp_path / "head")
    speculative.distill(
        target,
        [f"{a} {b}" for a in tiny.WORDS for b in tiny.WORDS[:4]],
        head,
        student="head",
        minutes=0.1,
        max_new_tokens=8,
        kernels="cuda",
    )
    generator = speculative.load(target, head, kernels="cuda")
    assert generator.drafter.backend.name == "cuda"
    plain, drafted = (
        generator.generate(tiny.TEXTS[:1], **LENGTH, **way)[0]
        for way in ({"gamma": 0}, {"gamma": 3, "draft_nodes": 5})
    )
    assert drafted.tokens == plain.tokens and drafted.drafted > 0


def test_a_large_batch_stays_on_xla_and_never_drafts(unchecked, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "LARGE_BATCH", 2)
    monkeypatch.setattr(emulator.binaries, "load", lambda kernels: pytest.fail("a kernel ran"))
    folder = families.write(saved, tmp_path, "llama3")
    generator = speculative.load(folder, "self")
    assert generator.target.backend.name == "cuda"
    assert [result.drafted for result in generator.generate(INPUTS, gamma=3, **LENGTH)] == [0, 0]
    named = speculative.load(folder, "none", kernels="cuda").target.backend
    assert named.for_batch(10_000) is named


def test_a_draft_of_other_sizes_runs_on_xla(unchecked, saved, tmp_path):
    generator = speculative.load(families.write(saved, tmp_path, "t5"), str(saved / "t5"))
    assert (generator.target.backend.name, generator.drafter.model.backend.name) == ("cuda", "xla")


def falls_back(folder, cause, caplog):
    for _ in range(2):
        assert speculative.load(folder, "none").target.backend.name == "xla"
    (warning,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert re.match(f"Using XLA, which is slower .* flip a near tie: .*{cause}", warning)
    with pytest.raises(Error, match=f"The CUDA kernels are unavailable: .*{cause}"):
        speculative.load(folder, "none", kernels="cuda")


def test_a_model_of_other_sizes_gets_one_warning_and_xla(card, folders, caplog):
    falls_back(folders.t5, "a head has 6 entries", caplog)


@pytest.mark.emulated
@pytest.mark.parametrize("missing", ["NVRTC", "C\\+\\+ compiler"])
def test_so_does_a_machine_without_a_compiler(card, saved, tmp_path, monkeypatch, caplog, missing):
    if missing == "NVRTC":
        monkeypatch.setitem(__import__("sys").modules, "cuda.bindings", None)
        monkeypatch.setattr(toolchain, "compiler_version", emulator.REAL["compiler_version"])
    else:
        monkeypatch.setenv("CXX", "no-such-compiler")
        monkeypatch.setattr(toolchain, "launcher", emulator.REAL["launcher"])
    falls_back(families.write(saved, tmp_path, "t5"), missing, caplog)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("t5", ("attention.cu", "* SCALE;", "* SCALE / 2;"), "differ from XLA's by"),
        ("llama3", ("keep.cu", "= moved[i]", "= moved[0]"), "change in the step after a tree"),
        (
            "llama3",
            ("linear.cu", "shares[w]", "shares[(w + TOKENS) % WARPS]"),
            "logits change in a",
        ),
    ],
)
def test_so_do_kernels_that_fail_their_check_which_runs_once(
    card, saved, tmp_path, monkeypatch, caplog, name, fault, cause
):
    monkeypatch.setenv("SPECULATIVE_CACHE", str(tmp_path / "cache"))
    checks, check = [], kernel_check._fault
    monkeypatch.setattr(kernel_check, "_fault", lambda *given: checks.append(1) or check(*given))
    with emulator.mutated(*fault):
        falls_back(families.write(saved, tmp_path, name, embed=128), cause, caplog)
    assert len(checks) == 1


def test_a_full_card_leaves_no_verdict(card, saved, tmp_path, monkeypatch):
    def refuse(config, backend):
        raise Error("the driver refused linear.cu, with CUDA error 2")

    monkeypatch.setenv("SPECULATIVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(kernel_check, "_logits", refuse)
    with pytest.raises(Error, match="too little free memory"):
        speculative.load(families.write(saved, tmp_path, "t5"), "none", kernels="cuda")
    assert not list(tmp_path.glob("cache/checks/*"))


def gpu(capability):
    sizes = {"core_count": 40, "shared_memory_per_block_optin": 64 << 10}
    return types.SimpleNamespace(
        platform="gpu", device_kind="T4", compute_capability=capability, **sizes
    )


def test_auto_leaves_them_to_bfloat16_cards_and_naming_them_elsewhere_is_an_error(caplog):
    assert choose_backend("auto", None, gpu("7.5")).name == "xla"
    assert choose_backend("auto", "float32", gpu("9.0")).name == "xla"
    assert not caplog.records
    with pytest.raises(Error, match="capability 8.0 or later, not on a T4"):
        choose_backend("cuda", None, gpu("7.5"))
    with pytest.raises(Error, match="runs in bfloat16 or int8"):
        choose_backend("cuda", "float32", gpu("9.0"))


def generate(*arguments):
    out, _ = processes.run("-m", "tests.cuda.emulator", "generate", "--logprobs", *arguments)
    return list(map(json.loads, out.splitlines()))


@pytest.mark.slow
@pytest.mark.emulated
def test_a_later_process_finds_a_saved_program_s_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECULATIVE_CACHE", str(cache := tmp_path / "cache"))
    target = tiny.write_llama(tmp_path / "llama")
    flags = f"--target={target}", "--draft=none", "--max_new_tokens=4", "fox"
    (first,) = generate(*flags)
    programs = {path: path.stat().st_ino for path in cache.glob("programs/*")}
    for binary in cache.glob("cuda/*"):  # They are made again from what the program names.
        binary.unlink()
    (second,) = generate(*flags)
    assert second["logprobs"] == first["logprobs"] and list(cache.glob("cuda/*"))
    assert programs == {path: path.stat().st_ino for path in cache.glob("programs/*")} != {}


@pytest.mark.slow
@pytest.mark.emulated
def test_t5_small_translates_alike_plainly_in_a_chain_and_in_a_tree(hub):
    flags = f"--target={hub('google-t5/t5-small')}", "--draft=self", "--kernels=cuda"
    text = "translate English to German: The house is wonderful."
    ways = "--gamma=0", "--gamma=3", "--draft_nodes=7"
    (plain,), (chain,), (tree,) = (generate(*flags, way, text) for way in ways)
    assert plain["text"] == chain["text"] == tree["text"] == "Das Haus ist wunderbar."
    assert plain["target_calls"] > max(chain["target_calls"], tree["target_calls"])
