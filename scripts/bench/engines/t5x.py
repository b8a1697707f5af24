"""T5X's own network and `temperature_sample`, in float32, with the padding that we give XLA."""

import functools
import os
import types
from typing import Any

# TensorFlow and its libraries probe cloud addresses unless told not to.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import jax
import numpy as np
from flax import traverse_util
from t5x import decoding, models
from t5x.examples.t5 import network

from bench.engines import EOS, Engine, Rows, through_eos, timed
from speculative.engine.sizing import bucket
from speculative.loading.names import open_checkpoint

_USUAL_LENGTH = 128  # T5X's cost grows with its buffer, so it gets the full one only if needed.


class Runner(Engine):
    packages = ("jax", "flax")

    def __init__(self, target: str) -> None:
        jax.config.update("jax_compilation_cache_dir", f"{os.environ['BENCHMARK_CACHE']}/t5x")
        c: Any
        c, tensors = open_checkpoint(target).weights
        if c.scale_output:
            del tensors["decoder/logits_dense/kernel"]
        params = {name: jax.device_put(t.read().astype("float32")) for name, t in tensors.items()}
        self._params = traverse_util.unflatten_dict(params, sep="/")
        config = network.T5Config(
            vocab_size=c.vocab_size, dtype="float32", emb_dim=c.embed, num_heads=c.heads,
            num_encoder_layers=c.encoder_layers, num_decoder_layers=c.decoder_layers,
            head_dim=c.head_size, mlp_dim=c.mlp, dropout_rate=0.0,
            logits_via_embedding=c.scale_output,
            mlp_activations=("relu",) if c.activation == "relu" else ("gelu", "linear"),
        )  # fmt: skip
        vocabulary = types.SimpleNamespace(eos_id=EOS)
        greedy = functools.partial(decoding.temperature_sample, temperature=0.0, topk=0)
        model = models.EncoderDecoderModel(
            network.Transformer(config), vocabulary, vocabulary, None, decode_fn=greedy
        )
        self._predict = jax.jit(model.predict_batch)
        self._programs: dict[tuple[int, int], Any] = {}

    def _prepare(self, ids: list[int], limit: int) -> functools.partial:
        width = bucket(len(ids), 32)
        batch = {
            "encoder_input_tokens": np.array([ids + [0] * (width - len(ids))], np.int32),
            "decoder_input_tokens": np.zeros((1, limit), np.int32),
        }
        if (width, limit) not in self._programs:
            self._programs[width, limit] = self._predict.lower(self._params, batch).compile()
        return functools.partial(self._programs[width, limit], self._params, batch)

    def warm_up(self, inputs: Rows, limit: int) -> None:
        for ids in inputs:
            self._prepare(ids, limit)

    def generate(self, inputs: Rows, limit: int) -> Rows:
        return [through_eos(self._prepare(ids, limit)()[0].tolist()) for ids in inputs]

    def decode(self, inputs: Rows, limit: int, warm: bool = True, **options: Any) -> dict[str, Any]:
        for length in (_USUAL_LENGTH, limit):
            self.warm_up(inputs, length)
            outputs, seconds = timed(functools.partial(self.generate, inputs, length))
            if all(tokens[-1] == EOS for tokens in outputs):
                break
        return {"outputs": outputs, "seconds": seconds}
