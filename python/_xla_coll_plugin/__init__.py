"""The entry point through which torch_xla finds xla_coll's CPU runtime.

torch_xla loads it on every import, so it stands outside the package, and imports that only for a
program that has asked for our runtime.
"""

import importlib
import os

from torch_xla.experimental import plugins


class CpuPlugin(plugins.DevicePlugin):
    def library_path(self) -> str:
        from xla_coll._xla import runtime

        return runtime.prepare_plugin()

    def host_index(self) -> int:
        from xla_coll._xla.launching import hosts

        return hosts.index()

    def physical_chip_count(self) -> int:
        from xla_coll._xla.launching import spawn

        return spawn.rank_count()

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        from xla_coll._xla.launching import spawn

        spawn.become_rank(local_rank, local_world_size)

    def configure_single_process(self) -> None:
        from xla_coll._xla.launching import spawn

        spawn.become_only_rank()


if os.environ.get("PJRT_DEVICE") == "XLACOLL":
    importlib.import_module("xla_coll")
