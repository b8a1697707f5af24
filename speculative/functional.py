"""`speculative.decode`: the loop as a pure function, for a user's own `jax.jit` and mesh."""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from speculative.decoding import checks, rows
from speculative.decoding.protocols import Drafter, Inputs, Model
from speculative.decoding.sampling import Sampling
from speculative.decoding.state import BatchInputs
from speculative.drafters.external import ExternalDraftConfig
from speculative.engine.embedded import run_to_the_end
from speculative.engine.rules_builder import RulesBuilder
from speculative.errors import Error, excerpt
from speculative.generator import Generator
from speculative.models.config import SpecialTokens
from speculative.models.model import LoadedModel
from speculative.options import DECLARATIONS, Options
from speculative.options.validation import is_whole, require, require_whole
from speculative.policy.policy import Policy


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
    for name in (k for k, option in DECLARATIONS.items() if option.needs_text and k in keywords):
        raise Error(f"decode works on one batch of token ids, and takes no {name}; leave it out.")
    _require_loaded("target", target)
    _require_loaded("drafter", drafter)
    require_whole("max_new_tokens", max_new_tokens, 1)
    seed = 0 if seed is None else seed
    known_seed = {} if isinstance(seed, jax.Array) else {"seed": seed}
    search = {"beam_search": target.beam_search} if isinstance(target, LoadedModel) else {}
    options = Options.from_keywords(
        search | keywords | known_seed | {"max_new_tokens": max_new_tokens}
    )
    if options.logprobs and options.num_beams > 1:
        raise Error("decode gives no logprobs for beams; leave logprobs or num_beams out.")
    inputs = checks.checked_inputs(inputs)
    decoder = _decoder(target, drafter, _stop_tokens(eos), options, len(inputs.prefix))
    index = jnp.arange(len(inputs.prefix))
    batch_inputs = BatchInputs(
        inputs, jnp.full_like(index, max_new_tokens), jnp.uint32(seed), index
    )
    final = run_to_the_end(decoder, batch_inputs, max_new_tokens)

    start = final.start
    calls = final.calls
    logprobs = None
    if options.num_beams == 1:
        tokens = final.tokens
        length = final.length - start
    else:
        count = options.num_return_sequences
        best = jax.tree.map(lambda array: jnp.flip(array, 1)[:, :count], final.search.best())
        tokens = best.tokens.reshape(-1, best.tokens.shape[-1])
        length = best.lengths.reshape(-1)
        start = jnp.repeat(start, count)
        calls = jnp.repeat(calls, count)

    def output(array: Array) -> Array:
        return rows.read(array, start, max_new_tokens) * rows.first(length, max_new_tokens)

    if options.logprobs:
        logprobs = output(final.token_stats)
    return Decoded(output(tokens), length, calls, logprobs)


def _require_loaded(role: str, given: object) -> None:
    """`role` is "target" or "drafter", and so also names a generator's attribute."""
    if isinstance(given, str | os.PathLike):
        raise Error(
            f"The {role} is the name {excerpt(os.fspath(given))}, and decode loads nothing; give "
            f"speculative.load(target, draft).{role}."
        )
    if isinstance(given, Generator):
        raise Error(f"The {role} is a Generator; give its .{role}.")


def _decoder(
    target: Any, drafter: Drafter | None, stop: tuple[int, ...], options: Options, batch: int
) -> Any:
    special = SpecialTokens(stop, start=0)
    if isinstance(target, LoadedModel):
        special = target.special._replace(stop=stop)
    else:
        target = checks.CheckedModel.adopt(target)
    rules = RulesBuilder(special, target.vocab_size).rules(options)
    drafts = [] if drafter is None or options.gamma == 0 else [ExternalDraftConfig(drafter)]
    decoder: Any = Policy(target, drafts).guessed_decoder(options, rules, batch * options.samples)
    return decoder.with_sampling(Sampling(*options.sampling)) if options.temperature else decoder


def _stop_tokens(eos: Any) -> tuple[int, ...]:
    tokens = () if eos is None else tuple(eos) if isinstance(eos, list | tuple) else (eos,)
    are_ids = all(is_whole(token, -1) for token in tokens)
    require("eos", eos, are_ids, "a token id, a list of them, or None")
    return tuple(int(token) for token in tokens if token >= 0)
