"""What the published heads have in common: Llama's layers, on states of the target."""

import abc
import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative.cost_model.passes import ModelTiming
from speculative.decoding import rows
from speculative.decoding.costs import Costs
from speculative.decoding.protocols import Context, Drafter
from speculative.formats.hub import Json
from speculative.loading.head_formats import Tap
from speculative.models.config import Sizes
from speculative.models.config_json import ConfigJson
from speculative.models.llama import LlamaConfig
from speculative.models.model import LoadedModel
from speculative.models.parameters import EMBEDDING, FUSION, OUTPUT, Table, matrix, outside_step

_LAYER_TYPES = {name: name for name in ("llama", "mistral", "qwen2", "qwen3")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadConfig(LlamaConfig):
    taps: tuple[Tap, ...] = ()
    target_embed: int = 0
    borrowed: tuple[str, ...] = ()  # The target's weights that it uses, and does not store.

    @classmethod
    def read(cls, stored: Json, taps: tuple[Tap, ...], max_positions: int) -> Self:
        """From a flattened config.json. Raises ValueError if that cannot be followed.

        The head takes the target's `max_positions`, since no publisher's code stops at the head's
        own.
        """
        settings = ConfigJson(stored)
        layer_type = settings.choice("model_type", _LAYER_TYPES, "llama")
        settings.require(quantization_config=None)
        as_llama = {
            "model_type": "qwen3" if layer_type == "qwen3" else "llama",
            "max_position_embeddings": settings.size("max_position_embeddings", max_positions),
            "layer_types": None,
            "sliding_window": None,
            "tie_word_embeddings": False,
        }
        config = cls.from_huggingface(ConfigJson(stored | as_llama))
        columns = settings.size("draft_vocab_size", config.vocab_size, most=config.vocab_size)
        config = dataclasses.replace(
            config,
            max_positions=max_positions,
            windows=settings.windows([False] * config.decoder_layers),
            shortlist=columns if columns < config.vocab_size else None,
            taps=taps,
            target_embed=settings.size("target_hidden_size", config.embed),
        )
        # Only DeepSpec always stores the embedding and the output matrix. The weights' file
        # corrects this guess.
        is_whole = "num_anchors" in settings or "ttt_length" in settings
        config = config.with_settings(settings)
        return dataclasses.replace(config, borrowed=() if is_whole else config.borrowable)

    @abc.abstractmethod
    def with_settings(self, settings: ConfigJson) -> Self:
        """The config with the settings that are particular to this kind of head."""

    @abc.abstractmethod
    def declare_own(self, llama: Table) -> Table:
        """The parameters that its kind adds to a Llama's, or changes."""

    @abc.abstractmethod
    def costs(self, own: ModelTiming, target: ModelTiming) -> Costs: ...

    @abc.abstractmethod
    def drafter(self, model: LoadedModel, costs: Costs) -> Drafter: ...

    @property
    def borrowable(self) -> tuple[str, ...]:
        if self.embed != self.target_embed:
            return ()
        return (EMBEDDING,) if self.shortlist else (EMBEDDING, OUTPUT)

    @property
    def joined_width(self) -> int:
        return len(self.taps) * self.target_embed

    @property
    def state_layers(self) -> tuple[int, ...]:
        return tuple(tap.depth - 1 for tap in self.taps if tap.depth and not tap.is_normalized)

    def declare_parameters(self) -> Table:
        table = super().declare_parameters()
        fusion = matrix("fc.weight", states=self.joined_width, embed=self.embed)
        table |= self.declare_own(table) | outside_step({FUSION: fusion})
        return {name: parameter for name, parameter in table.items() if name not in self.borrowed}

    @property
    def sizes(self) -> Sizes:
        """A pass reads borrowed weights too."""
        return dataclasses.replace(self, borrowed=()).sizes if self.borrowed else super().sizes

    def tapped(self, context: Context, slots: Int[Array, "batch n"]) -> Float[Array, "batch n all"]:
        """The target's states at those slots, side by side."""
        target: Any = context
        by_layer = dict(zip(self.state_layers, context.layer_states, strict=True))

        def states(tap: Tap) -> Array:
            if not tap.depth:
                return target.embed(rows.take(context.tokens, slots))
            kept = target.hidden_states if tap.is_normalized else by_layer[tap.depth - 1]
            return rows.take(kept, slots)

        return jnp.concatenate([states(tap) for tap in self.taps], -1)
