"""Real weights, against values that scripts/make_reference.py stored from transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

import speculative
from tests import tiny

STORED = json.loads((Path(__file__).parents[1] / "data/transformers.json").read_text())
SMALL, FLAN, GPT2 = STORED["cases"]
pytestmark = pytest.mark.optimised


@pytest.mark.parametrize("kernels", ["native", "xla"])
@pytest.mark.parametrize("name", STORED["cases"])
@pytest.mark.slow_after_first
def test_logits_match_transformers(hub, name, kernels):
    network = speculative.load(hub(name), "none", kernels=kernels).target
    for case in STORED["cases"][name][-2:]:
        (logits,) = tiny.forced_logits(network, [case["ids"]], [case["forced"]])
        found = logits[case["positions"]][:, STORED["columns"]]
        np.testing.assert_allclose(found, case["logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "draft"), [(SMALL, FLAN), (FLAN, SMALL), (GPT2, "distilbert/distilgpt2")]
)
@pytest.mark.slow_after_first
def test_greedy_tokens_match_transformers(hub, name, draft):
    generator, cases = speculative.load(hub(name), hub(draft)), STORED["cases"][name]
    texts = [case["text"] for case in cases]
    results = generator.generate(texts, gamma=3, max_new_tokens=STORED["new_tokens"])
    assert [result.tokens for result in results] == [case["greedy"] for case in cases]
    assert sum(result.accepted for result in results) > 0
    if name == SMALL:
        assert results[0].text == "Das Haus ist wunderbar."


@pytest.mark.slow
def test_one_seed_gives_one_sample_whatever_the_drafter(hub):
    texts = [
        "Write a story about a lighthouse keeper.",
        "translate English to German: The committee will meet again next week.",
        "Explain why the sky is blue, step by step.",
        "Write a story about a lighthouse keeper.",
    ]
    options = {"temperature": 1.0, "seed": 7, "max_new_tokens": 40}
    samples = []
    for draft in ("none", hub(FLAN), "copy"):
        generator = speculative.load(hub("google/flan-t5-base"), draft)
        for gamma, batch_size in [(2, 1), (2, 4), (6, 1), (6, 4)]:
            results = generator.generate(texts, gamma=gamma, batch_size=batch_size, **options)
            samples.append([result.tokens for result in results])
    assert samples == [samples[0]] * 12
    assert samples[0][0] != samples[0][3]
