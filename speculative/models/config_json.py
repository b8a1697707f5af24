"""Reads a config.json's values, and names any that cannot be used."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

from speculative.formats.hub import Json
from speculative.kernels import Activation, Window

T = TypeVar("T")

_LARGEST = 2**31 - 1
_MOST_LAYERS = 1024

# By transformers' names. Its plain `gelu` is the exact form, and the other three are the tanh form.
_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu_exact",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
    "swish": "silu",
}
_LAYER_TYPES = {"full_attention": False, "sliding_attention": True}


class ConfigJson:
    """Each method raises ValueError with a phrase such as "its num_heads is 'many'".

    A value that is null counts as absent.
    """

    def __init__(self, values: Json) -> None:
        self._given = values
        self._values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def with_defaults(self, defaults: Json) -> "ConfigJson":
        """Fills in absent keys only, since a null turns off an option that is on by default."""
        return ConfigJson(defaults | self._given)

    def section(self, key: str, default: Json | None = None) -> "ConfigJson":
        return ConfigJson(self.get(key, dict, default))

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._values.get(key, default)
        if value is None:
            raise ValueError(f"its config.json lacks {key}")
        if not isinstance(value, kind):
            raise self.invalid(key)
        return value

    def size(
        self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST
    ) -> int:
        if not least <= (value := self.get(key, int, default)) <= most:
            raise ValueError(f"{self.invalid(key)}, not from {least} to {most}")
        return value

    def depth(self, key: str, default: int | None = None) -> int:
        return self.size(key, default, most=_MOST_LAYERS)

    def number(self, key: str, default: float | None = None, above: float = -1) -> float:
        value = self.get(key, object, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf or value <= above:
            raise self.invalid(key)
        return float(value)

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        if (name := self.get(key, str, default)) not in choices:
            supported = ", ".join(choices)
            raise ValueError(f"its {key} is {reprlib.repr(name)}, not one of {supported}")
        return choices[name]

    def activation(self, key: str, default: str) -> Activation:
        return self.choice(key, _ACTIVATIONS, default)

    def rotary_heads(self, usual_size: int | None = None) -> tuple[int, int, int]:
        """The number of query heads, the number of key and value heads, and their size."""
        heads = self.size("num_attention_heads")
        if heads % (key_value_heads := self.size("num_key_value_heads", heads)):
            raise self.invalid("num_key_value_heads")
        if (size := self.size("head_dim", usual_size or self.size("hidden_size") // heads)) % 2:
            raise ValueError(f"its heads have the odd size {size}")
        return heads, key_value_heads, size

    def windows(self, usual: Sequence[bool]) -> tuple[Window | None, ...]:
        """Each layer's causal window. `usual` says which layers have one without `layer_types`."""
        sliding = usual
        if "layer_types" in self:
            kinds = (ConfigJson({"layer_types": kind}) for kind in self.get("layer_types", list))
            sliding = [kind.choice("layer_types", _LAYER_TYPES) for kind in kinds]
        if len(sliding) != len(usual):
            raise ValueError(f"{self.invalid('layer_types')}, not one for each layer")
        return tuple(
            Window(self.size("sliding_window") - 1) if is_sliding else None
            for is_sliding in sliding
        )

    def require(self, **supported: object) -> None:
        """Refuses any other value for options that are implemented one way only."""
        for key, value in supported.items():
            if self._values.get(key, value) != value:
                raise ValueError(f"{self.invalid(key)}, which is not supported")

    def token_ids(self, key: str) -> tuple[int, ...]:
        """Reads a value that is one id, a list of ids, or absent."""
        value = self._values.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(isinstance(token, int) and 0 <= token <= _LARGEST for token in ids):
            raise self.invalid(key)
        return tuple(ids)

    def invalid(self, key: str) -> ValueError:
        return ValueError(f"its {key} is {reprlib.repr(self._values.get(key))}")
