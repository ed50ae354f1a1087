"""Tells the native code which replica this process is (see csrc/torch/lazy/replicas.h)."""

import functools
from collections.abc import Sequence

import torch_xla
import torch_xla.runtime as xr

from .. import _C, _runtime

_XLAC = torch_xla._XLAC


def install() -> None:
    _C.attach_device(_describe_device)
    stock = _XLAC._xla_get_default_device

    # torch_xla.device() and every sync ask this. A peer may need our replica long before we make
    # a call of our own.
    @functools.wraps(stock)
    def get_default_device() -> str:
        device: str = stock()
        if _runtime.accelerator():
            _C.publish_replica()
        return device

    _XLAC._xla_get_default_device = get_default_device


def ranks_of(ordinals: Sequence[int]) -> list[int]:
    """The global ranks of the processes with these values of ``xr.global_ordinal()``."""
    if not _runtime.accelerator() or xr.is_spmd():
        return list(ordinals)  # on our runtime, ordinals follow the ranks
    ranks = {replica: rank for rank, replica in enumerate(_C.group_replicas("", "xm"))}
    if strangers := [each for each in ordinals if each not in ranks]:
        raise ValueError(f"xm: no rank of the default group has the ordinal {strangers[0]}")
    return [ranks[each] for each in ordinals]


def _describe_device(op: str) -> tuple[int, int, bool]:
    if xr.device_type() == "CPU" and not xr.is_spmd():
        raise RuntimeError(
            f"{op}: XLA was started on its single-process CPU client; call "
            "dist.init_process_group before the first use of an XLA device, or use torchrun"
        )
    replica, count = _XLAC._xla_get_default_device_ordinal(), len(_XLAC._xla_get_all_devices())
    return replica, count, xr.device_type() == "NEURON"
