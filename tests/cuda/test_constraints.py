"""A GPU verifies all of a block's positions at once, each under its own state of the constraint."""

import re

import pytest

import speculative
from speculative.loading import kernel_check

PATTERN = "name: [a-e]{2,4}, in (Bern|Rome)"


@pytest.mark.slow
def test_a_draft_changes_no_constrained_token(card, folders, monkeypatch):
    pytest.importorskip("outlines_core")
    monkeypatch.setattr(kernel_check, "require_working", lambda config, backend: None)
    generator = speculative.load(folders.llama, "copy,self", kernels="cuda")
    (plain,), (drafted,) = (generator.generate(["ab"], regex=PATTERN, gamma=g) for g in (0, 3))
    assert drafted.tokens == plain.tokens
    assert re.fullmatch(PATTERN, drafted.text)
    assert drafted.target_calls < plain.target_calls / 2
