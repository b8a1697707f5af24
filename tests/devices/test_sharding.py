import json

import pytest

import speculative
from speculative import Error
from speculative.loading import placement as hardware
from tests import processes, tiny

SAMPLED = {"temperature": 1.0, "max_new_tokens": 16, "gamma": 3, "batch_size": 8, "seed": 0}


@pytest.fixture
def expected(folders, load):
    return lambda target, **o: [
        r.tokens for r in load(target, "none").generate(tiny.TEXTS * 3, **o)
    ]


def on_meshes(target, draft, options, *parts):
    out, _ = processes.run(
        "tests/devices/on_mesh.py", target, draft, json.dumps(options), *parts, devices=8
    )
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.slow
def test_every_mesh_of_eight_devices_gives_the_tokens_of_one(folders, expected):
    found = on_meshes(folders.wide, f"{folders.t5_draft}+copy", SAMPLED, 8, 4, 1)
    assert [mesh["tokens"] for mesh in found] == [expected(folders.wide, **SAMPLED)] * 3
    assert [mesh["cache"] for mesh in found] == [[8, 1], [4, 2], [1, 8]]  # Rows and heads.


@pytest.mark.slow
def test_a_process_reads_its_devices_shards_in_one_go(folders):
    found = on_meshes(folders.wide, "none", {"max_new_tokens": 2}, 8, 2)
    assert [mesh["read"] for mesh in found] == [40 * 48] * 2
    assert on_meshes(folders.wide, "none", {"max_new_tokens": 2}, 8) == found[:1]  # From the cache.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "draft", "options"),
    [
        ("wide", "t5_draft", {"num_beams": 2, "gamma": 2, "max_new_tokens": 12}),
        ("wide", "wide", SAMPLED | {"temperature": 0, "max_new_tokens": 140}),  # It must grow.
        ("t5", "t5_draft", SAMPLED | {"batch_size": 3}),  # Neither heads nor rows divide.
        ("gpt2", "gpt2_draft", SAMPLED | {"max_input_tokens": 47}),
        ("llama", "llama_draft", SAMPLED),
        ("wide", "copy,self", SAMPLED),
        ("wide", "t5_draft", SAMPLED | {"draft_nodes": 7}),
    ],
)
def test_other_kinds_of_decoding_on_a_mesh(folders, expected, target, draft, options):
    target, draft = getattr(folders, target), getattr(folders, draft, draft)
    assert on_meshes(target, draft, options, 4)[0]["tokens"] == expected(target, **options)


@pytest.mark.slow
def test_self_drafts_for_a_narrow_target_on_a_mesh(folders):
    flags = "--draft=self", "--dtype=bfloat16", "--model_parallel=2", "--gamma=2", "--json"
    command = "-m", "speculative", "generate", f"--target={folders.wide}", "--max_new_tokens=6"
    assert json.loads(processes.run(*command, *flags, "a fox", devices=2)[0])["accepted"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("parts", [4, 2])
def test_two_processes_give_the_tokens_of_one_and_only_the_first_writes(folders, expected, parts):
    flags = [f"--{name}={value}" for name, value in SAMPLED.items()]
    models = "--target", folders.wide, "--draft", folders.t5_draft, f"--model_parallel={parts}"
    first, second = processes.run_on_two_hosts(
        "generate", *models, *flags, "--json", *tiny.TEXTS * 3, devices=2
    )
    assert [json.loads(line)["tokens"] for line in first.splitlines()] == expected(
        folders.wide, **SAMPLED
    )
    assert second == ""


def test_a_mesh_that_cannot_be_made_is_refused(folders):
    with pytest.raises(Error, match="does not divide the 1 cpu"):
        speculative.load(folders.t5, model_parallel=2)


@pytest.mark.parametrize("kernels", ["native", "xla"])
def test_a_model_too_large_for_the_memory_is_refused_unread(folders, monkeypatch, bucket, kernels):
    monkeypatch.setattr(hardware.host, "memory_bytes", lambda: 8e9)
    size = {"native": "22.7", "xla": "45.4"}[kernels]
    with pytest.raises(Error, match=f"take at least {size} GB, and a device has 8 GB"):
        speculative.load("t5_11B", "none", kernels=kernels, vocabulary=f"{folders.t5}/spiece.model")


def test_float32_weights_count_in_full_unless_bfloat16_holds_them(tmp_path, monkeypatch):
    folder = tiny.write_t5(tmp_path / "model")
    size = (tmp_path / "model/model.safetensors").stat().st_size
    monkeypatch.setattr(hardware.host, "memory_bytes", lambda: 0.8 * size)
    with pytest.raises(Error, match="dtype bfloat16"):
        speculative.load(folder, "none")
    rounded = lambda t: t.update({n: a.astype("bfloat16").astype("f4") for n, a in t.items()})  # noqa: E731
    tiny.edit_tensors(folder, rounded)
    assert speculative.load(folder, "none").target.step_bytes() < 0.5 * size


@pytest.mark.slow
def test_two_hosts_agree_on_timed_choices_and_share_prefixes(folders):
    """A host that chose another program would hang, or give other tokens."""
    texts, usual = ["a quick brown fox " * 3 + end for end in "abcdefgh"], {"min_new_tokens": 200}
    models = "--target", folders.llama, "--draft=copy", "--model_parallel=2"
    flags = "--min_new_tokens=200", "--batch_size=2", "--json"
    first, _ = processes.run_on_two_hosts("generate", *models, *flags, *texts, devices=2)
    results = [json.loads(line) for line in first.splitlines()]
    alone = speculative.load(folders.llama, "none").generate(texts, **usual)
    assert [result["tokens"] for result in results] == [result.tokens for result in alone]
    assert results[-1]["cached_tokens"] > 50
