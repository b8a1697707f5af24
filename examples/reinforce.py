"""Reinforcement learning with optax: Flan-T5-small learns to write without the letter e.

Each step samples a few outputs for each prompt, moves the weights towards the better ones, and
hands them to the generator. `self` is made again from them, so the target goes on accepting its
drafts. It accepts ever fewer from a fixed draft, even from a copy of its own first weights.

    python examples/reinforce.py
"""

import argparse
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

import speculative

PROMPTS = [f"Write a sentence about {topic}." for topic in ("a dog", "a city", "music", "rain")]
SAMPLES = 6  # For each prompt.
LENGTH = 15  # Every output has this length, so that the gradient is compiled once.
ROLLOUT = {
    "temperature": 1.0,
    "num_return_sequences": SAMPLES,
    "min_new_tokens": LENGTH,
    "max_new_tokens": LENGTH,
    "logprobs": "sampled",
    "gamma": 3,
}


def reward(text: str) -> float:
    """The number of distinct words without an e, divided by the number of tokens."""
    words = re.findall(r"[a-z]+", text.lower())
    return len({word for word in words if "e" not in word}) / LENGTH


def acceptance(results: list[speculative.Result]) -> float:
    return sum(result.accepted for result in results) / sum(result.drafted for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="google/flan-t5-small")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    arguments = parser.parse_args()

    generator = speculative.load(arguments.target, draft="self")
    first = generator.target
    with_fixed_draft = generator.with_draft(speculative.ModelDrafter(first))
    params = speculative.load(arguments.target, None, kernels="xla").target.trainable_params()
    optimizer = optax.adam(arguments.learning_rate)
    opt_state = optimizer.init(params)

    def loss(
        params: dict, inputs: speculative.Inputs, sampled: jax.Array, advantages: jax.Array
    ) -> jax.Array:
        logits, _ = first.with_params(params).forward(inputs)
        tokens = inputs.prefix[:, 1 : LENGTH + 1]
        logprobs = -optax.softmax_cross_entropy_with_integer_labels(logits[:, :LENGTH], tokens)
        # Importance weights, since the rollouts were drawn with the end of the text banned.
        return -(jnp.exp(logprobs - sampled) * advantages[:, None]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(params: dict, opt_state: optax.OptState, *batch: object) -> tuple:
        updates, opt_state = optimizer.update(jax.grad(loss)(params, *batch), opt_state)
        return optax.apply_updates(params, updates), opt_state

    print("step  reward  accepted: self  fixed  a sample")
    for step in range(arguments.steps + 1):
        results = generator.generate(PROMPTS, **ROLLOUT)
        rewards = np.float32([reward(result.text) for result in results]).reshape(-1, SAMPLES)
        if step % 5 == 0:
            fixed = with_fixed_draft.generate(PROMPTS, seed=results[0].seed, **ROLLOUT)
            print(
                f"{step:4} {rewards.mean():7.2f} {acceptance(results):15.2f} "
                f"{acceptance(fixed):6.2f}  {results[0].text!r}",
                flush=True,
            )
        if step == arguments.steps:
            break
        advantages = (rewards - rewards.mean(1, keepdims=True)).ravel()
        prompts = [prompt for prompt in PROMPTS for _ in range(SAMPLES)]
        inputs = generator.to_inputs(prompts, [result.tokens for result in results])
        sampled = np.float32([result.logprobs for result in results])
        params, opt_state = train(params, opt_state, inputs, sampled, advantages)
        generator.update_params(params)


if __name__ == "__main__":
    main()
