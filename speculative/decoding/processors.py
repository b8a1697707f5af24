"""Logits processors: pure functions of the history and the logits, with transformers' meanings.

They run before temperature and truncation, on the target's logits and on the draft's. The
built-in ones are pytrees, so that a new value needs no new program.
"""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from speculative.decoding import rows

Logits: TypeAlias = Float[Array, "batch vocab"]


class History(NamedTuple):
    """What the decoder has read when it gives the logits of the next token."""

    # The prefix, then the output. Slots from `length` on hold junk.
    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    start: Int[Array, " batch"]  # Where the output begins.
    end: Int[Array, " batch"]  # The length at which the row will be stopped.

    def last(self, count: int) -> Int[Array, "batch count"]:
        """The latest tokens, with −1 in front of a history that is shorter."""
        slots = self.length[:, None] - count + jnp.arange(count)
        return jnp.where(slots >= 0, rows.take(self.tokens, slots), -1)

    def extended(self, tokens: Int[Array, "batch n"], count: Array | int) -> Self:
        """The history with the first `count` of those tokens added."""
        written = rows.write(self.tokens, self.length, tokens, count)
        return self._replace(tokens=written, length=self.length + count)


Processor: TypeAlias = Callable[[History, Logits], Logits]


def ban(logits: Logits, tokens: Int[Array, "#batch n"], where: Bool[Array, "batch #n"]) -> Logits:
    columns = jnp.where(where, tokens, logits.shape[1])
    return logits.at[jnp.arange(len(logits))[:, None], columns].set(-jnp.inf, mode="drop")


class RepetitionPenalty(struct.PyTreeNode):
    """Divides a seen token's positive logit and multiplies a negative one, once."""

    penalty: Float[Array, ""]

    def __call__(self, history: History, logits: Logits) -> Logits:
        seen = rows.take(logits, history.tokens)
        lowered = jnp.where(seen < 0, seen * self.penalty, seen / self.penalty)
        in_use = rows.first(history.length, history.tokens.shape[1])
        columns = jnp.where(in_use, history.tokens, logits.shape[1])
        return logits.at[jnp.arange(len(logits))[:, None], columns].set(lowered, mode="drop")


class NoRepeatNgram(struct.PyTreeNode):
    size: int = struct.field(pytree_node=False)

    def __call__(self, history: History, logits: Logits) -> Logits:
        """Bans each token that has already followed the last `size` − 1."""
        tokens = history.tokens
        context = self.size - 1
        slots = jnp.arange(tokens.shape[1])
        latest = history.last(context)
        repeats = (slots >= context) & (slots < history.length[:, None])
        for i in range(context):
            repeats &= jnp.roll(tokens, context - i, axis=1) == latest[:, i, None]
        return ban(logits, tokens, repeats)


class BannedSequences(struct.PyTreeNode):
    """Bans the last token of each sequence wherever the others have just been read."""

    sequences: Int[Array, "n longest"]  # They are padded on the left with −1.

    def __call__(self, history: History, logits: Logits) -> Logits:
        beginnings = self.sequences[:, :-1]
        lasts = self.sequences[:, -1]
        matches = (history.last(beginnings.shape[1])[:, None] == beginnings) | (beginnings < 0)
        return ban(logits, lasts[None], matches.all(-1))


class MinLength(struct.PyTreeNode):
    new_tokens: Int[Array, ""]
    all_tokens: Int[Array, ""]  # This minimum counts the prefix too.
    stop_tokens: Int[Array, " n"]

    def __call__(self, history: History, logits: Logits) -> Logits:
        too_short = history.length < jnp.maximum(history.start + self.new_tokens, self.all_tokens)
        return ban(logits, self.stop_tokens[None], too_short[:, None])


class Renormalize(struct.PyTreeNode):
    """Turns the other processors' result back into log-probabilities."""

    def __call__(self, history: History, logits: Logits) -> Logits:
        return jnp.where(jnp.isneginf(logits), logits, jax.nn.log_softmax(logits))


class ForcedToken(struct.PyTreeNode):
    """A checkpoint's `forced_bos_token_id`, or its `forced_eos_token_id`."""

    token: Int[Array, ""]
    at_limit: bool = struct.field(pytree_node=False)  # If not, it follows the start token.

    def __call__(self, history: History, logits: Logits) -> Logits:
        is_due = history.length == (history.end - 1 if self.at_limit else 1)
        forced = jnp.where(jnp.arange(logits.shape[1]) == self.token, 0.0, -jnp.inf)
        return jnp.where(is_due[:, None], forced, logits)
