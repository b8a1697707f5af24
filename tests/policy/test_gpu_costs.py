"""The first guess on a GPU, against what one H100 80GB HBM3 measured in bfloat16."""

import dataclasses
import types

import pytest

from speculative.cost_model.passes import ModelTiming
from speculative.drafters.cascade import CascadeDraftConfig
from speculative.drafters.copy import CopyDraftConfig, CopyOrDraftConfig
from speculative.drafters.model import ModelDraftConfig
from speculative.drafters.quantized import SelfDraftConfig
from speculative.hardware.gpus import CARDS
from speculative.kernels import XlaBackend
from speculative.kernels.cuda.backend import LARGE_BATCH, CudaBackend
from speculative.loading.names import open_checkpoint
from speculative.models.config import KnownModel
from speculative.models.llama import LlamaConfig
from speculative.options import Options
from speculative.policy import defaults
from speculative.policy.planner import Planner
from speculative.policy.strategies import Strategy, Workload

LLAMA_8B = LlamaConfig(
    vocab_size=128256, embed=4096, heads=32, key_value_heads=8, head_size=128, mlp=14336,
    decoder_layers=32, max_positions=131072,
)  # fmt: skip
CONFIGS = {
    "llama_8b": LLAMA_8B,
    "llama_1b": dataclasses.replace(
        LLAMA_8B, embed=2048, head_size=64, mlp=8192, decoder_layers=16
    ),
}
SIBLINGS = {"flan_t5_xxl": "flan_t5_small", "t5_large": "t5_small", "llama_8b": "llama_1b"}

# The target, its bits, the rows, each one's input tokens, the draft, γ and a tree's nodes. Then a
# block's milliseconds on XLA and on the CUDA kernels.
MEASURED = [
    ("flan_t5_xxl", 16, 1, 512, "none", 0, 0, 4.71, 4.07),
    ("flan_t5_xxl", 16, 1, 512, "flan_t5_small", 7, 0, 7.09, 5.30),
    ("flan_t5_xxl", 16, 1, 512, "flan_t5_small", 5, 15, None, 5.66),
    ("flan_t5_xxl", 16, 1, 512, "flan_t5_small", 7, 31, 8.50, 7.41),
    ("flan_t5_xxl", 16, 1, 512, "flan_t5_small+copy,self", 7, 31, 30.7, None),
    ("flan_t5_xxl", 8, 1, 512, "none", 0, 0, 4.31, 2.69),
    ("flan_t5_xxl", 8, 1, 512, "flan_t5_small", 7, 0, None, 4.17),
    ("flan_t5_xxl", 16, 32, 32, "none", 0, 0, 5.64, 5.78),
    ("flan_t5_xxl", 16, 128, 32, "none", 0, 0, 9.21, None),
    ("t5_large", 16, 1, 32, "none", 0, 0, 1.09, 0.51),
    ("t5_large", 16, 1, 32, "t5_small", 7, 0, 2.77, 1.49),
    ("llama_8b", 16, 1, 128, "none", 0, 0, 5.68, 5.15),
    ("llama_8b", 16, 1, 4096, "none", 0, 0, 6.39, 5.57),
    ("llama_8b", 16, 1, 128, "llama_1b", 3, 0, 9.64, 9.03),
    ("llama_8b", 16, 1, 128, "copy,self", 7, 31, 33.8, None),
    ("llama_1b", 16, 1, 128, "none", 0, 0, None, 0.95),
    ("flan_t5_small", 16, 1, 512, "none", 0, 0, 0.33, 0.13),
    ("flan_t5_small", 16, 1, 512, "none", 0, 0, None, 0.16),
]
on_both = pytest.mark.parametrize("kernels", ["xla", "cuda"])


@pytest.fixture
def timing_of(monkeypatch):
    def timing(target, kernels, bits=16, card="h100"):
        device = types.SimpleNamespace(platform="gpu", device_kind=CARDS[card].kind)
        monkeypatch.setattr(XlaBackend, "device", device)
        dtype = "int8" if bits == 8 else "bfloat16"
        is_xla = kernels == "xla"
        backend = XlaBackend(dtype=dtype) if is_xla else CudaBackend(dtype=dtype, card=None)
        return ModelTiming(config_of(target), backend, bits)

    return timing


def config_of(name):
    return CONFIGS.get(name) or open_checkpoint(name).config


