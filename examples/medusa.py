"""Medusa-style heads, the paper's non-autoregressive draft, fitted to a T5's own output.

Each head guesses one of the next tokens from the target's last hidden state and its latest token,
so a whole draft costs one small layer. It needs optax.

    python examples/medusa.py sentences.txt
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

import speculative

HEADS, WIDTH = 3, 512
LONGEST, BATCH = 64, 128


class Heads(nn.Module):
    @nn.compact
    def __call__(self, hidden: jax.Array, latest: jax.Array) -> jax.Array:
        """Guesses the target's next hidden states, [batch, HEADS, embed], for its output head."""
        x = nn.Dense(WIDTH)(jnp.hstack([nn.LayerNorm()(hidden), nn.LayerNorm()(latest)]))
        states = nn.DenseGeneral((HEADS, hidden.shape[-1]))(nn.gelu(x))
        return states * hidden.std(-1)[:, None, None]


class Medusa(struct.PyTreeNode):
    params: dict

    needs_states = True

    def init(self, inputs: speculative.Inputs, capacity: int) -> None:
        return None

    def propose(
        self, state: None, context: speculative.Context
    ) -> tuple[speculative.Proposal, None]:
        rows = jnp.arange(len(context.length))
        # The target has not read its latest token yet, so its state is from the one before.
        hidden = context.hidden_states[rows, context.length - 2]
        latest = context.embed(context.tokens[rows, context.length - 1])
        tokens = context.logits(Heads().apply(self.params, hidden, latest)).argmax(-1)
        return speculative.Proposal(tokens, jnp.where(context.length > 1, HEADS, 0)), None


def examples(generator: speculative.Generator, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each state of the target, with the token that it chose and the next ones."""
    read = jax.jit(lambda target, inputs: target.hidden_states(target.forward(inputs)[1]))
    states = []
    tokens = []
    for first in range(0, len(texts), 64):
        batch = texts[first : first + 64]
        outputs = [result.tokens for result in generator.generate(batch, max_new_tokens=LONGEST)]
        hidden = read(generator.target.keeping_states(), generator.to_inputs(batch, outputs))
        for row, output in zip(np.asarray(hidden), outputs, strict=True):
            states += list(row[: max(0, len(output) - HEADS)])
            tokens += [output[i : i + HEADS + 1] for i in range(len(output) - HEADS)]
    return np.array(states), np.array(tokens)


def fit(target: speculative.Model, states: np.ndarray, tokens: np.ndarray, steps: int) -> Medusa:
    params = Heads().init(jax.random.key(0), states[:1], states[:1])
    optimizer = optax.adamw(optax.linear_schedule(3e-3, 0, steps), weight_decay=0.1)

    def loss(params: dict, target: speculative.Model, hidden: jax.Array, ids: jax.Array) -> float:
        logits = target.logits(Heads().apply(params, hidden, target.embed(ids[:, 0])))
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    @jax.jit
    def update(params: dict, opt_state: optax.OptState, *arguments: object) -> tuple:
        updates, opt_state = optimizer.update(jax.grad(loss)(params, *arguments), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    opt_state = optimizer.init(params)
    for rows in np.random.default_rng(0).integers(len(states), size=(steps, BATCH)):
        params, opt_state = update(params, opt_state, target, states[rows], tokens[rows])
    return Medusa(params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="an input on each line; a tenth is held out")
    parser.add_argument("--target", default="google-t5/t5-small")
    parser.add_argument("--prefix", default="translate English to German: ")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    texts = [arguments.prefix + line for line in arguments.file.read_text("utf-8").splitlines()]
    held_out = texts[::10]
    training = [text for i, text in enumerate(texts) if i % 10]

    generator = speculative.load(arguments.target, draft=None, kernels="xla")  # For gradients.
    medusa = fit(generator.target, *examples(generator, training), arguments.steps)
    drafted = generator.with_draft(medusa).generate(held_out, gamma=HEADS, max_new_tokens=LONGEST)
    plain = generator.generate(held_out, max_new_tokens=LONGEST)
    tokens = sum(len(r.tokens) for r in drafted)
    calls = sum(r.target_calls for r in drafted)
    print(
        "The same tokens as plain decoding:",
        [r.tokens for r in drafted] == [r.tokens for r in plain],
    )
    print(f"Tokens for each call: {tokens / calls:.2f}")


if __name__ == "__main__":
    main()
