"""`speculative.check_exactness`: does a drafter or a verifier keep the target's distribution?"""

import collections
import dataclasses
import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError
from jax.scipy import stats

from speculative.decoding.causal import CausalModel
from speculative.decoding.processors import History
from speculative.decoding.protocols import Inputs, Model
from speculative.decoding.rules import FAULTS, Fault
from speculative.decoding.sampling import Sampling
from speculative.drafters.model import ModelDrafter
from speculative.drafters.registry import Draft
from speculative.engine.rules_builder import RulesBuilder
from speculative.errors import Error, first_line, logger
from speculative.functional import decode
from speculative.generator import Generator, Input
from speculative.models.config import SpecialTokens
from speculative.options import Options
from speculative.options.validation import require, require_whole
from speculative.processing.output_processor import CUT_SHORT
from speculative.results import Result

_EOS = 1
_SOURCE = (0, 2, 3, 0, 2, 2, 1)  # Gives a copy drafter text to match.
_SIGNIFICANCE = 1e-4  # An exact sampler fails once in 10,000 seeds.
_MIN_EXPECTED_COUNT = 10  # Outputs that are expected less often than this are pooled.
_MAX_OUTPUTS = 100_000
_MAX_LOGITS = 2**28  # A gigabyte, for all of the toy's samples.
_TOY_SAMPLES, _REAL_SAMPLES = 50_000, 2_000
_SAMPLES_PER_INPUT = 100  # With fewer, an input's outputs would nearly all be pooled.
_SAMPLES_PER_CALL = 16  # The samples of one call share their input's prefill.
_REMEDY = "give target=speculative.load(...) and inputs=[...]"


class Exactness(NamedTuple):
    exact: bool
    distance: float  # Total variation between the samples and the target's distribution or samples.
    noise: float  # The distance that an exact sampler would show with as many samples.
    p_value: float  # Of Pearson's test; 0 if an impossible output appeared.
    tokens_per_call: float


class _ToyModel(CausalModel):
    """A table of logits by position and the last two tokens.

    The logits double as the hidden states of every layer, and one-hot vectors as the embeddings
    and as the encoder's output.
    """

    def prefill(self, inputs: Inputs, capacity: int) -> Any:
        return super().prefill(inputs, capacity), inputs.source

    def score(self, cache: Any, *arguments: Any, **keywords: Any) -> tuple[jax.Array, Any]:
        logits, text = super().score(cache[0], *arguments, **keywords)
        return logits, (text, cache[1])

    def keep(self, cache: Any, *arguments: Any) -> Any:
        return super().keep(cache[0], *arguments), cache[1]

    def hidden_states(self, cache: Any) -> jax.Array:
        return self.apply(self.params, cache[0])

    def encoder_output(self, cache: Any) -> jax.Array:
        return self.embed(cache[1])

    def layer_states(self, cache: Any, layers: Sequence[int]) -> tuple[jax.Array, ...]:
        return (self.hidden_states(cache),) * len(layers)

    def embed(self, tokens: jax.Array) -> jax.Array:
        return jax.nn.one_hot(tokens, self.vocab_size)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return hidden


def toy_model(seed: int, vocab_size: int, positions: int) -> Model:
    shape = (positions, vocab_size, vocab_size, vocab_size)
    return _ToyModel(
        _look_up, np.random.default_rng(seed).normal(size=shape).astype("f4"), vocab_size
    )


def _look_up(table: jax.Array, tokens: jax.Array) -> jax.Array:
    before = jnp.pad(tokens, ((0, 0), (1, 0)))[:, :-1]
    return jnp.asarray(table)[jnp.arange(tokens.shape[1]) % len(table), before, tokens]


