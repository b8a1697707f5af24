"""DSpark, which is DFlash with two small heads.

The Markov head adds to each row's logits a low-rank term of the token before it, so the tokens are
drawn in turn. The confidence head predicts whether the row's token will be accepted.
"""

import dataclasses
from typing import Literal, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from speculative.cost_model.passes import ModelTiming
from speculative.decoding import rows, trees
from speculative.decoding.costs import Costs, PassTime
from speculative.decoding.protocols import Context, Proposal
from speculative.drafters import tree
from speculative.drafters.published.dflash import Block, DFlashConfig, DFlashDrafter
from speculative.drafters.stepwise import STEP_OVERHEAD, Chain, draft_stepwise
from speculative.models import layers, parameters
from speculative.models.config_json import ConfigJson
from speculative.models.model import LoadedModel
from speculative.models.parameters import Table, matrix, vector

MarkovKind = Literal["vanilla", "gated", "rnn"]
Memory = Float[Array, "batch n rank"]  # What a recurrent Markov head keeps of a path.

_MARKOV_KINDS: dict[str, MarkovKind] = {"vanilla": "vanilla", "gated": "gated", "rnn": "rnn"}
_PREVIOUS = "markov/embedding"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    predicts_next: bool = True
    rank: int = 0  # 0 without a Markov head.
    markov: MarkovKind = "vanilla"
    has_confidence: bool = False
    # Whether the confidence head also reads the Markov embedding of the previous token.
    confidence_sees_token: bool = False

    def with_settings(self, settings: ConfigJson) -> Self:
        usually_on = "speculators_model_type" in settings
        is_trained = usually_on or settings.number("confidence_head_alpha", 0) > 0
        rank = settings.size("markov_rank", 256 * usually_on, least=0)
        sees_token = settings.get("confidence_head_with_markov", bool, usually_on)
        return dataclasses.replace(
            super().with_settings(settings),
            rank=rank,
            markov=settings.choice("markov_head_type", _MARKOV_KINDS, "vanilla"),
            has_confidence=settings.get("enable_confidence_head", bool, is_trained),
            confidence_sees_token=sees_token and rank > 0,
        )

    def declare_own(self, llama: Table) -> Table:
        table = super().declare_own(llama)
        if self.has_confidence:
            width = self.embed + self.rank * self.confidence_sees_token
            table["confidence/weights"] = vector("confidence_head.proj.weight", one=1, inputs=width)
            table["confidence/bias"] = vector("confidence_head.proj.bias", one=1)
        return table | parameters.nested("markov/", "markov_head.", self._markov_parameters())

    def _markov_parameters(self) -> Table:
        if not (rank := self.rank):
            return {}
        columns = {"shortlist": self.shortlist} if self.shortlist else {"vocab": self.vocab_size}
        table = {
            "embedding": parameters.embedding("markov_w1.weight", ids=self.vocab_size, rank=rank),
            "output/kernel": matrix("markov_w2.weight", rank=rank, **columns),  # type: ignore[arg-type]
        }
        if self.markov == "vanilla":
            return table
        gate = matrix("gate_proj.weight", inputs=self.embed + rank, gates=rank)
        if self.markov == "rnn":
            gate = matrix("joint_proj.weight", inputs=self.embed + 2 * rank, gates=3 * rank)
        return (
            table | {"gate/kernel": gate} | parameters.biases({"gate/kernel": gate}, "gate/kernel")
        )

    def costs(self, own: ModelTiming, target: ModelTiming) -> Costs:
        """A token costs the Markov head's share of a pass, and its draw."""
        costs = super().costs(own, target)
        if not self.rank:
            return costs
        share = self.rank * (self.shortlist or self.vocab_size) / self.sizes.step
        seconds = share * own.decoding.seconds + STEP_OVERHEAD * target.decoding.seconds
        return costs.replace(draft=PassTime(seconds))

    def drafter(self, model: LoadedModel, costs: Costs) -> DFlashDrafter:
        kind = DSparkDrafter if self.rank or self.has_confidence else DFlashDrafter
        return kind(model.params, self, model.backend, costs.c, costs.block_cost)


