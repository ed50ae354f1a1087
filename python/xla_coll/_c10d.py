"""The parts of torch.distributed's Python layer that do not expect a backend like ours."""

import functools
import inspect
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from . import _C, _device_backends


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """The timeout of a group of ours or of Gloo's. Other backends do not tell theirs."""
    if isinstance(group, _C.ProcessGroup):
        return _C.group_timeout(group.group_name)
    for device in group._device_types:
        backend = group._get_backend(device)
        if isinstance(backend, dist.ProcessGroupGloo):
            return backend.options._timeout
    return dist.default_pg_timeout


def install() -> None:
    _extend_monitored_barrier()
    _extend_set_pg_timeout()
    _give_each_device_its_backend()


def _give_each_device_its_backend() -> None:
    """c10d lets a backend like ours take the whole group, so we make a second one for the rest."""
    stock = distributed_c10d._new_process_group_helper
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def make_group(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if not (parts := _device_backends.split(given["backend"])):
            return stock(*args, **kwargs)
        ours, others = parts
        other_group = None
        if others:
            backend = _device_backends.joined(others)
            other_group, _ = stock(**given | {"backend": backend, "pg_tag": None})
            if isinstance(other_group, dist.ProcessGroup):
                _unlist(other_group)
        backend = _device_backends.joined(ours)
        group, store = stock(**given | {"backend": backend, "device_id": None})
        if isinstance(group, _C.ProcessGroup):
            if other_group is not None:
                group.share_with(other_group)
            # The program sees the name that it gave, and subgroups inherit it.
            world = distributed_c10d._world
            world.pg_map[group] = given["backend"], store
            world.pg_backend_config[group] = _device_backends.joined(others | ours)
        return group, store

    distributed_c10d._new_process_group_helper = make_group


def _unlist(group: dist.ProcessGroup) -> None:
    """Makes c10d forget a new group, which frees its name."""
    world = distributed_c10d._world
    del world.pg_map[group], world.pg_backend_config[group]
    del world.tags_to_pg[world.pg_to_tag.pop(group)]
    world.tags_to_pg[""].remove(group)
    distributed_c10d._unregister_process_group(world.pg_names.pop(group))


def _extend_set_pg_timeout() -> None:
    gloo_and_nccl_only = distributed_c10d._set_pg_timeout

    @functools.wraps(gloo_and_nccl_only)
    def set_pg_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
        target = dist.group.WORLD if group is None else group
        if isinstance(target, _C.ProcessGroup):
            target.set_timeout(timeout)
            return
        gloo_and_nccl_only(timeout, group)
        if target is dist.group.WORLD:
            _C.set_implicit_timeout(timeout)

    distributed_c10d._set_pg_timeout = set_pg_timeout


def _extend_monitored_barrier() -> None:
    gloo_only = dist.monitored_barrier

    @functools.wraps(gloo_only)
    def monitored_barrier(
        group: dist.ProcessGroup | None = None,
        timeout: timedelta | float | None = None,
        wait_all_ranks: bool = False,
    ) -> None:
        target = dist.group.WORLD if group is None else group
        if not isinstance(target, _C.ProcessGroup):
            return gloo_only(group, timeout, wait_all_ranks)  # type: ignore[no-any-return]
        if timeout is None:
            target.barrier().wait()
        else:
            target.monitored_barrier(timeout, wait_all_ranks)
        return None

    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier
