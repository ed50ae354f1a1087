"""Reads the launcher's variables when XLA is about to start.

A forked rank gets them long after its imports. Our plugin would notice in time, but torch_xla asks
a plugin only if PJRT_DEVICE names it, so the functions that ask about devices look too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch_xla

from ... import _runtime
from ..._launch import places
from .. import runtime, scope

_XLAC = torch_xla._XLAC
_QUERIES = (
    "_xla_get_all_devices",
    "_xla_get_all_runtime_devices",
    "_xla_get_default_device",
    "_xla_get_default_device_ordinal",
    "_xla_get_devices",
    "_xla_get_num_processes",
    "_xla_get_process_index",
    "_xla_num_devices",
    "_xla_set_default_device",
)


def install() -> None:
    for name in _QUERIES:
        setattr(_XLAC, name, _after_following_launcher(getattr(_XLAC, name)))
    count = _after_following_launcher(_XLAC._xla_get_replication_devices_count)
    # Only xr.world_size() asks this. It settles on 1 if the answer is 0, and else counts devices.
    _XLAC._xla_get_replication_devices_count = lambda: (
        count() or int(runtime.is_placed() or scope.default_group_is_ours())
    )


def follow_launcher() -> None:
    if not _XLAC._xla_runtime_is_initialized():
        _runtime.select_from_launcher()


def refuse_to_ignore_launcher() -> None:
    """Raises if a launcher says that there are several ranks, and XLA does not know its own."""
    if runtime.is_placed() or _runtime.accelerator():
        return
    if not (sign := places.sign_of_several_ranks()):
        return
    if places.launched() is None:
        fix = (
            "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each process, or call "
            'dist.init_process_group("xla_coll") before the first use of an XLA device'
        )
    else:
        fix = (
            "XLA started before that was known, so set PJRT_DEVICE=XLACOLL for the whole job, "
            "and use no XLA device before the ranks are forked"
        )
    raise RuntimeError(f"the launcher says {sign}, but XLA would run as the only rank; {fix}")


def _after_following_launcher(query: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(query)
    def hooked(*args: Any) -> Any:
        follow_launcher()
        refuse_to_ignore_launcher()
        return query(*args)

    return hooked