class DSparkDrafter(DFlashDrafter):
    config: DSparkConfig = struct.field(pytree_node=False)

    def _chain(self, block: Block, context: Context) -> tuple[Proposal, Bool[Array, "batch n"]]:
        def predict(memory: Memory, chain: Chain, active: Array) -> tuple[Array, Memory]:
            before = chain.last(context)[:, None]
            logits, memory = self._logits(block, chain.count, before, memory, active)
            return logits[:, 0], memory

        if self.config.rank:
            draft, _ = draft_stepwise(context, predict, self._no_memory(block), is_cheap=True)
        else:
            draft, _ = super()._chain(block, context)
        assert draft.q is not None
        if not self.config.has_confidence:
            return draft, draft.q.max(-1) == 1
        anchor = rows.read(context.tokens, context.length - 1, 1)
        confidence = self.confidence(block, jnp.hstack([anchor, draft.tokens[:, :-1]]))
        return draft.replace(confidence=confidence), jnp.ones(confidence.shape, bool)

    def _tree(self, block: Block, context: Context) -> Proposal:
        if not self.config.rank:
            return super()._tree(block, context)
        active = context.limit > 0
        zeros = jnp.zeros_like(context.length)

        def expand(depth: Array, above: tree.Frontier, memory: Memory) -> tuple:
            before = above.paths[..., depth - 1]
            memory = rows.take(memory, above.parents)
            logits, memory = self._logits(block, zeros + depth, before, memory, active)
            return tree.children(context, logits, depth, above.paths), memory

        anchor = rows.read(context.tokens, context.length - 1, 1)
        logits, memory = self._logits(block, zeros, anchor, self._no_memory(block), active)
        memory = jnp.repeat(memory, trees.frontier(context.nodes, context.gamma), 1)
        return tree.grow(context, tree.of_root(context, logits), expand, memory)[0]

    def confidence(self, block: Block, before: Int[Array, "batch n"]) -> Float[Array, "batch n"]:
        """The chance that each of the first n rows is accepted, after those tokens."""
        depths = jnp.broadcast_to(jnp.arange(before.shape[1]), before.shape)
        x = self._hidden(block, depths)
        if self.config.confidence_sees_token:
            x = jnp.concatenate([x, layers.embed(self.params[_PREVIOUS], before)], -1)
        logits = (x * self.params["confidence/weights"]).sum(-1) + self.params["confidence/bias"]
        return jax.nn.sigmoid(logits)

    def _logits(
        self,
        block: Block,
        depth: Int[Array, " batch"],
        before: Int[Array, "batch n"],
        memory: Memory,
        active: Bool[Array, " batch"],
    ) -> tuple[Float[Array, "batch n vocab"], Memory]:
        """The logits of the block's row at that depth, after each of the tokens `before`."""
        count = active * before.shape[1]
        depths = jnp.broadcast_to(depth[:, None], before.shape)

        def product(name: str, *parts: Array) -> Array:
            x = jnp.concatenate(parts, -1)
            return layers.product(self.backend, self.params, f"markov/{name}", x, count)

        x = layers.embed(self.params[_PREVIOUS], before)
        if self.config.markov == "gated":
            x *= jax.nn.sigmoid(product("gate", self._hidden(block, depths), x))
        elif self.config.markov == "rnn":
            gates = product("gate", memory, x, self._hidden(block, depths))
            kept, new, output = jnp.split(gates, 3, -1)
            kept = jax.nn.sigmoid(kept)
            memory = kept * memory + (1 - kept) * jnp.tanh(new)
            x = jnp.tanh(output)
        logits = rows.take(block.logits, depth[:, None]) + product("output", x)
        return self.decoder.for_all_ids(logits), memory

    def _hidden(self, block: Block, depths: Int[Array, "batch n"]) -> Array:
        return self.config.hidden_states(self.params, rows.take(block.hidden, depths))

    def _no_memory(self, block: Block) -> Memory:
        return jnp.zeros((len(block.logits), 1, self.config.rank))
