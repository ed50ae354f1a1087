"""Keeps the groups of ``xm.*``, and the hosts, in step with torch.distributed's default group."""

import functools

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ... import _C, _c10d
from . import hosts


def install() -> None:
    update = distributed_c10d._update_default_pg

    # c10d has no other point that every start and end of a default group, of any backend, passes.
    @functools.wraps(update)
    def update_default_group(group: dist.ProcessGroup | None) -> None:
        update(group)
        if group is None:
            _C.close_all()
            return
        _C.set_implicit_timeout(_c10d.timeout_of(group))
        hosts.follow(group)

    distributed_c10d._update_default_pg = update_default_group  # type: ignore[assignment]
