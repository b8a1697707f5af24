import json

import pytest

from tests import processes


@pytest.mark.slow
def test_it_compares_tokens_and_times_each_part_without_a_download(tmp_path):
    output = tmp_path / "found.json"
    environment = {"HF_HUB_OFFLINE": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # To compile fast.
    processes.run("scripts/check_accelerator.py", "--output", output, environment=environment)
    report = json.loads(output.read_text())
    assert report["float32"].keys() == {"greedy", "sampled", "tree"}
    assert all(c["equal"] == c["inputs"] and c["accepted"] for c in report["float32"].values())
    assert report["logit_bits"].keys() == {"chain", "tree", "batch"}
    for way in report["logit_bits"].values():
        assert way["relative_error"] < 1e-4 and way["equal"] == (way["equal_share"] == 1)
    for part in ("prefill", "plain_step", "draft_step", "target_pass"):
        assert report["measured_seconds"][part] > 0 < report["estimated_seconds"][part]
    assert min(report["bandwidth_share"].values()) > 0 < report["int8"]["bandwidth_share"]
    for name in ("tree", "default"):
        assert report[name]["equal"] == 1 and report[name]["block_seconds"] > 0
