"""Compares greedy tokens across γ, batch sizes and kernels with default plain decoding.

A difference is printed with the gap between the target's two best logits where it began.
"""

import argparse
import itertools
import sys

import jax.numpy as jnp
import numpy as np

import speculative
from bench import samples


def margin(generator: speculative.Generator, text: str, shared: list[int]) -> float:
    """How far apart the two best logits are after the output `shared`."""
    target = generator.target
    inputs = generator.to_inputs([text], max_input_tokens=samples.INPUT_TOKENS)
    state = target.prefill(inputs, inputs.prefix.shape[1] + len(shared))
    position = inputs.prefix_length - 1
    block = jnp.array([[inputs.prefix[0, position[0]], *shared]])
    logits, _ = target.score(state, block, position, jnp.array([block.size]), last_only=True)
    second, best = np.sort(logits[0, 0])[-2:]
    return float(best - second)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    samples.add_arguments(parser, sentences=100, articles=10)
    parser.add_argument("--draft", default="google-t5/t5-small")
    parser.add_argument("--kernels", nargs="+", default=["native", "xla"])
    parser.add_argument("--dtype", help="its rounding depends on the kernels, so name only one")
    parser.add_argument("--draft_nodes", type=int, default=0)
    parser.add_argument("--gammas", nargs="+", type=int, default=[1, 4, 7])
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--num_beams", type=int, default=1, help="compares all beams and scores")
    arguments = parser.parse_args()
    lengths = {"max_input_tokens": samples.INPUT_TOKENS, "max_new_tokens": 256}
    search = lengths | {"num_beams": arguments.num_beams}
    tasks = samples.by_task(arguments)

    dtype = arguments.dtype
    own_kernels = arguments.kernels[0] if arguments.dtype else "auto"
    plain = speculative.load(arguments.target, "none", kernels=own_kernels, dtype=dtype)
    references = {task: plain.generate(texts, **search) for task, texts in tasks.items()}
    differences = 0
    for kernels in arguments.kernels:
        generator = speculative.load(
            arguments.target, arguments.draft, kernels=kernels, dtype=dtype
        )
        generator.prefix_cache_bytes = 0  # Each batch size must read the inputs itself.
        settings = itertools.product(arguments.batch_sizes, tasks, arguments.gammas)
        for batch_size, task, gamma in settings:
            texts = tasks[task]
            drafting = {"gamma": gamma, "draft_nodes": arguments.draft_nodes if gamma else 0}
            results = generator.generate(texts, batch_size=batch_size, **drafting, **search)
            differing = [
                (i, ours.tokens, theirs.tokens)
                for i, (ours, theirs) in enumerate(zip(results, references[task], strict=True))
                if (ours.tokens, ours.beams) != (theirs.tokens, theirs.beams)
            ]
            equal = f"{len(texts) - len(differing)} of {len(texts)} equal"
            print(f"{kernels} {task} batch {batch_size} γ {gamma}: {equal}", flush=True)
            for i, ours, theirs in differing if arguments.num_beams == 1 else ():
                at = next(t for t, token in enumerate(ours) if token != theirs[t])
                gap = margin(plain, texts[i], ours[:at])
                print(f"  input {i + 1} differs at token {at + 1}, where the margin is {gap:.2e}")
            differences += len(differing)
        del generator
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