def draft_of(name):
    inner, _, middle = name.partition(",")
    if middle:
        return CascadeDraftConfig(draft_of(inner), SelfDraftConfig())
    if name.endswith("+copy"):
        return CopyOrDraftConfig(draft_of(name.removesuffix("+copy")))
    if name == "copy":
        return CopyDraftConfig()
    return ModelDraftConfig(name, KnownModel(name, config_of(name)), "target", None)


def planner_of(timing, *names):
    drafts = [draft_of(name) for name in names if name != "none"]
    return Planner(drafts, True, timing, lambda reason: None)


@on_both
def test_every_measured_block_is_guessed_within_15_percent(timing_of, kernels):
    ratios = {}
    for *case, on_xla, on_cuda in MEASURED:
        target, bits, rows, length, *strategy = case
        if measured := on_xla if kernels == "xla" else on_cuda:
            timing = timing_of(target, kernels, bits)._replace(cached_tokens=rows * length)
            strategy = Strategy(*strategy)
            costs = planner_of(timing, strategy.draft).costs_of(strategy)
            ratios[*case, measured] = 1000 * strategy.block_seconds(costs, rows) / measured
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.15)


@on_both
def test_another_card_is_scaled_by_its_data_sheet(timing_of, kernels):
    def step(target, card):
        return timing_of(target, kernels, card=card).decoding(1)

    for card in ("h200", "a100", "l4"):
        slowdown = CARDS["h100"].bandwidth / CARDS[card].bandwidth
        assert step("llama_8b", card) == pytest.approx(slowdown * step("llama_8b", "h100"), rel=0.2)
    # A small model waits for its launches, which follow the clock and not the memory.
    assert step("t5_small", "h200") > 0.9 * step("t5_small", "h100")


@on_both
@pytest.mark.parametrize("target", ["flan_t5_xxl", "llama_8b"])
def test_no_default_of_a_large_model_uses_self(timing_of, kernels, target):
    for card, bits in [("h100", 16), ("h100", 8), ("h200", 16), ("a100", 16), ("l4", 8)]:
        timing = timing_of(target, kernels, bits, card)
        sibling = draft_of(SIBLINGS[target])
        for each, first in [(sibling, f"{sibling.name}+copy"), (None, "copy")]:
            drafts = defaults.default_drafts(timing, each, 1e12)
            assert drafts[0].name == first and not any(draft.shares_cache for draft in drafts)


def test_a_tree_is_as_large_as_pays(timing_of):
    def first(target, kernels, card="h100"):
        planner = planner_of(timing_of(target, kernels, card=card), SIBLINGS[target])
        return planner.first_guess(Options(), Workload(1, 1))

    # Fifteen nodes cost XXL 7% more than a chain on the kernels, and 31 cost 40% more.
    assert first("flan_t5_xxl", "cuda").width == 15
    assert first("flan_t5_xxl", "cuda", "l4").width > 15  # Its slow memory leaves time for more.
    assert first("llama_8b", "cuda").width == 0  # Each level's logits cost more than they win.


def test_a_cascade_s_tree_is_costed_as_its_last_model_s(timing_of):
    planner = planner_of(timing_of("flan_t5_xxl", "xla"), "flan_t5_small,self")
    trees = [each for each in planner.strategies(Options(), 1) if each.width]
    assert [tree.draft for tree in trees] == ["self"]
    assert not planner.first_guess(Options(), Workload(1, 1)).width


@pytest.mark.parametrize(
    ("options", "draft"),
    [
        ({"gamma": 2}, "flan_t5_small+copy"),
        ({"gamma": 23}, "flan_t5_small+copy,self"),
        ({"draft_nodes": 31}, "flan_t5_small+copy"),
    ],
)
def test_a_fixed_gamma_gets_the_draft_that_is_best_for_it(timing_of, options, draft):
    names = "flan_t5_small+copy,self", "flan_t5_small+copy", "copy"
    planner = planner_of(timing_of("flan_t5_xxl", "cuda"), *names)
    for rows in (1, 32):
        assert planner.first_guess(Options(**options), Workload(rows, rows)).draft == draft


def test_a_large_batch_leaves_the_kernels_where_xla_has_overtaken_them(timing_of):
    xla, cuda = (timing_of("flan_t5_xxl", kernels).decoding for kernels in ("xla", "cuda"))
    assert cuda(LARGE_BATCH // 4) < xla(LARGE_BATCH // 4) and xla(LARGE_BATCH) < cuda(LARGE_BATCH)
