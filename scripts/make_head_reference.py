"""Stores what the makers' code computes for draft heads, so that the tests need none of it.

tests/data/heads.tar.xz has a tiny random target, and random heads as each package saves them. Each
head comes with its logits for the tokens that follow some anchors in the target's own text. Run
this with speculators 0.9.0, specforge 0.2.0 and dflash 0.1.0, on torch 2.13 and transformers 5.19.
"""

# ruff: noqa: SLF001
# Only private methods of their trainers give a block's states.

import contextlib
import functools
import itertools
import os
import tarfile
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

os.environ["TORCH_COMPILE_DISABLE"] = "1"

import dflash.model
import numpy as np
import safetensors.torch
import speculators.models
import torch
import transformers
from specforge.algorithms.common import dflash_family_model
from specforge.modeling.draft import dspark, llama3_eagle

Model: TypeAlias = Any
Outputs: TypeAlias = dict[str, torch.Tensor]  # Each is [anchors, guesses, ...].

ARCHIVE = Path(__file__).resolve().parents[1] / "tests/data/heads.tar.xz"
VOCAB, DRAFT_VOCAB, EMBED, DEPTH, MASK = 64, 40, 32, 8, 63
SIZES = {
    "vocab_size": VOCAB, "hidden_size": EMBED, "intermediate_size": 16, "head_dim": 8,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
    "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
PROMPT, LENGTH, GUESSES = 40, 100, 4
# The newest token of each block. So from none to all of a block's guesses are accepted.
ANCHORS = torch.tensor([*itertools.accumulate([PROMPT - 1, *[1, 5, 2, 4, 3, 5] * 2, 5, 5])])
PLACES = ANCHORS[:, None] + torch.arange(GUESSES)  # Of the token before each guess.
WINDOWED = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 12,
}
# speculators' training slides a window once for each block, where serving does for each token.
WIDE_WINDOW = WINDOWED | {"sliding_window": LENGTH}


@torch.no_grad()
def randomize(model: Model) -> Model:
    """With few distinct values, which bfloat16 holds exactly and which compress well."""
    for name, weights in model.named_parameters():
        values = torch.randint(-2, 3, weights.shape)
        if "norm" in name:
            weights.copy_(1 + values / 8)
        else:
            weights.copy_(values / (2 if "embed_tokens" in name or "_w1" in name else 8))
    return model.eval()


def shortlist() -> tuple[torch.Tensor, torch.Tensor]:
    """t2d and d2t."""
    ids = torch.randperm(VOCAB)[:DRAFT_VOCAB].sort().values
    return torch.isin(torch.arange(VOCAB), ids), ids - torch.arange(DRAFT_VOCAB)


def over_all_ids(logits: torch.Tensor, head: Model) -> torch.Tensor:
    if logits.shape[-1] == VOCAB:
        return logits
    spread = torch.full((*logits.shape[:-1], VOCAB), -torch.inf)
    spread[..., head.t2d] = logits
    return spread


class Text:
    """The target's greedy output, with its residual stream before each layer and after the last."""

    def __init__(self, target: Model) -> None:
        self.target = target
        prompt = torch.randint(MASK, (1, PROMPT))
        self.ids = target.generate(prompt, max_length=LENGTH, do_sample=False)
        last: list[torch.Tensor] = []
        with target.model.norm.register_forward_pre_hook(lambda _, given: last.extend(given)):
            self.hidden_states = target(self.ids, output_hidden_states=True).hidden_states
        self.stream = [*self.hidden_states[:-1], *last]

    def after(self, depths: list[int]) -> torch.Tensor:
        return torch.cat([self.stream[depth] for depth in depths], -1)


def specforge_eagle3(name: str, text: Text, layers: list[int], **settings: Any) -> Outputs:
    """Unrolled as in training. The embedding is saved only where the target's would not fit."""
    settings = SIZES | {"num_hidden_layers": 1, "draft_vocab_size": DRAFT_VOCAB} | settings
    head = randomize(llama3_eagle.LlamaForCausalLMEagle3(transformers.LlamaConfig(**settings)))
    head.t2d, head.d2t = shortlist()
    weights = head.state_dict()
    if head.config.hidden_size == EMBED:
        head.embed_tokens = text.target.model.embed_tokens
        del weights["embed_tokens.weight"]
    head.save_pretrained(name, state_dict=weights)

    # SGLang, which gives SpecForge its states, takes them after these layers.
    hidden = head.project_hidden_states(text.after([layer + 1 for layer in layers]))
    mask = torch.full((1, 1, LENGTH, LENGTH), -torch.inf).triu(1)
    cache: list[list] = [[], []]
    logits = []
    for step in range(GUESSES):
        embedded = head.embed_input_ids(text.ids.roll(-1 - step))
        hidden = head.backbone(embedded, hidden, cache, mask, torch.arange(LENGTH)[None])
        logits.append(head.compute_logits(hidden)[0, ANCHORS - 1])
    return {"logits": over_all_ids(torch.stack(logits, 1), head)}


