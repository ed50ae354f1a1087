"""Keeps the world of ``xm.*`` and ``xr.*`` in step with torch.distributed's default group."""

import functools

import torch.distributed as dist
import torch_xla.runtime as xr
from torch.distributed import distributed_c10d

from ... import _C, _c10d, _runtime
from .. import scope
from . import hosts

_places: set[_runtime.Place] = set()


def install() -> None:
    _runtime.subscribe(_places.add)
    update = distributed_c10d._update_default_pg

    # c10d has no other point that every start and end of a default group, of any backend, passes.
    @functools.wraps(update)
    def update_default_group(group: dist.ProcessGroup | None) -> None:
        update(group)
        if group is None:
            _C.close_all()
            return
        _C.set_implicit_timeout(_c10d.timeout_of(group))
        if _c10d.backend_of(group) and len(_places) > 1 and scope.runtime_is_ours():
            _renumber(group)
        hosts.follow(group)

    distributed_c10d._update_default_pg = update_default_group  # type: ignore[assignment]


def _renumber(group: dist.ProcessGroup) -> None:
    """Gives torch_xla the ranks of a default group that differs from the launcher's."""
    xr._ORDINAL, xr._WORLD_SIZE = group.rank(), group.size()  # type: ignore[assignment]
    hosts.forget_launcher()
