"""Times `update_params` against saving the same weights and loading them, in alternating rounds.

python scripts/bench_updates.py [--target google/flan-t5-base] [--draft self] [--rounds 5]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import speculative


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="google/flan-t5-base")
    parser.add_argument("--draft", default="self")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    generator = speculative.load(arguments.target, arguments.draft, kernels=arguments.kernels)
    # Trained weights need all their bits, whatever the checkpoint's were.
    params = jax.block_until_ready({name: 1.001 * each for name, each in generator.params.items()})
    files = generator.source.checkpoint.transformers_files()
    seconds: dict[str, list[float]] = {"update": [], "save": [], "load": []}
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            times = [time.perf_counter()]
            generator.update_params(params)
            jax.block_until_ready((generator.target, generator.drafter))
            times.append(time.perf_counter())
            safetensors.numpy.save_file(jax.device_get(params), Path(folder, "model.safetensors"))
            times.append(time.perf_counter())
            loaded = speculative.load(folder, arguments.draft, kernels=arguments.kernels)
            jax.block_until_ready((loaded.target, loaded.drafter))
            times.append(time.perf_counter())
            del loaded
        for samples, taken in zip(seconds.values(), np.diff(times), strict=True):
            samples.append(taken)
    for name, samples in seconds.items():
        print(f"{name}: {' '.join(f'{each:.3f}' for each in samples)} s")
    update, save, load = map(statistics.median, seconds.values())
    print(f"An update takes {update / (save + load):.2f} of the time of saving and loading.")


if __name__ == "__main__":
    main()
