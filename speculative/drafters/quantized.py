"""`self`: the target's own decoder, with its matrices quantized to 8 or 4 bits."""

from typing import NamedTuple, Self

from speculative.cost_model.passes import ModelTiming
from speculative.drafters.config import (
    DraftConfig,
    DraftEstimate,
    Load,
    costs_against,
    shared_model,
)
from speculative.drafters.model import ModelDrafter
from speculative.models.model import LoadedModel
from speculative.models.parameters import OUTPUT, quantized_bits


class _Agreement(NamedTuple):
    alpha: float
    open_ended_alpha: float  # A model without an encoder has more near ties, and so a lower α.
    sharpness: float  # See `Context.draw`.


# The key is the copy's bits. The values were fitted to the agreement with Flan-T5-large and
# T5-large, on translations, and with GPT-2 and SmolLM2.
_AGREEMENT = {8: _Agreement(0.985, 0.93, 20.0), 4: _Agreement(0.95, 0.87, 4.0)}


class SelfDraftConfig(DraftConfig):
    name = "self"
    shares_cache = True

    @property
    def beam_draft(self) -> Self:
        return self

    def timing(self, target: ModelTiming) -> ModelTiming:
        """The copy has a quarter of the target's bits, or the fewest that the back end supports.

        A coarser copy loses more than it saves.
        """
        bits = max(target.backend.fewest_bits, target.bits // 4)
        return target._replace(bits=bits, output_bits=quantized_bits(OUTPUT, bits, target.backend))

    def estimate(self, target: ModelTiming) -> DraftEstimate:
        own = self.timing(target)
        agreement = _AGREEMENT[own.bits]
        alpha = agreement.alpha if target.config.has_encoder else agreement.open_ended_alpha
        return DraftEstimate(costs_against(target, own.decoding, alpha), bytes=own.step_bytes)

    def build(self, target: LoadedModel, load: Load) -> ModelDrafter:
        timing = ModelTiming.of(target)
        bits = self.timing(timing).bits
        cost = self.estimate(timing).costs.c
        sharpness = _AGREEMENT[bits].sharpness
        return ModelDrafter(self.model(target), cost, shares_cache=True, sharpness=sharpness)

    def model(self, target: LoadedModel) -> LoadedModel:
        bits = self.timing(ModelTiming.of(target)).bits
        return shared_model(
            target, self.name, lambda: target.quantize(bits).truncate_vocab(), of_weights=True
        )
