"""Maps the parameters of T5X's `t5` and `scalable_t5` networks to a `T5Config` and its table."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from speculative.kernels import Activation
from speculative.models import parameters
from speculative.models.config_json import ConfigJson
from speculative.models.parameters import EMBEDDING, OUTPUT
from speculative.models.t5 import POSITION_BIAS, UL2, T5Config

View: TypeAlias = Any  # An array or a TensorStore. Both have `shape`, `T` and indexing.

_SCANNED = re.compile(r"(encoder|decoder)/\1/(.+)")
# How T5X's own networks and Flaxformer's name the MLP's activations in gin.
ACTIVATION_BINDINGS = ("T5Config.mlp_activations", "MlpBlock.activations")
DISTANCE_BINDING = "RelativePositionBiases.max_distance"  # Flaxformer's. T5X's networks fix it.
_T5X_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu", "gelu": "gelu", "silu": "silu", "swish": "silu",
}  # fmt: skip


def from_t5x(
    stored: Mapping[str, View], mlp_activations: object = None
) -> tuple[T5Config, dict[str, View]]:
    """The architecture that these arrays imply, and a view of them for each parameter.

    Without T5X's `mlp_activations`, the activation is UL2's for UL2's shapes, and otherwise T5's
    default. A view from `scalable_t5` still has separate axes for the heads and for the head size.
    Raises ValueError for a tree that is not a whole T5.
    """
    views = {}
    for name, array in stored.items():
        if (match := _SCANNED.fullmatch(name)) and array.ndim > 1:  # Layers are on axis 1.
            for layer in range(array.shape[1]):
                views[f"{match[1]}/layers_{layer}/{match[2]}"] = array[:, layer]
        else:
            views[name] = array
    try:
        config = _infer_config(views)
        views.setdefault(OUTPUT, views[EMBEDDING].T)
        # UL2's last norm has no scale.
        views.setdefault("decoder/decoder_norm/scale", np.ones(config.embed, np.float32))
        for name, parameter in config.parameters.items():
            if views[name].shape not in (parameter.shape, _with_heads(parameter, config)):
                raise ValueError(f"{name} has the shape {views[name].shape}, not {parameter.shape}")
    except KeyError as error:
        raise ValueError(f"it lacks the parameter {error.args[0]}") from error
    if extra := views.keys() - config.parameters.keys():
        raise ValueError(f"T5 has no parameter {min(extra)}")
    return dataclasses.replace(config, activation=_t5x_activation(config, mlp_activations)), views


def with_max_distance(config: T5Config, distance: object) -> T5Config:
    """The shapes do not show how far relative positions are told apart. None leaves T5's."""
    settings = ConfigJson({"max_distance": distance})
    distance = settings.size("max_distance", config.max_distance, config.buckets // 2 + 1, 2**20)
    return dataclasses.replace(config, max_distance=distance)


def _with_heads(parameter: parameters.Parameter, config: T5Config) -> tuple[int, ...]:
    heads = config.heads, config.head_size
    axes = zip(parameter.axes, parameter.shape, strict=True)
    return tuple(n for axis, size in axes for n in (heads if axis == "joined_kv" else [size]))


def _infer_config(views: Mapping[str, View]) -> T5Config:
    def depth(stack: str) -> int:
        return len({name.split("/")[1] for name in views if name.startswith(f"{stack}/layers_")})

    vocab_size, embed = views[EMBEDDING].shape
    in_each_layer = f"encoder/layers_0/{POSITION_BIAS}" in views
    heads, buckets = views[f"encoder/{'layers_0/' if in_each_layer else ''}{POSITION_BIAS}"].shape
    gated = "encoder/layers_0/mlp/wi/kernel" not in views
    tied = OUTPUT not in views
    return T5Config(
        vocab_size=vocab_size,
        embed=embed,
        heads=heads,
        key_value_heads=heads,
        head_size=views["encoder/layers_0/attention/query/kernel"].size // (embed * heads),
        mlp=views["encoder/layers_0/mlp/wo/kernel"].shape[0],
        encoder_layers=depth("encoder"),
        decoder_layers=max(1, depth("decoder")),
        activation="gelu" if gated else "relu",
        gated=gated,
        tied=tied,
        scale_output=tied,
        buckets=buckets,
        positions_in_each_layer=in_each_layer,
    )


def _t5x_activation(config: T5Config, names: object) -> Activation:
    if names is None:
        is_ul2 = dataclasses.replace(config, activation=UL2.activation) == UL2
        return UL2.activation if is_ul2 else config.activation
    rest = ["linear"] if config.gated else []
    for name, activation in _T5X_ACTIVATIONS.items():
        if isinstance(names, list | tuple) and list(names) == [name, *rest]:
            return activation
    raise ValueError(f"its mlp_activations is {names!r}, which is not supported")
