import functools
import types

import numpy as np
import pytest

from speculative.decoding.snapshots import snapshot


class Slotted:
    __slots__ = ("size",)


@pytest.mark.parametrize(
    "change",
    [
        "scale = 2.0",
        "listed.append(3)",
        "table[1] = 5",
        "named['b'] = named.pop('a')",
        "settings.depth = 2",
        "Own.shared = 1",
        "own.size = 2",
        "slotted.size = 2",
        "module.limit = 2",
        "bound.keywords['key'] = 2",
        "helper.__defaults__ = (2,)",
        "enclosing.__closure__[0].cell_contents = 2",
    ],
)
def test_whatever_a_function_reads_is_in_its_snapshot(change):
    module = types.ModuleType("users_module")
    scope = {"__name__": "users", "np": np, "types": types, "functools": functools}
    scope |= {"module": module, "slotted": Slotted()}
    exec(
        """
class Own: shared = 0
def helper(default=1): pass
scale, listed, table, named, own = 1.0, [], np.zeros(3), {"a": 1}, Own()
settings, bound = types.SimpleNamespace(depth=1), functools.partial(helper, key=1)
enclosing, own.size, slotted.size, module.limit = (lambda x: lambda: x)(1), 1, 1, 1
def processor():
    return scale, listed, table, named, settings, own, slotted, bound, lambda: (enclosing, module.limit)
""",  # noqa: E501
        scope,
    )
    before = snapshot(scope["processor"])
    exec("unrelated = 1", scope)
    assert snapshot(scope["processor"]) == before
    exec(change, scope)
    assert snapshot(scope["processor"]) != before
