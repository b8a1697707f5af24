"""Reads prompts into each model's caches, taking what it can from the prefix cache.

A model's prefill is a program of its own, so it is compiled once for every strategy and setting.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from speculative.decoding.protocols import Inputs
from speculative.engine import shapes, sizing, slots
from speculative.engine.prefix_cache import (
    MAX_ENTRIES,
    MIN_TOKENS,
    Hit,
    PrefixCache,
    reusable_tokens,
)
from speculative.engine.programs import Programs
from speculative.engine.request import Prompt
from speculative.models.config import ModelCache
from speculative.models.model import PREFILL_CHUNK, LoadedModel, device_bytes

# A batch's shared prefix gets a pass of its own if that saves this many tokens in all.
_MIN_SHARED_TOKENS = 32
_MIN_NEW_SHARE = 1 / 64  # An entry is copied whole, so one that adds less than this is not made.
_LONG_PASS_GAIN = 2  # On an H100, Llama 8B reads 4,096 tokens in 97 ms, or in short passes in 230.
_SMALLEST_ENTRY = 32  # Entries' slots double from this size, so that few programs copy them.


class Prefiller:
    def __init__(self, programs: Programs, prefix_cache: PrefixCache | None = None) -> None:
        self.programs = programs
        self._prefix_cache = prefix_cache or PrefixCache(max_bytes=0)

    def shapes_of(self, model: LoadedModel, inputs: Inputs, capacity: int) -> ModelCache:
        """The shapes of the cache that `prefill` returns."""
        return self.programs.prepare(_begin, model, inputs, capacity=capacity).out_info

    def prepare(self, model: LoadedModel, inputs: Inputs, capacity: int) -> ModelCache:
        """`shapes_of`, which also begins to compile the rest of a usual `prefill`."""
        cache = self.shapes_of(model, inputs, capacity)
        if inputs.prefix.shape[1] > 1:
            num_cached = np.zeros(len(inputs.prefix), np.int32)
            arguments = model, cache, inputs, _start_of_reading(model, inputs, num_cached)
            self.programs.prepare(LoadedModel.read_prefix, *arguments, donate=(1,))
        return cache

    def prefill(
        self,
        model: LoadedModel,
        prompts: Sequence[Prompt],
        inputs: Inputs,
        capacity: int,
        backlog: int = 0,
    ) -> tuple[ModelCache, list[int]]:
        """The model's cache for the padded prompts, and the tokens of each that it did not read.

        `backlog` prompts are waiting behind these.
        """
        texts = [_read_by(model, prompt) for prompt in prompts]
        prefix_cache = self._prefix_cache
        if not prefix_cache.max_bytes:
            return self._read(model, inputs, capacity, {}), [0] * len(prompts)
        row_bytes = device_bytes(_reusable(self.shapes_of(model, inputs, capacity)))
        slot_count = inputs.source.shape[1] if model.has_encoder else capacity
        token_bytes = row_bytes * model.backend.replicas / len(inputs.prefix) / slot_count
        # XLA runs an encoder on every row of a batch, or on none.
        skips_rows = model.backend.profile.skips_unused or not model.has_encoder

        cached = []
        for row, text in enumerate(texts):
            cached.append(prefix_cache.find(model, text).tokens)
            shared = _shared_with(model, text, texts[row + 1 :], cached[-1])
            fits = _entry_slots(shared) * token_bytes <= prefix_cache.max_bytes
            if shared and fits and (skips_rows or texts.count(text) == len(texts)):
                self._read_alone(model, text[:shared])
        found = (prefix_cache.find(model, text) for text in texts)
        hits = {row: hit for row, hit in enumerate(found) if hit.tokens}
        if not skips_rows and len(hits) < sum(map(bool, texts)):
            hits = {}
        if not model.has_encoder:
            lengths = [hits[row].tokens if row in hits else 0 for row in range(len(inputs.prefix))]
            hits = {} if _start_of_reading(model, inputs, np.array(lengths)) is None else hits
        cache = self._read(model, inputs, capacity, hits)
        for row, text in enumerate(texts):
            # In a long file, a short input would be evicted before any call could use it.
            if backlog < MAX_ENTRIES or len(text) >= PREFILL_CHUNK:
                self.remember(model, text, cache, row)
        return cache, [
            min(n, hits[row].tokens) if row in hits else 0 for row, n in enumerate(cached)
        ]

    def remember(self, model: LoadedModel, text: list[int], cache: ModelCache, row: int) -> None:
        """Adds that row of the KV cache, which holds the text, to the prefix cache."""
        if not self._prefix_cache.max_bytes:
            return
        new = len(text) - self._prefix_cache.find(model, text).tokens
        if new >= (1 if model.has_encoder else max(MIN_TOKENS, _MIN_NEW_SHARE * len(text))):
            rows = np.full(model.backend.replicas, row, np.int32)  # A copy for each replica.
            count = _entry_slots(len(text))
            entry = self.programs.run(slots.leading_slots, _reusable(cache), rows, count=count)
            self._prefix_cache.add(model, text, entry)

    def forget_all(self) -> None:
        self._prefix_cache.clear()

    def _read_alone(self, model: LoadedModel, text: list[int]) -> None:
        # A decoder's prefill leaves the last token to the first block.
        prompts = [Prompt(0, text if model.has_encoder else [*text, 0], False)]
        inputs = shapes.to_inputs(prompts, model.backend.replicas, model)
        capacity = inputs.prefix.shape[1] + model.backend.profile.first_capacity
        self.prefill(model, prompts, inputs, capacity)

    def _read(
        self, model: LoadedModel, inputs: Inputs, capacity: int, hits: dict[int, Hit]
    ) -> ModelCache:
        run = self.programs.run
        batch = len(inputs.prefix)
        num_cached = np.zeros(batch, np.int32)
        begin = _begin
        unread = inputs
        num_cached[[*hits]] = [hit.tokens for hit in hits.values()]
        if model.has_encoder:
            unread = inputs._replace(source_length=inputs.source_length - num_cached)
            num_cached = np.zeros(batch, np.int32)
            if hits and not model.backend.profile.skips_unused:
                begin = _begin_empty
        cache = run(begin, model, unread, capacity=capacity)
        for row, hit in hits.items():
            places = np.array([row, *[batch] * (model.backend.replicas - 1)], np.int32)
            filled = run(slots.write_slots, _reusable(cache), hit.cache, places, donate=(0,))
            cache = cache._replace(**filled)
        if inputs.prefix.shape[1] == 1:
            return cache
        start = _start_of_reading(model, inputs, num_cached)
        return run(LoadedModel.read_prefix, model, cache, inputs, start, donate=(1,))


def _start_of_reading(model: LoadedModel, inputs: Inputs, num_cached: Any) -> np.ndarray | None:
    """`num_cached`, or None if long passes over everything beat short ones over the rest."""
    is_long = model.longest_pass(*inputs.prefix.shape) > PREFILL_CHUNK
    unread = (inputs.prefix_length - num_cached).max()
    is_mostly_new = not num_cached.any() or unread > inputs.prefix.shape[1] / _LONG_PASS_GAIN
    return None if is_long and is_mostly_new else num_cached


def _read_by(model: LoadedModel, prompt: Prompt) -> list[int]:
    """The tokens whose reading can be reused."""
    return prompt.tokens if model.has_encoder else [*prompt.tokens, *prompt.forced][:-1]


def _reusable(cache: ModelCache) -> dict[str, PyTree]:
    """The parts of the cache that a prefill fills, and the prefix cache keeps."""
    names: tuple[str, ...] = "self_attention", "hidden", "layer_states"
    if cache.cross_attention:
        names = "cross_attention", "source_length", "encoded"
    return {name: getattr(cache, name) for name in names}


def _shared_with(model: LoadedModel, text: list[int], others: list[list[int]], cached: int) -> int:
    """The longest prefix that is worth reading once for the text and the others, or 0."""
    alike = (other for other in others if other[:MIN_TOKENS] == text[:MIN_TOKENS])
    own = np.array(text)
    common = sorted((reusable_tokens(model, own, np.array(other)) for other in alike), reverse=True)
    least = 1 if model.has_encoder else _MIN_SHARED_TOKENS
    return next((n for count, n in enumerate(common, 1) if (n - cached) * count >= least), 0)


def _entry_slots(tokens: int) -> int:
    return sizing.bucket(tokens, _SMALLEST_ENTRY)


def _begin(model: LoadedModel, inputs: Inputs, *, capacity: int) -> ModelCache:
    return model.begin(inputs, capacity)


def _begin_empty(model: LoadedModel, inputs: Inputs, *, capacity: int) -> ModelCache:
    """`_begin`'s shapes, without running the encoder."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: model.begin(inputs, capacity)))
