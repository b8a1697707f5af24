"""EAGLE-3 (arXiv 2503.01840), which drafts a token in each pass.

Its slot i joins the embedding of token i + 1 with a feature: the target's fused states at token i,
or for a drafted token the head's own output at the slot before.
"""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative import kernels
from speculative.cost_model.passes import ModelTiming
from speculative.decoding import rows
from speculative.decoding.costs import Costs
from speculative.decoding.protocols import Context, Proposal, Tree
from speculative.drafters.config import costs_against
from speculative.drafters.draft_cache import DraftCache
from speculative.drafters.head import HeadDrafter, parent_slots, propose_with
from speculative.drafters.published.network import HeadConfig
from speculative.formats.hub import Json
from speculative.kernels import Backend, Span
from speculative.loading.head_formats import Tap
from speculative.models import layers, llama
from speculative.models.config import Activations, LayerOutputs, ModelCache
from speculative.models.config_json import ConfigJson
from speculative.models.model import LoadedModel
from speculative.models.parameters import FUSION, Params, Table, nested, under, vector

_FIRST = "layers_0/"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Eagle3Config(HeadConfig):
    # These have speculators' names and meanings.
    norm_before_residual: bool = False  # The first layer adds the normalized feature.
    norm_before_fc: bool = False  # One norm over the joined states.
    fc_norm: bool = False  # A norm for each state.
    norm_output: bool = False  # The next feature is taken after the last norm.

    @classmethod
    def read(cls, stored: Json, taps: tuple[Tap, ...], max_positions: int) -> Self:
        """Only speculators' heads have further layers, whatever the others' configs claim."""
        if "speculators_model_type" not in stored:
            stored = stored | {"num_hidden_layers": 1, "layer_types": None}
        return super().read(stored, taps, max_positions)

    def with_settings(self, settings: ConfigJson) -> Self:
        settings.require(
            use_aux_hidden_state=True,
            use_input_layernorm_in_first_layer=True,
            use_last_layernorm=True,
            use_mtp_layernorm=False,
        )
        names = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"
        return dataclasses.replace(self, **{key: settings.get(key, bool, False) for key in names})  # type: ignore[arg-type]

    def declare_own(self, llama: Table) -> Table:
        first = {
            name: dataclasses.replace(
                parameter, stored=(parameter.stored[0].removeprefix("layers.0."),)
            )
            for name, parameter in under(llama, _FIRST).items()
        }
        for name in (f"{projection}/kernel" for projection in layers.QKV):
            first[name] = dataclasses.replace(
                first[name], shape=(2 * self.embed, first[name].shape[1])
            )
        first["feature_norm/scale"] = vector("hidden_norm.weight", embed=self.embed)
        table = nested(_FIRST, ("midlayer.", "layers.0."), first)
        if self.norm_before_fc:
            table["joined_norm/scale"] = vector("input_norm.weight", states=self.joined_width)
        for i in range(len(self.taps) * self.fc_norm):
            table[f"tap_norm_{i}/scale"] = vector(f"fc_norm.{i}.weight", embed=self.target_embed)
        return table

    def fuse(self, params: Params, backend: Backend, joined: Array, count: Array) -> Activations:
        if self.fc_norm:
            taps = enumerate(jnp.split(joined, len(self.taps), -1))
            parts = [self._normalize(params, f"tap_norm_{i}", states) for i, states in taps]
            joined = jnp.concatenate(parts, -1)
        norm = layers.norm(params, "joined_norm", self.epsilon) if self.norm_before_fc else None
        return backend.linear(joined, [params[FUSION]], count, norm=norm)[0]

    def decode(
        self,
        params: Params,
        backend: Backend,
        state: ModelCache,
        tokens: Array,
        x: Activations,
        span: Span,
    ) -> LayerOutputs:
        """`x` is each token's embedding beside its feature."""
        rotation = self.rope.rotation(span.positions(tokens.shape[1]), self.head_size)
        embedding, feature = jnp.split(x, 2, -1)
        embedding = self._normalize(params, f"{_FIRST}pre_self_attention_layer_norm", embedding)
        normalized = self._normalize(params, f"{_FIRST}feature_norm", feature)
        joined: Array | None = jnp.concatenate([embedding, normalized], -1)
        x = normalized if self.norm_before_residual else feature
        for i, (window, cache) in enumerate(zip(self.windows, state.self_attention, strict=True)):
            own = under(params, f"layers_{i}/")
            x, cache = llama.layer(self, backend, window, own, x, cache, span, rotation, joined)
            joined = None
            yield x, cache

    def hidden_states(self, params: Params, x: Activations) -> Activations:
        """The feature of a drafted token."""
        return super().hidden_states(params, x) if self.norm_output else x

    def costs(self, own: ModelTiming, target: ModelTiming) -> Costs:
        return costs_against(target, own.decoding)

    def drafter(self, model: LoadedModel, costs: Costs) -> "Eagle3Drafter":
        return Eagle3Drafter(model.params, self, model.backend, self.state_layers, costs.c)

    def _normalize(self, params: Params, name: str, x: Array) -> Array:
        return kernels.normalize(x, layers.norm(params, name, self.epsilon), in_fixed_order=False)


class _Head(NamedTuple):
    """The head beside its target's states, which makes it a `Model`."""

    decoder: LoadedModel
    target: Context

    @property
    def max_positions(self) -> int:
        return self.decoder.max_positions

    def score(
        self,
        cache: ModelCache,
        tokens: Int[Array, "batch n"],
        position: Array,
        count: Array,
        last_only: bool = False,
        tree: Tree | None = None,
    ) -> tuple[Float[Array, "batch n vocab"], ModelCache]:
        decoder = self.decoder
        config = decoder.config
        assert isinstance(config, Eagle3Config) and cache.hidden is not None
        slots = position[:, None] + jnp.arange(tokens.shape[1])
        features = rows.take(cache.hidden, parent_slots(slots, tree))
        if tree is None:  # A tree has only drafted tokens.
            num_known = jnp.clip(self.target.length - 1 - position, 0, count)
            joined = config.tapped(self.target, slots)
            fused = config.fuse(decoder.params, decoder.backend, joined, num_known)
            features = jnp.where(rows.first(num_known, tokens.shape[1])[..., None], fused, features)
        x = jnp.concatenate([decoder.embed(tokens), features], -1)
        return decoder.score(cache, tokens, position, count, last_only, tree, embeddings=x)


class Eagle3Drafter(HeadDrafter):
    def propose(self, state: DraftCache, context: Context) -> tuple[Proposal, DraftCache]:
        """The head reads the text from its second token on, so a lone first token gets no draft."""
        from_second = dataclasses.replace(
            context,
            tokens=jnp.roll(context.tokens, -1, 1),
            length=jnp.maximum(context.length - 1, 1),
            limit=jnp.where(context.length > 1, context.limit, 0),
        )
        return propose_with(_Head(self.decoder, context), state, from_second)
