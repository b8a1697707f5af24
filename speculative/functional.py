"""`speculative.decode`: the loop as a pure function, for a user's own `jax.jit` and mesh."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative.decoding import checks, rows
from speculative.decoding.costs import Costs, PassTime, ScaledTime
from speculative.decoding.loop import Decoder
from speculative.decoding.protocols import Drafter, Inputs, Model, cost_of, needs_states
from speculative.decoding.state import Request
from speculative.drafters.external import adopt
from speculative.drafters.model import ModelDrafter
from speculative.engine.controls import Controls
from speculative.engine.decoders import TREE_DEPTH, plain_beams, with_beam_draft
from speculative.engine.embedded import run_to_the_end
from speculative.errors import Error
from speculative.models.loaded import LoadedModel
from speculative.models.special import SpecialTokens
from speculative.models.timing import Timing
from speculative.options import Options, is_whole, require, require_whole

# They are about text, or about the batches that the caller has already made.
_NOT_HERE = ("stop", "output_prefix", "chat", "chat_template_kwargs", "generation_config",
             "max_input_tokens", "batch_size")  # fmt: skip
# For a model whose shapes are unknown: arithmetic takes as long as reading its weights at 16 rows.
_UNKNOWN_PASS = PassTime(overhead=0, reading=1, arithmetic=1 / 16, per_token=0)


class Decoded(NamedTuple):
    """With `num_return_sequences`, each input has so many rows in turn."""

    tokens: Int[Array, "batch max_new_tokens"]  # Generated ids only, then zeros.
    length: Int[Array, " batch"]
    target_calls: Int[Array, " batch"]
    logprobs: Float[Array, "batch max_new_tokens"] | None = None


def decode(
    target: Model,
    drafter: Drafter | None,
    inputs: Inputs,
    *,
    max_new_tokens: int,
    eos: int | tuple[int, ...] | list[int] | None,
    seed: int | Array | None = 0,
    **keywords: Any,
) -> Decoded:
    """Decodes one padded batch. `eos` is one stop token, several, or None.

    The other keywords are those of `Generator.generate` that need no text. All but `seed` are
    static. Pass the target and the drafter as arguments of your `jit`, or their weights become
    constants of its program.
    """
    for name in keywords.keys() & _NOT_HERE:
        raise Error(f"decode works on one batch of token ids, and takes no {name}; leave it out.")
    require_whole("max_new_tokens", max_new_tokens, 1)
    seed = 0 if seed is None else seed
    known_seed = {} if isinstance(seed, jax.Array) else {"seed": seed}
    options = Options.from_keywords(keywords | known_seed | {"max_new_tokens": max_new_tokens})
    if options.logprobs and options.num_beams > 1:
        raise Error("decode gives no logprobs for beams; leave logprobs or num_beams out.")
    inputs = checks.checked_inputs(inputs)
    drafter = None if drafter is None or options.gamma == 0 else adopt(drafter)
    decoder = _decoder(target, drafter, _stop_tokens(eos), options, len(inputs.prefix))
    index = jnp.arange(len(inputs.prefix))
    request = Request(inputs, jnp.full_like(index, max_new_tokens), jnp.uint32(seed), index)
    final = run_to_the_end(decoder, request, max_new_tokens)

    start, calls, logprobs = final.start, final.calls, None
    if options.num_beams == 1:
        tokens, length = final.tokens, final.length - start
    else:
        count = options.num_return_sequences
        best = jax.tree.map(lambda array: jnp.flip(array, 1)[:, :count], final.search.best())
        tokens, length = best.tokens.reshape(-1, best.tokens.shape[-1]), best.lengths.reshape(-1)
        start, calls = jnp.repeat(start, count), jnp.repeat(calls, count)

    def output(array: Array) -> Array:
        return rows.read(array, start, max_new_tokens) * rows.first(length, max_new_tokens)

    if options.logprobs:
        logprobs = output(final.measures)
    return Decoded(output(tokens), length, calls, logprobs)


def _decoder(
    target: Any, drafter: Drafter | None, stop: tuple[int, ...], options: Options, batch: int
) -> Any:
    special, time, skips_unused = SpecialTokens(stop, start=0), _UNKNOWN_PASS, False
    if isinstance(target, LoadedModel):
        special, time = target.special._replace(stop=stop), Timing.of(target).decoding
        skips_unused = target.backend.native
        target = target.keeping_states() if needs_states(drafter) else target
    else:
        target = checks.CheckedModel.adopt(target)
    rules = Controls(special, target.vocab_size).rules(options)
    costs = Costs(time, ScaledTime(time, cost_of(drafter)), skips_unused=skips_unused)
    fixed = None if options.gamma == "auto" else int(options.gamma)

    if options.num_beams > 1:
        plain = plain_beams(target, rules, options)
        if drafter is None:
            return plain
        if not isinstance(drafter, ModelDrafter):
            raise Error("Beam search needs a ModelDrafter, or None, as the drafter.")
        tree = costs.best_beam_tree(batch, options.num_beams, options.draft_beams, fixed)
        return with_beam_draft(plain, drafter, *tree)
    nodes = options.draft_nodes or 0
    if drafter is None:
        return Decoder(target, None, rules, gamma=0, copies=options.samples)
    if fixed:
        return Decoder(target, drafter, rules, fixed, nodes, copies=options.samples)
    gamma = min(TREE_DEPTH, nodes) or costs.widest_gamma(batch * options.samples)
    return Decoder(target, drafter, rules, gamma, nodes, costs, options.samples)


def _stop_tokens(eos: Any) -> tuple[int, ...]:
    tokens = () if eos is None else tuple(eos) if isinstance(eos, list | tuple) else (eos,)
    are_ids = all(is_whole(token, -1) for token in tokens)
    require("eos", eos, are_ids, "a token id, a list of them, or None")
    return tuple(int(token) for token in tokens if token >= 0)
