"""Routes XLA tensors to our backend, and refuses them where another would give a wrong result."""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch_xla.runtime as xr
from torch.distributed import distributed_c10d

from .. import _C

# These write no tensor, so torch_xla's fallback, which hands the backend a host copy, is right.
_READ_ONLY = {"c10d::barrier", "c10d::check_for_nan", "c10d::monitored_barrier_", "c10d::send"}
_ADVICE = 'make the group with the backend "xla_coll", or move the tensor to the CPU'

_library = torch.library.Library("c10d", "IMPL")


def install() -> None:
    _C.route_xla_tensors()
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and name not in _READ_ONLY:
            _library.impl(name, functools.partial(_refuse, name), "XLA")


def _refuse(name: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    op = name.removeprefix("c10d::").strip("_")
    raise ValueError(f"{op}: a tensor is on an XLA device, which the group cannot use; {_ADVICE}")


def check_spans_all_replicas(op: str, group_name: str) -> None:
    """torch_xla's functional collectives run over all replicas, whichever group they are given."""
    if not group_name:  # from xm.all_reduce, which means all replicas
        return
    group = distributed_c10d._resolve_process_group(group_name)
    if dist.get_backend(group) not in ("xla", "fake") and group.size() != xr.world_size():
        raise ValueError(
            f"{op}: the group has {group.size()} ranks, but on XLA tensors it would run over "
            f"XLA's {xr.world_size()}; {_ADVICE}"
        )
