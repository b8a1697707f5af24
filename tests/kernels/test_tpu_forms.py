"""The forms that the XLA kernels take on a TPU: run on a CPU, and lowered for a TPU."""

import re

import jax
import numpy as np
import pytest

import speculative
from speculative.kernels import XlaBackend
from speculative.kernels.xla import operations as xla
from speculative.loading.names import open_checkpoint

ONE = np.ones(1, np.int32)
TOKENS = np.arange(3, 40, dtype=np.int32)[None]


class ForTpu(XlaBackend):
    platform = "tpu"


FOR_TPU = ForTpu()


def inputs_for(model):
    prefix = TOKENS[:, :1] if model.has_encoder else TOKENS[:, :5]
    return speculative.Inputs(TOKENS, 29 * ONE, prefix, prefix.size * ONE)


@pytest.mark.parametrize("name", ["wide", pytest.param("llama", marks=pytest.mark.slow)])
@pytest.mark.parametrize("nodes", [0, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_they_give_the_usual_tokens_and_probabilities(folders, monkeypatch, name, nodes):
    def decode(backend):
        def run(model):
            drafter = speculative.ModelDrafter(model.quantize(8)) if nodes else None
            options = {"temperature": 1.0, "logprobs": True, "draft_nodes": nodes, "gamma": 2}
            inputs = inputs_for(model)
            return speculative.decode(
                model, drafter, inputs, max_new_tokens=20, eos=None, **options
            )

        return jax.jit(run)(open_checkpoint(getattr(folders, name)).load(backend))

    usual = decode(XlaBackend())
    monkeypatch.setattr(xla, "_on_tpu", lambda special, usual, *operands: special(*operands))
    special = decode(FOR_TPU)
    np.testing.assert_array_equal(special.tokens, usual.tokens)
    np.testing.assert_allclose(special.logprobs, usual.logprobs, atol=1e-3)


def lowered(function, model, platform):
    return jax.jit(function).trace(model).lower(lowering_platforms=(platform,)).as_text()


def test_prefill_neither_scatters_nor_gathers_over_pairs_of_positions(folders):
    model = open_checkpoint(folders.wide).abstract(FOR_TPU)

    def moves(platform):
        text = lowered(lambda model: model.prefill(inputs_for(model), 16), model, platform)
        return re.findall(r"stablehlo.scatter|stablehlo.gather.*-> tensor<\S*37x37", text)

    assert moves("cpu") and not moves("tpu")


def test_a_plain_step_has_no_product_of_one_row(folders):
    model = open_checkpoint(folders.wide).abstract(FOR_TPU)

    def step(model):
        return model.score(model.prefill(inputs_for(model), 16), TOKENS[:, :1], 0 * ONE, ONE)

    def lone_rows(platform):
        return re.findall(r"dot_general.*: \(tensor<1x\d+xf32>", lowered(step, model, platform))

    assert lone_rows("cpu") and not lone_rows("tpu")
