"""Makes T5X's own eval.py and infer.py decode speculatively. See docs/tpu.md."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import jax
import numpy as np
from jax.interpreters import pxla
from jaxtyping import Array, PyTree

from speculative.drafters.copy import CopyDraftConfig
from speculative.drafters.registry import draft_configs
from speculative.engine.in_t5x import Counts, Decodes, T5xDecoding
from speculative.errors import Error, require_extra
from speculative.options import Options

require_extra("t5x", "speculative.t5x", "t5x")

from t5x import decoding, models  # noqa: E402

__all__ = ["SpeculativeModel", "draft_metrics"]

_ACTIVATIONS = (("relu",), ("gelu", "linear"))
_SAMPLING = {"temperature", "topk", "topp", "max_decode_steps", "rescale_log_probs"}
_SUPPORTED_ARGUMENTS = {
    decoding.beam_search: {"alpha", "max_decode_len"},
    decoding.temperature_sample: _SAMPLING,
}
_FROM_THE_MODEL = {"inputs", "num_decodes", "eos_id", "decode_rng"}
_UNUSED = {"cache", "cache_offset", "tokens_to_logits"}


class SpeculativeModel(models.EncoderDecoderModel):
    """A configured `EncoderDecoderModel` with its decoding replaced.

    Its `decode_fn` and that function's settings still say what is decoded. `draft` and `gamma` are
    as for `speculative.load` and `generate`; the draft becomes a constant of T5X's program.
    """

    def __init__(
        self,
        model: models.EncoderDecoderModel,
        draft: Any,
        gamma: int | str = "auto",
        draft_beams: int | None = None,
        verifier: str | None = None,
    ) -> None:
        self.__dict__.update(vars(model))
        self.FEATURE_CONVERTER_CLS = model.FEATURE_CONVERTER_CLS
        self._model = model
        self._options = Options(gamma=gamma, draft_beams=draft_beams, verifier=verifier)
        self._drafts = draft_configs(draft, target=None)
        activations = tuple(model.module.config.mlp_activations)
        if activations not in _ACTIVATIONS:
            raise Error(f"mlp_activations is {activations}; use T5's own, one of {_ACTIVATIONS}.")
        _settings(model.decode_fn, {})  # An unsupported config fails before the weights load.

    def predict_batch_with_aux(
        self,
        params: PyTree,
        batch: Mapping[str, Array],
        rng: Array | None = None,
        decoder_params: Mapping[str, Any] | None = None,
        return_all_decodes: bool | None = None,
        num_decodes: int | None = None,
        prompt_with_targets: bool = False,
    ) -> tuple[Array, Mapping[str, Array]]:
        """The auxiliary values are T5X's `scores`, and the fields of `Counts` in the same shape.

        T5X's own method runs, so gin's bindings for it hold. XLA drops its unused encoder.
        """
        model = copy.copy(self._model)
        bound = {}
        with contextlib.suppress(ValueError):
            bound = gin.get_bindings(type(model).predict_batch_with_aux)
        is_prompted = prompt_with_targets or bound.get("prompt_with_targets", False)
        counts: dict[str, Array] = {}

        def decode(**given: Any) -> tuple[Array, Array]:
            decodes = self._decode(params, batch["encoder_input_tokens"], is_prompted, **given)
            counts.update(decodes.counts._asdict())  # T5X takes only two values from `decode_fn`.
            return decodes.tokens, decodes.scores

        model._decode_fn = decode  # T5X has no setter.  # noqa: SLF001
        given = {"return_all_decodes": return_all_decodes, "num_decodes": num_decodes}
        given["prompt_with_targets"] = is_prompted
        given["decoder_params"] = decoder_params and dict(decoder_params)  # type: ignore[assignment]
        given = {name: value for name, value in given.items() if value is not None}
        tokens, aux = model.predict_batch_with_aux(params, batch, rng, **given)
        if tokens.ndim == 2:  # Only the best decode, which is the last.
            counts = {name: count[:, -1] for name, count in counts.items()}
        return tokens, {**aux, **counts}

    def _decode(self, params: PyTree, source: Array, is_prompted: bool, **given: Any) -> Decodes:
        """Decodes as `decode_fn` would with the arguments `given`."""
        function, settings = _settings(self._model.decode_fn, given)
        dtype = jax.numpy.dtype(self.module.config.dtype).name
        drafts = [CopyDraftConfig()] if self._drafts is None else self._drafts
        replicas = pxla.thread_resources.env.physical_mesh.shape.get("data", 1)
        decoder = T5xDecoding(
            params, dtype, settings["eos_id"], drafts, self._drafts is None, replicas
        )
        length = settings["inputs"].shape[1]
        count = settings["num_decodes"]
        prefix = settings["inputs"] if is_prompted else settings["inputs"][:, :1]
        if function is decoding.beam_search:
            options = dataclasses.replace(
                self._options, num_beams=count, length_penalty=settings["alpha"]
            )
            return decoder.beam_search(
                source, prefix, settings["max_decode_len"] or length, options
            )

        greedy = settings["temperature"] <= decoding.MIN_TEMPERATURE or settings["topk"] == 1
        options = dataclasses.replace(
            self._options,
            temperature=0 if greedy else settings["temperature"],
            top_k=settings["topk"],
            top_p=settings["topp"] or None,
            max_new_tokens=min(length, settings["max_decode_steps"] or length),
            num_return_sequences=1 if greedy else count,
        )
        seed = 0 if settings["decode_rng"] is None else jax.random.bits(settings["decode_rng"])
        decodes = decoder.sample(
            source, prefix, length, options, seed, settings["rescale_log_probs"]
        )
        return jax.tree.map(lambda array: array.repeat(count // options.samples, 1), decodes)


def draft_metrics(
    targets: Sequence[Any], predictions: Sequence[Any], aux_values: Mapping[str, Any]
) -> dict[str, float]:
    """For a seqio Task's `metric_fns`. A model that is not a `SpeculativeModel` has no figures."""
    if not aux_values.keys() >= set(Counts._fields):
        return {}
    generated, calls, drafted, accepted = (int(np.sum(aux_values[f])) for f in Counts._fields)
    return {
        "tokens_per_call": generated / max(1, calls),
        "accepted_per_drafted": accepted / max(1, drafted),
    }


def _settings(decode_fn: Any, given: dict[str, Any]) -> tuple[Callable, dict[str, Any]]:
    """Which of T5X's functions this is, and the arguments that it would have been called with."""
    while isinstance(decode_fn, functools.partial):
        decode_fn, given = decode_fn.func, decode_fn.keywords | given
    function = inspect.unwrap(decode_fn)
    if function not in _SUPPORTED_ARGUMENTS:
        raise Error(f"decode_fn is {decode_fn}; use T5X's beam_search or temperature_sample.")
    if function is not decode_fn:
        try:
            given = gin.get_bindings(decode_fn) | given
        except ValueError as error:
            raise Error("decode_fn has a gin scope or a wrapper; bind it without one.") from error
    defaults = {name: p.default for name, p in inspect.signature(function).parameters.items()}
    for name in given.keys() - _SUPPORTED_ARGUMENTS[function] - _FROM_THE_MODEL - _UNUSED:
        if name not in defaults or given[name] != defaults[name]:
            raise Error(f"{function.__name__}.{name} is not supported; leave it out.")
    return function, defaults | given
