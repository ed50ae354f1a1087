"""torch_xla's own ``"xla"`` backend, which on our runtime is ours under another name."""

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch_xla.distributed import xla_backend as stock

from .. import _backend
from . import scope

_NAME = "xla"


def install() -> None:
    dist.Backend.register_backend(_NAME, create_backend, extended_api=True, devices=["xla"])
    dist.new_group = _new_group


def create_backend(options: Any, backend_options: object) -> Any:
    if scope.runtime_is_ours():
        return _backend.create_backend(options, backend_options)
    return stock._create_xla_process_group(
        options.store, options.group_rank, options.group_size, options.timeout
    )


@functools.wraps(distributed_c10d.new_group)
def _new_group(
    ranks: list[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Importing torch_xla replaces new_group, for all backends, with one that has fewer arguments.
    is_stock = (backend or dist.get_backend()) == _NAME and not scope.runtime_is_ours()
    new_group = stock.new_xla_process_group if is_stock else distributed_c10d.new_group
    return new_group(ranks, timeout, backend, *args, **kwargs)
