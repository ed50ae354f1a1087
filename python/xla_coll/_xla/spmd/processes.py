"""Makes each process of an SPMD job on our runtime behave as one host of a TPU pod."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch_xla.runtime as xr
import wrapt

from ... import _C, _runtime, _settings
from .. import replica_groups, runtime, scope
from . import lineage

_Function = Callable[..., Any]


def install() -> None:
    stock_use_spmd, stock_master_ip = xr.use_spmd, xr.get_master_ip

    @functools.wraps(stock_use_spmd)
    def use_spmd(auto: bool | None = False) -> None:
        if auto and xr.device_type() == _runtime.DEVICE_TYPE:
            raise NotImplementedError(
                "xr.use_spmd: auto is set, but XLA's CPU compiler has no auto-sharding; "
                "use xs.mark_sharding"
            )
        stock_use_spmd(auto)
        runtime.publish_place()

    # CheckpointManager starts XLA's coordinator there.
    @functools.wraps(stock_master_ip)
    def get_master_ip() -> str:
        if xr.device_type() != _runtime.DEVICE_TYPE:
            return stock_master_ip()
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    xr.use_spmd, xr.get_master_ip = use_spmd, get_master_ip


def install_meshes() -> None:
    wrapt.wrap_function_wrapper("torch_xla.distributed.spmd.xla_sharding", "Mesh.__init__", _join)


def _join(stock: _Function, _mesh: object, args: Any, kwargs: Any) -> None:
    """Connects the processes now, so that one which later runs a graph alone sees the rest go."""
    if scope.spmd_runtime_is_ours() and (processes := xr.process_count()) > 1:
        if (devices := _settings.cpu_devices()) > 1:
            raise NotImplementedError(
                f"CPU_NUM_DEVICES is {devices} in each of {processes} processes, but SPMD on CPUs "
                "takes either several processes or several devices in one; unset it"
            )
        _C.set_replica_check(_settings.check_replicas())
        lineage.install()
        replica_groups.group_of(range(processes))
    stock(*args, **kwargs)
