"""Which tests run when JAX's default device is an accelerator, and under what defaults.

The others assume a CPU: its native kernels, its shapes or its timings. `--as-accelerator` gives a
CPU the same selection and defaults, with a GPU's shapes and first guesses.
"""

import contextlib
import os
from unittest import mock

import pytest

from speculative.hardware import gpus, profiles
from speculative.kernels import XlaBackend, backend, registry
from tests import tiny

OWN_DEFAULTS = "tests/cuda/"  # These choose their kernels and their dtype themselves.
ANY_DEVICE = (
    OWN_DEFAULTS,
    "tests/engine/test_long_prompts.py",
    "tests/engine/test_prefix_cache.py",
    "tests/models/test_families.py",
    "tests/test_controls.py",
    "tests/test_generator.py",
    "tests/test_library.py",
)


def skip_if_for_cpu(item):
    if item.get_closest_marker("cpu") or not item.nodeid.startswith(ANY_DEVICE):
        pytest.skip("it assumes a CPU; run it with JAX_PLATFORMS=cpu")


@contextlib.contextmanager
def in_float32_on_xla(is_simulated):
    """The expected tokens and logits are float32's. A test that names the native kernels skips."""
    require_suitable = registry._require_suitable

    def skip_native(name, device, dtype):
        if name == "native":
            pytest.skip("it needs the native kernels; run it with JAX_PLATFORMS=cpu")
        require_suitable(name, device, dtype)

    with contextlib.ExitStack() as patches:
        for module in (registry, backend):
            patches.enter_context(mock.patch.object(module, "default_dtype", lambda *_: "float32"))
        patches.enter_context(
            mock.patch.multiple(registry, _best_for=lambda *_: "xla", _require_suitable=skip_native)
        )
        patches.enter_context(mock.patch.object(tiny, "USUAL_KERNELS", "xla"))
        # Another process would not have these defaults, nor find the device free.
        patches.enter_context(mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"))
        if is_simulated:
            card = profiles.gpu(gpus.CARDS["h100"].kind)
            patches.enter_context(
                mock.patch.multiple(XlaBackend, profile=card, long_pass_bytes=4e9)
            )
        yield
