"""Has a wait for a future launch the pending XLA calls, as a wait for a handle does.

A peer may need one of those before it makes the host call that the future stands for.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ... import _C


def install() -> None:
    for name in ("done", "wait"):
        setattr(torch._C.Future, name, _after_launch(getattr(torch._C.Future, name)))


def _after_launch(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(method)
    def hooked(future: Any) -> Any:
        _C.launch_if_futures_are_open()
        return method(future)

    return hooked
