"""Lets a graph that is about to run connect its groups again (see csrc/xla/pjrt/bare_groups.h).

That happens on a thread of torch_xla, and needs the GIL. But some functions of torch_xla hold the
GIL while they wait for that thread. So while any group is missing, we wait first, without it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch_xla

from ... import _C
from . import graph

_XLAC = torch_xla._XLAC
# The functions that start a graph, and the one that is likely to wait for a graph of eager mode.
_NAMES = (
    "_run_cached_graph",
    "_xla_step_marker",
    "_xla_sync_live_tensors",
    "_xla_sync_multi",
    "_xla_mark_sharding",
)


def install() -> None:
    for name in _NAMES:
        setattr(_XLAC, name, _between_waits(getattr(_XLAC, name)))


def _wait_if_connecting() -> None:
    if _C.graphs_lack_groups():
        graph.wait()


def _between_waits(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        _wait_if_connecting()
        results = stock(*args, **kwargs)
        _wait_if_connecting()
        return results

    return hooked