def check_exactness(
    drafter: Draft = None,
    verifier: str | Callable | None = "token",
    *,
    target: Generator | None = None,
    inputs: Sequence[Input] | None = None,
    vocab_size: int = 4,
    length: int = 5,
    samples: int | None = None,
    **keywords: Any,
) -> Exactness:
    """Samples outputs of `length` tokens through the real loop, and tests their distribution.

    With a `target` and its `inputs`, they are compared with plain decoding's samples. The drafter
    is then anything that `load` takes, by default the target's own, and the keywords are
    `generate`'s, with `vocab_size` as the default `top_k`. Otherwise the target is a toy of
    `vocab_size` tokens, whose every output has a known probability. Another toy drafts by default,
    and the keywords are `decode`'s.

    The temperature is 1 and γ is 3, unless the keywords say otherwise.
    """
    require_whole("vocab_size", vocab_size, 2)
    require_whole("length", length, 2, 16)
    if samples is None:
        samples = _TOY_SAMPLES if target is None else _REAL_SAMPLES
    require_whole("samples", samples, 1000)
    if keywords.get("draft_nodes") and verifier == "token":
        verifier = "coupled"
    keywords = {"temperature": 1.0, "gamma": 3, "verifier": verifier} | keywords
    keywords["max_new_tokens"] = length
    temperature = Options.from_keywords(keywords).temperature
    require("temperature", temperature, temperature > 0, "above 0, to sample")
    if target is None and inputs is None:
        return _on_toy(drafter, vocab_size, samples, keywords)
    if not isinstance(target, Generator) or not isinstance(inputs, list | tuple) or not inputs:
        raise Error(f"A real target needs a generator and a list of inputs; {_REMEDY}.")
    generator = target if drafter is None else target.with_draft(drafter)
    # Few choices at each step make outputs repeat, which gives the test its power.
    narrowed = {"top_k": vocab_size, "num_beams": 1} | keywords
    return _on_real_target(generator, inputs, samples, narrowed)


def _on_real_target(
    generator: Generator, inputs: Sequence[Input], samples: int, keywords: dict[str, Any]
) -> Exactness:
    """A real target has too many outputs to list, so this is a two-sample test."""
    if generator.drafter is None or keywords["gamma"] == 0:
        raise Error("Nothing would draft, so there is nothing to test; give a drafter and a γ.")
    if samples < _SAMPLES_PER_INPUT * len(inputs):
        raise Error(f"Each input needs {_SAMPLES_PER_INPUT} samples; give fewer, or raise samples.")
    seeds = np.random.default_rng(keywords.get("seed") or 0)
    keywords = {"num_return_sequences": _SAMPLES_PER_CALL} | keywords
    calls = math.ceil(samples / len(inputs) / keywords["num_return_sequences"])
    generator.prompts(inputs, generator.source.quiet_options(keywords))  # Names a bad input now.

    def sample(**changes: Any) -> list[tuple[int, Result]]:
        """Every call has the same shapes, so that few programs are compiled."""
        logger.addFilter(_is_unexpected)
        try:
            return [
                (number, result)
                for number, given in enumerate(inputs)
                for seed in seeds.integers(2**32, size=calls).tolist()
                for result in generator.generate([given], **keywords | changes | {"seed": seed})
            ]
        finally:
            logger.removeFilter(_is_unexpected)

    plain = sample(gamma=0, verifier=None, lenience=1.0, draft_nodes=None)
    try:
        numbered = sample()
    except Error as error:
        if str(error) != FAULTS[Fault.ALL_BANNED]:
            raise
        # A banned token was let through, and led where plain decoding never goes.
        return Exactness(False, math.nan, math.nan, 0.0, math.nan)
    drafted = [result for _, result in numbered]
    if not any(result.drafted for result in drafted):
        logger.warning("The drafter proposed nothing, so it was not tested; give other inputs.")
    numbered += plain
    outputs = [(number, *result.tokens) for number, result in numbered]
    cells = _cells(outputs)
    totals = np.bincount(cells)
    observed = np.bincount(cells[: len(drafted)], minlength=cells.max() + 1)
    random_split = np.random.default_rng(0).multivariate_hypergeometric(totals, len(drafted))
    distance, noise = (abs(2 * n - totals).sum() / len(outputs) for n in (observed, random_split))
    statistic = ((2 * observed - totals) ** 2 / totals).sum()
    # Both samples have each input equally often, which takes a degree of freedom for each.
    degrees_of_freedom = len(totals) - len(inputs)
    if not degrees_of_freedom:
        raise Error("The outputs are all alike or all different; set another temperature or top_k.")
    p_value = float(stats.chi2.sf(statistic, degrees_of_freedom))
    per_call = sum(len(r.tokens) for r in drafted) / sum(r.target_calls for r in drafted)
    return Exactness(p_value > _SIGNIFICANCE, float(distance), float(noise), p_value, per_call)


def _is_unexpected(record: logging.LogRecord) -> bool:
    """Filters out the warning that an output was cut short, since the test cuts them itself."""
    return record.msg != CUT_SHORT


def _cells(outputs: Sequence[tuple[int, ...]]) -> np.ndarray:
    """Assigns each output to a cell of the χ² test.

    An output's cell is its longest prefix that enough unassigned outputs share.
    """
    cells = np.full(len(outputs), -1)
    count = 0
    for length in range(max(map(len, outputs)), 0, -1):
        places = collections.defaultdict(list)
        for place in np.flatnonzero(cells < 0).tolist():
            places[outputs[place][:length]].append(place)
        for alike in places.values():
            if len(alike) >= 2 * _MIN_EXPECTED_COUNT or length == 1:
                cells[alike] = count
                count += 1
    return cells


