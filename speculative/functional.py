"""`speculative.decode`: the loop as a pure function, for a user's own `jax.jit` and mesh."""

import os
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from speculative.decoding import checks, rows
from speculative.decoding.protocols import Drafter, Inputs, Model
from speculative.decoding.sampling import Sampling
from speculative.decoding.state import BatchInputs
from speculative.drafters.config import DraftConfig
from speculative.drafters.external import ExternalDraftConfig
from speculative.drafters.quantized import SelfDraftConfig
from speculative.engine.embedded import run_to_the_end
from speculative.engine.rules_builder import RulesBuilder
from speculative.errors import Error, excerpt
from speculative.generator import Generator
from speculative.models.config import SpecialTokens
from speculative.models.model import LoadedModel
from speculative.options import DECLARATIONS, Options
from speculative.options.validation import MAX_NUMBER, is_whole, require, require_whole
from speculative.policy.policy import Policy


class Decoded(NamedTuple):
    """With `num_return_sequences`, each input has that many consecutive rows."""

    tokens: Int[Array, "batch max_new_tokens"]  # Generated ids only, then zeros.
    length: Int[Array, " batch"]
    target_calls: Int[Array, " batch"]
    logprobs: Float[Array, "batch max_new_tokens"] | None = None


def decode(
    target: Model,
    drafter: Drafter | Literal["self"] | None,
    inputs: Inputs,
    *,
    max_new_tokens: int,
    eos: int | tuple[int, ...] | list[int] | None,
    seed: int | Array | None = 0,
    temperature: float | Array = 0.0,
    **keywords: Any,
) -> Decoded:
    """Decodes one padded batch. `eos` is one stop token, several, or None.

    `seed` is a number or a JAX key. `temperature` is a number, or an array with one for all rows
    or for each. Both may be traced. The other keywords are static, and are those of
    `Generator.generate` that need no text. The drafter "self" is made from the target in each
    call. Pass the target and a drafter object as arguments of your `jit`, or their weights become
    constants of its program.
    """
    for name in (k for k, option in DECLARATIONS.items() if option.needs_text and k in keywords):
        raise Error(f"decode works on one batch of token ids, and takes no {name}; leave it out.")
    _require_loaded("target", target)
    draft = _draft_config(drafter, target)
    require_whole("max_new_tokens", max_new_tokens, 1)
    seed = 0 if seed is None else seed
    known_seed = {} if isinstance(seed, jax.Array) else {"seed": seed}
    is_array = isinstance(temperature, jax.Array | np.ndarray)
    if is_array and keywords.get("num_beams", 1) != 1:
        raise Error("Beam search takes no temperature; leave it or num_beams out.")
    # An array of temperatures selects the sampling program, in which a row at 0 is greedy.
    known = {"max_new_tokens": max_new_tokens, "temperature": 1.0 if is_array else temperature}
    search = {"beam_search": target.beam_search} if isinstance(target, LoadedModel) else {}
    options = Options.from_keywords(search | keywords | known_seed | known)
    if options.logprobs and options.num_beams > 1:
        raise Error("decode gives no logprobs for beams; leave logprobs or num_beams out.")
    inputs = checks.checked_inputs(inputs)
    batch = len(inputs.prefix)
    decoder = _decoder(target, draft, _stop_tokens(eos), options, batch)
    if options.temperature:
        sampling = Sampling(*options.sampling)
        if is_array:
            by_row = _temperatures(jnp.asarray(temperature, jnp.float32), batch)
            sampling = sampling.replace(temperature=jnp.repeat(by_row, options.samples))
        decoder = decoder.with_sampling(sampling)
    batch_inputs = BatchInputs(inputs, jnp.full(batch, max_new_tokens), *_seeding(seed, batch))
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


def _draft_config(drafter: Any, target: Model) -> DraftConfig | None:
    if isinstance(drafter, str) and drafter == SelfDraftConfig.name:
        if not isinstance(target, LoadedModel):
            raise Error("self needs a target that was loaded; give a drafter object, or None.")
        return SelfDraftConfig()
    _require_loaded("drafter", drafter)
    return None if drafter is None else ExternalDraftConfig(drafter)


def _decoder(
    target: Any, draft: DraftConfig | None, stop: tuple[int, ...], options: Options, batch: int
) -> Any:
    special = SpecialTokens(stop, start=0)
    if isinstance(target, LoadedModel):
        special = target.special._replace(stop=stop)
    else:
        target = checks.CheckedModel.adopt(target)
    rules = RulesBuilder(special, target.vocab_size).rules(options)
    drafts = [] if draft is None or options.gamma == 0 else [draft]
    return Policy(target, drafts).guessed_decoder(options, rules, batch * options.samples)


def _temperatures(given: Array, batch: int) -> Float[Array, " batch"]:
    """A traced value is checked when the program runs, and its error ends that program."""
    if given.shape not in ((), (batch,)):
        raise Error(f"temperature has the shape {given.shape}; give one number, or {batch}.")
    is_valid = ((given >= 0) & (given <= MAX_NUMBER)).all()

    def check(is_valid: Array) -> None:
        if not is_valid:
            raise Error("temperature is negative or not a number; set it to 0 (greedy) or more.")

    if isinstance(is_valid, jax.core.Tracer):
        jax.lax.cond(is_valid, lambda: None, lambda: jax.debug.callback(check, is_valid))
    else:
        check(is_valid)
    return jnp.broadcast_to(given, (batch,))


def _seeding(seed: int | Array, batch: int) -> tuple[Array, Array]:
    """The seed, and each row's index. A key determines both, so that all its 64 bits count."""
    index = jnp.arange(batch)
    if not isinstance(seed, jax.Array):
        return jnp.uint32(seed), index
    is_typed_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    if is_typed_key and seed.ndim:
        raise Error(f"seed holds {seed.size} keys; give one, from which each row gets its own.")
    if is_typed_key or (seed.dtype == jnp.uint32 and seed.shape == (2,)):  # From `PRNGKey`.
        own, first = jax.random.bits(seed, (2,), jnp.uint32)
        return own, first + index.astype(jnp.uint32)
    return jnp.uint32(seed), index


def _stop_tokens(eos: Any) -> tuple[int, ...]:
    tokens = () if eos is None else tuple(eos) if isinstance(eos, list | tuple) else (eos,)
    are_ids = all(is_whole(token, -1) for token in tokens)
    require("eos", eos, are_ids, "a token id, a list of them, or None")
    return tuple(int(token) for token in tokens if token >= 0)