def from_speculators(name: str, kind: Any, layer: Any, vocab: int, **settings: Any) -> Model:
    t2d, d2t = shortlist()
    head = kind.from_training_args(
        layer, t2d, d2t, draft_vocab_size=vocab, verifier_name_or_path="target",
        draft_attn_impl="eager", **settings,
    )  # fmt: skip
    if isinstance(randomize(head), speculators.models.DFlashDraftModel):
        head.load_verifier_weights()
    head.save_pretrained(name)
    return head


def speculators_eagle3(name: str, text: Text, layer: Any, vocab: int, **settings: Any) -> Outputs:
    kind = speculators.models.Eagle3DraftModel
    head = from_speculators(name, kind, layer, vocab, ttt_steps=GUESSES, **settings)
    logits: list[torch.Tensor] = []
    head.lm_head.register_forward_hook(lambda *call: logits.append(call[-1][0, ANCHORS - 1]))
    ids = text.ids[:, 1:]
    head(text.after(head.target_layer_ids)[:, :-1], ids, 0 * ids, ttt_steps=GUESSES)
    return {"logits": over_all_ids(torch.stack(logits, 1), head)}


def speculators_block(name: str, text: Text, kind: Any, vocab: int, **settings: Any) -> Outputs:
    layer = transformers.Qwen3Config(**SIZES, **WIDE_WINDOW, num_hidden_layers=2)
    head = from_speculators(name, kind, layer, vocab, mask_token_id=MASK, **settings)
    is_anchor = torch.isin(torch.arange(LENGTH), ANCHORS)[None]
    outputs = head._backbone_forward(
        text.after(head.target_layer_ids), text.ids, is_anchor, text.stream[-1], 0 * text.ids,
        max_anchors=len(ANCHORS),
    )  # fmt: skip
    hidden, logits = (x.view(len(ANCHORS), head.block_size, -1)[:, -GUESSES:] for x in outputs[:2])
    if kind is speculators.models.DFlashDraftModel:
        return {"logits": over_all_ids(logits, head)}
    before = text.ids[0, PLACES]
    logits = logits + head.markov_head.block_bias(prev_token_ids=before, hidden_states=hidden)
    joined = torch.cat([hidden, head.markov_head.prev_embeddings(before)], -1)
    confidence = head.confidence_head(joined).sigmoid()
    return {"logits": over_all_ids(logits, head), "confidence": confidence}


def block_config(own: dict[str, Any], **settings: Any) -> Any:
    return transformers.Qwen3Config(
        **SIZES, num_hidden_layers=2, num_target_layers=DEPTH,
        dflash_config={"mask_token_id": MASK} | own, **settings,
    )  # fmt: skip


def z_lab_dflash(name: str, text: Text, own: dict[str, Any], **settings: Any) -> Outputs:
    head = randomize(dflash.model.DFlashDraftModel(block_config(own, **settings)))
    head.save_pretrained(name)
    states = dflash.model.extract_context_feature(text.hidden_states, head.target_layer_ids)
    logits = []
    for anchor in ANCHORS.tolist():
        block = torch.tensor([[text.ids[0, anchor], *[MASK] * GUESSES]])
        embedded = text.target.model.embed_tokens(block) * own.get("input_embedding_scale", 1)
        positions = torch.arange(anchor + head.block_size)[None]
        hidden = head(positions, noise_embedding=embedded, target_hidden=states[:, :anchor])
        logits.append(head.compute_logits(hidden[0, 1:], text.target.lm_head))
    return {"logits": torch.stack(logits)}


