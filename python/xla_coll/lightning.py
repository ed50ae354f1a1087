"""Lets Lightning's XLA strategy run on our CPU runtime. See docs/frameworks.md."""

import os

import torch
from lightning.pytorch.accelerators import XLAAccelerator

from . import _requirements, _runtime, _settings
from ._launch import places

__all__ = ["Accelerator"]


class _Devices(list[torch.device]):
    """Lightning counts its devices just before ``xmp.spawn``, but does not pass the number on.

    That is the one moment at which we can tell which of several Trainers is being launched.
    """

    def __len__(self) -> int:
        os.environ["CPU_NUM_DEVICES"] = str(count := super().__len__())
        return count


class Accelerator(XLAAccelerator):  # type: ignore[misc]
    """For the `accelerator` of a Trainer or a Fabric. Each of its `devices` is a process."""

    def __init__(self) -> None:
        _requirements.check("torch_xla")
        if device_type := _runtime.accelerator():
            raise RuntimeError(f"this accelerator runs on CPUs, but PJRT_DEVICE is {device_type}")
        if sign := places.sign_of_several_ranks():
            raise RuntimeError(
                f"the launcher says {sign}, but Lightning's XLA strategy starts its own ranks; "
                "run the script with python alone"
            )
        _runtime.rule_out_tpus()
        os.environ["PJRT_DEVICE"] = _runtime.DEVICE_TYPE
        super().__init__()

    @staticmethod
    def is_available() -> bool:
        return _requirements.HAS_XLA

    @staticmethod
    def auto_device_count() -> int:
        return _settings.cpu_devices()

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> int:
        if not str(devices).isdigit() or not 1 <= int(str(devices)) <= 1024:
            raise ValueError(f"devices is {devices!r}, but must be 'auto' or between 1 and 1024")
        return int(str(devices))

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return _Devices(torch.device("xla", index) for index in range(devices))

    def get_device_stats(self, device: object) -> dict[str, int]:
        return {}  # XLA's CPU runtime keeps none

    @staticmethod
    def name() -> str:
        return "xla_coll"
