"""Merges a PEFT LoRA adapter into its base model's tensors, as they are read."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from speculative.formats.hub import Json
from speculative.formats.tensors import Index, LazyTensor, NamedTensors, Tensor, transposed

# The settings that are followed, or that only concern training or say which tensors were saved.
# PEFT keeps adding variants of LoRA, so any other setting that is switched on is refused.
_KNOWN_SETTINGS = frozenset({
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "modules_to_save",
    "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision",
    "runtime_config", "target_modules", "task_type", "trainable_token_indices", "use_rslora",
})  # fmt: skip
# Other initialisations, such as PiSSA, change the base model's weights too.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
_DEFAULT_ALPHA = 8
_WRAPPER = "base_model.model."
# PEFT may save a fully trained tensor under several of these. The first one found is used.
_SAVED_UNDER = ("", "modules_to_save.", "base_layer.", "original_module.")


def check_settings(settings: Json) -> None:
    """Raises ValueError for an adapter_config.json that describes anything but plain LoRA."""
    if (method := settings.get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is {method!r}, and only LORA is supported")
    refused = [key for key, value in settings.items() if value and key not in _KNOWN_SETTINGS]
    if settings.get("init_lora_weights") not in _PLAIN_INITIALISATIONS:
        refused.append("init_lora_weights")
    if refused:
        raise ValueError(f"its {refused[0]} is {settings[refused[0]]!r}, which is not supported")


def _merged(base: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """base + scale · left @ right"""

    def read(index: Index) -> np.ndarray:
        rows, columns = index
        a, b = (np.asarray(factor.read(), np.float32) for factor in (left, right))
        merged = (scale * a[rows]) @ b[:, columns]
        merged += base.read(index)
        return merged

    return LazyTensor(base.shape, read)


def _with_rows_replaced(base: Tensor, tokens: list[int], new_rows: Tensor) -> Tensor:
    def read(index: Index) -> np.ndarray:
        rows, columns = index
        part = np.array(base.read(index), np.float32)
        wanted = range(base.shape[0])[rows]
        for token, row in zip(tokens, new_rows.read(), strict=True):
            if token in wanted:
                part[wanted.index(token)] = row[columns]
        return part

    return LazyTensor(base.shape, read)


class Adapter:
    """The methods raise ValueError for tensors that do not fit the base model."""

    def __init__(self, settings: Json, tensors: dict[str, Tensor]) -> None:
        self._settings = settings
        self._tensors = NamedTensors(tensors)
        self._unused = set(tensors)

    def apply(self, name: str, base: Tensor, inputs_first: bool, tied_to: Sequence[str]) -> Tensor:
        """The base model's tensor `name`, as the adapter changes it.

        `inputs_first`: the tensor is stored as [in, out], like an embedding or GPT-2's matrices.
        `tied_to`: the embeddings whose trainable tokens apply to this tensor too.
        """
        module, _, leaf = name.rpartition(".")
        saved = [self._take(f"{module}.{wrapper}{leaf}") for wrapper in _SAVED_UNDER]
        base = next(filter(None, saved), base)
        if not module.endswith(tuple(self._settings.get("modules_to_save") or ())):
            modules = (tensor.rpartition(".")[0] for tensor in (name, *tied_to))
            trained = (self._with_trained_tokens(each, base) for each in modules)
            base = next(filter(None, trained), base)
        for a, b in (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")):
            path = self._tensors.full_name(f"{module}.{a}") if leaf == "weight" else None
            if path and (down := self._take(path)) and (up := self._take(f"{module}.{b}")):
                left, right = (transposed(down), transposed(up)) if inputs_first else (up, down)
                rank = down.shape[0]
                if (*left.shape, *right.shape) != (base.shape[0], rank, rank, base.shape[-1]):
                    raise ValueError(f"its adapter for {module} was made for another shape")
                path = path.removeprefix(_WRAPPER).removesuffix(f".{a}")
                return _merged(base, left, right, self._scale(path, rank))
        return base

    def require_all_applied(self) -> None:
        if self._unused:
            raise ValueError(f"its adapter has {min(self._unused)}, which the model has no use for")

    def _with_trained_tokens(self, module: str, base: Tensor) -> Tensor | None:
        name = f"{module}.token_adapter.trainable_tokens_delta"
        path = self._tensors.full_name(name)
        if not (path and (rows := self._take(name))):
            return None
        base = self._take(f"{module}.token_adapter.base_layer.weight") or base
        tokens: Any = self._settings.get("trainable_token_indices")
        if isinstance(tokens, dict):  # By module.
            tokens = next(
                (ids for key, ids in tokens.items() if f"{key}.token_adapter" in path), []
            )
        are_ids = isinstance(tokens, list) and all(
            token in range(base.shape[0]) for token in tokens
        )
        if not are_ids or rows.shape != (len(tokens), base.shape[1]):
            raise ValueError(f"its trainable_token_indices do not fit {module}")
        return _with_rows_replaced(base, tokens, rows)

    def _take(self, name: str) -> Tensor | None:
        self._unused.discard(self._tensors.full_name(name) or "")
        return self._tensors.get(name)

    def _scale(self, module: str, rank: int) -> float:
        try:
            patterns = (self._settings.get("alpha_pattern") or {}).items()
            matching = (a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
            alpha = float(next(matching, self._settings.get("lora_alpha", _DEFAULT_ALPHA)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise ValueError("its lora_alpha or alpha_pattern is not valid") from error
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