def _on_toy(drafter: Any, vocab_size: int, samples: int, keywords: dict[str, Any]) -> Exactness:
    length = keywords["max_new_tokens"]
    options = Options.from_keywords(keywords)
    if vocab_size**length > _MAX_OUTPUTS or vocab_size**3 > _MAX_OUTPUTS:
        raise Error(f"There are over {_MAX_OUTPUTS} outputs to list; lower vocab_size or length.")
    target = toy_model(0, vocab_size, length)
    drafter = ModelDrafter(toy_model(1, vocab_size, length)) if drafter is None else drafter

    source = np.array([_SOURCE] * samples) % vocab_size
    ones = np.ones(samples, np.int32)
    inputs = Inputs(source, ones * len(_SOURCE), np.zeros((samples, 1), np.int32), ones)  # type: ignore[arg-type]
    _require_toy_sized(drafter, inputs, length)
    run = jax.jit(lambda inputs: decode(target, drafter, inputs, **keywords | {"eos": _EOS}))
    try:
        traced = run.trace(inputs)
    except (TypeError, ValueError, FlaxError) as error:
        raise Error(
            f"Decoding a toy target of width {vocab_size} failed ({first_line(error)}); for a "
            f"drafter of a real model's width, {_REMEDY}."
        ) from error
    found = traced.lower().compile()(inputs)

    truth = _probabilities(
        target, length, dataclasses.replace(options, verifier=None, lenience=1.0)
    )
    codes = np.asarray(found.tokens) @ vocab_size ** np.arange(length)[::-1]
    observed = np.bincount(codes, minlength=len(truth))
    reference = np.random.default_rng(0).multinomial(len(codes), truth / truth.sum())
    distance, noise = (
        abs(counts / len(codes) - truth).sum() / 2 for counts in (observed, reference)
    )
    p_value = _pearson(observed, truth * len(codes))
    per_call = float(found.length.sum() / found.target_calls.sum())
    return Exactness(p_value > _SIGNIFICANCE, float(distance), float(noise), p_value, per_call)


def _require_toy_sized(drafter: Any, inputs: Inputs, length: int) -> None:
    """All samples are one batch, so a real model would take many gigabytes."""
    if isinstance(drafter, str | os.PathLike):
        raise Error(f"A draft's name means nothing for a toy target; {_REMEDY}.")
    parts = jax.tree.leaves(drafter, is_leaf=lambda node: isinstance(node, ModelDrafter))
    models = [part.model for part in parts if isinstance(part, ModelDrafter)]
    vocab_size = max((getattr(model, "vocab_size", 0) for model in models), default=0)
    if len(inputs.prefix) * length * vocab_size > _MAX_LOGITS:
        raise Error(f"A draft model of {vocab_size} tokens is too large for the toy; {_REMEDY}.")


def _probabilities(target: Any, length: int, options: Options) -> np.ndarray:
    """Every output's probability, indexed by its zero-padded tokens as digits of a number."""
    size = target.vocab_size
    rules = RulesBuilder(SpecialTokens((_EOS,), start=0), size).rules(options)
    texts = np.pad(np.indices([size] * length).reshape(length, -1).T, ((0, 0), (1, 0)))

    @jax.jit
    def next_token(position: int) -> jax.Array:
        ones = jnp.ones(len(texts), jnp.int32)
        history = History(jnp.asarray(texts), ones * (position + 1), ones, ones * (length + 1))
        logits = target.apply(target.params, texts)[:, position]
        return Sampling(*options.sampling).distribution(rules.process(history, logits))

    truth = np.ones(len(texts))
    for position in range(length):
        token = texts[:, position + 1]
        has_ended = (texts[:, : position + 1] == _EOS).any(-1)
        chance = np.nan_to_num(next_token(position))[np.arange(len(texts)), token]
        truth *= np.where(has_ended, token == 0, chance)
    return truth


def _pearson(observed: np.ndarray, expected: np.ndarray) -> float:
    if observed[expected == 0].any():
        return 0.0
    is_rare = expected < _MIN_EXPECTED_COUNT
    pooled: Sequence[np.ndarray] = [
        np.append(counts[~is_rare], counts[is_rare].sum()) for counts in (observed, expected)
    ]
    observed, expected = (counts[pooled[1] > 0] for counts in pooled)
    return float(stats.chi2.sf(((observed - expected) ** 2 / expected).sum(), len(expected) - 1))
