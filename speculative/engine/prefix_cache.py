"""An LRU cache of prompts' KV states, so that a repeated prefix is prefilled only once."""

import dataclasses
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from speculative.models.model import LoadedModel, device_bytes

MAX_ENTRIES = 128  # A lookup compares the prompt with every entry.
MIN_TOKENS = 8  # A shorter prefix is read as fast as it is copied.

_identities: weakref.WeakKeyDictionary[LoadedModel, Hashable] = weakref.WeakKeyDictionary()


class _WeakWeights:
    """Tells when any of a model's arrays is gone, after which another may take over its id.

    A call that ends after an update would otherwise keep the old weights in memory.
    """

    def __init__(self, model: LoadedModel) -> None:
        self.gone: list[weakref.ref] = []
        self._references = [weakref.ref(a, self.gone.append) for a in jax.tree.leaves(model.params)]


@dataclasses.dataclass(eq=False)
class _Entry:
    weights: _WeakWeights
    identity: Hashable
    tokens: np.ndarray
    cache: PyTree
    bytes: int


class Hit(NamedTuple):
    tokens: int = 0
    cache: PyTree = None


class PrefixCache:
    """Evicts the least recently used entries. It may be used from several threads.

    A decoder-only model's entry serves any prefix of its tokens. An encoder's serves only the
    whole of them, since each position has seen all the others.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._entries: list[_Entry] = []  # The least recently used first.

    @property
    def max_bytes(self) -> int:
        """The limit on each device."""
        return self._max_bytes

    @max_bytes.setter
    def max_bytes(self, limit: int) -> None:
        with self._lock:
            self._max_bytes = limit
            self._evict()

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self._entries)

    def find(self, model: LoadedModel, tokens: Sequence[int]) -> Hit:
        """The entry that holds the most of these tokens."""
        wanted = np.array(tokens)
        with self._lock:
            entries = self._entries_of(model)
            matches = [reusable_tokens(model, entry.tokens, wanted) for entry in entries]
            if not any(matches):
                return Hit()
            best = entries[int(np.argmax(matches))]
            self._entries.remove(best)
            self._entries.append(best)
            return Hit(max(matches), best.cache)

    def add(self, model: LoadedModel, tokens: Sequence[int], cache: PyTree) -> None:
        """Adds an entry, and drops the entries that are prefixes of it."""
        new = _Entry(
            _WeakWeights(model), _identity(model), np.array(tokens), cache, device_bytes(cache)
        )
        if new.bytes > self._max_bytes:
            return
        with self._lock:
            for entry in self._entries_of(model):
                if reusable_tokens(model, entry.tokens, new.tokens) == len(entry.tokens):
                    self._entries.remove(entry)
            self._entries.append(new)
            self._evict()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _entries_of(self, model: LoadedModel) -> list[_Entry]:
        identity = _identity(model)
        self._entries = [entry for entry in self._entries if not entry.weights.gone]
        return [entry for entry in self._entries if entry.identity == identity]

    def _evict(self) -> None:
        while len(self._entries) > MAX_ENTRIES or self.bytes > self._max_bytes:
            del self._entries[0]


def reusable_tokens(model: LoadedModel, read: np.ndarray, wanted: np.ndarray) -> int:
    """How many of the `wanted` tokens a model need not read, if it has `read` the others."""
    if model.has_encoder:
        return len(wanted) * np.array_equal(read, wanted)
    length = min(len(read), len(wanted))
    if length < MIN_TOKENS:
        return 0
    differs = read[:length] != wanted[:length]
    common = first if differs[first := int(differs.argmax())] else length
    return common if common >= MIN_TOKENS else 0


def _identity(model: LoadedModel) -> Hashable:
    """Every array counts, since a draft may share all but one with its target.

    The model's own id would not do: JAX rebuilds that object whenever it maps over it.
    """
    if model not in _identities:
        arrays = np.fromiter(map(id, jax.tree.leaves(model.params)), np.uintp)
        states = model.keeps_states, model.kept_layers
        _identities[model] = arrays.tobytes(), states, model.config  # Bytes are quick to compare.
    return _identities[model]
