"""Run with 8 CPU devices: decodes on each mesh, and prints what it saw."""

import json
import sys

import jax

import speculative
from speculative.formats.safetensors_file import MappedTensor as Tensor
from speculative.options import Options
from tests import tiny

target, draft, options, *meshes = sys.argv[1:]
sizes, read = {}, Tensor.read


def recording(tensor, *arguments):
    part = read(tensor, *arguments)
    sizes[tensor.name] = part.size
    return part


Tensor.read = recording
for parts in meshes:
    generator = speculative.load(target, draft, model_parallel=int(parts))
    results = generator.generate(tiny.TEXTS * 3, **json.loads(options))
    settings = Options(**json.loads(options) | {"batch_size": 8})
    prompts = generator.prompts(tiny.TEXTS * 3, settings)
    first = generator.first_batch(prompts, settings).start()
    cache = jax.tree.leaves(first.target)[0]
    facts = {
        "tokens": [result.tokens for result in results],
        "cache": cache.sharding.shard_shape(cache.shape)[:2],
        "read": sizes.get("decoder.block.1.layer.0.SelfAttention.q.weight"),
    }
    print(json.dumps(facts))