def specforge_block(name: str, text: Text, own: dict[str, Any], **settings: Any) -> Outputs:
    """Through the wrapper that trains it."""
    kind = dspark.DSparkDraftModel if "markov_rank" in own else dspark.DFlashDraftModel
    head = randomize(kind(block_config(own, **settings)))
    head.save_pretrained(name)
    target = text.target
    trainer = dflash_family_model.OnlineDFlashModel(
        head, target.lm_head, target.model.embed_tokens, MASK, head.block_size, "sdpa"
    )
    trainer._sample_anchor_positions = lambda *_: (ANCHORS[None], ANCHORS[None] > 0)
    states = text.after([layer + 1 for layer in head.target_layer_ids])
    *_, hidden = trainer._forward_draft_blocks(text.ids, states, torch.ones_like(text.ids))
    hidden = hidden.view(len(ANCHORS), head.block_size, -1)[:, -GUESSES:]
    given = {"prev_token_ids": text.ids[0, PLACES], "hidden_states": hidden}
    outputs = {"logits": head.apply_logits_head(target.lm_head(hidden), **given)}
    confidence = head.predict_confidence(**given)
    return outputs if confidence is None else outputs | {"confidence": confidence.sigmoid()}


_case: Any = functools.partial
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
_DSPARK = {"markov_rank": 16, "target_layer_ids": [0, 3, 6], "enable_confidence_head": True}
HEADS: dict[str, Callable[[str, Text], Outputs]] = {
    "eagle3_specforge": _case(specforge_eagle3, layers=[1, DEPTH // 2 - 1, DEPTH - 4], **_ROPE),
    "eagle3_specforge_wide": _case(
        specforge_eagle3, layers=[0, 2, 5], hidden_size=48, target_hidden_size=EMBED, fc_norm=True,
        eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2, 5]},
    ),
    "eagle3_speculators": _case(
        speculators_eagle3, layer=transformers.LlamaConfig(**SIZES, num_hidden_layers=1),
        vocab=DRAFT_VOCAB, norm_before_residual=True, norm_before_fc=True,
    ),
    "eagle3_speculators_deep": _case(
        speculators_eagle3,
        layer=transformers.Qwen3Config(**SIZES, **WIDE_WINDOW, **_ROPE, num_hidden_layers=2),
        vocab=VOCAB, target_layer_ids=[0, 3, 6, DEPTH], norm_before_residual=False, fc_norm=True,
        norm_output=True,
    ),
    "dflash_z_lab": _case(z_lab_dflash, own={}, block_size=GUESSES + 1, **_ROPE),
    "dflash_z_lab_windowed": _case(
        z_lab_dflash, **WINDOWED, is_causal=False, attention_bias=True,
        own={
            "block_size": GUESSES + 1, "target_layer_ids": [2, DEPTH - 1], "output_multiplier": 2.0,
            "final_logit_softcapping": 3.0, "input_embedding_scale": 1.5,
        },
    ),
    "dflash_specforge": _case(
        specforge_block, own={"target_layer_ids": [1, 4]}, block_size=GUESSES + 1, **WINDOWED
    ),
    "dflash_speculators": _case(
        speculators_block, kind=speculators.models.DFlashDraftModel, vocab=DRAFT_VOCAB,
        block_size=GUESSES + 1,
    ),
    "dspark_specforge": _case(
        specforge_block, own=_DSPARK | {"confidence_head_with_markov": True}, block_size=GUESSES
    ),
    "dspark_specforge_gated": _case(
        specforge_block, own=_DSPARK | {"markov_head_type": "gated"}, block_size=GUESSES
    ),
    "dspark_speculators": _case(
        speculators_block, kind=speculators.models.DSparkDraftModel, vocab=DRAFT_VOCAB,
        block_size=GUESSES, markov_rank=16, markov_head_type="rnn", sliding_window_non_causal=True,
    ),
}  # fmt: skip


@torch.no_grad()
def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        torch.manual_seed(0)
        config = transformers.Qwen3Config(**SIZES, num_hidden_layers=DEPTH)
        target = randomize(transformers.Qwen3ForCausalLM(config))
        target.save_pretrained("target")
        text = Text(target)
        np.savez("target/text.npz", ids=text.ids[0], anchors=ANCHORS)
        for name, make in HEADS.items():
            torch.manual_seed(zlib.crc32(name.encode()))  # A new head changes no other.
            # Rounding to 0.00012 makes the archive smaller.
            outputs = {key: (x * 2**13).round() / 2**13 for key, x in make(name, text).items()}
            safetensors.torch.save_file(outputs, f"{name}/expected.safetensors")
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(Path().glob("*/*")):
                if path.suffix != ".py":  # speculators saves a copy of its own source.
                    archive.add(path)


if __name__ == "__main__":
    main()
