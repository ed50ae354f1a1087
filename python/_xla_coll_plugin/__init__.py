"""The entry point through which torch_xla finds xla_coll's CPU runtime.

torch_xla loads it on every import, so it stands outside the package, and imports that only for a
program that has asked for our runtime.
"""

import importlib.util
import os

from torch_xla.experimental import plugins

DEVICE_TYPE = "XLACOLL"


class CpuPlugin(plugins.DevicePlugin):
    def library_path(self) -> str:
        from xla_coll import _runtime

        return _runtime.prepare_plugin()

    def configure_single_process(self) -> None:
        pass


def _default_to_cpu_quietly() -> None:
    """Makes the choice that torch_xla is about to make with a warning, where it has no other."""
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "libneuronxla")))
    if not has_accelerator and os.environ.get("PJRT_SELECT_DEFAULT_DEVICE") != "0":
        os.environ.setdefault("PJRT_DEVICE", "CPU")


_default_to_cpu_quietly()
if os.environ.get("PJRT_DEVICE") == DEVICE_TYPE:
    importlib.import_module("xla_coll")
