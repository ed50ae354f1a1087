"""Loads torch and torch_xla, or says in one sentence what to install. Imported before all else."""

import ctypes
import importlib
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

VERSION = metadata.version("xla-coll")
# The extension is compiled against torch's C++ interface, and hooks into private parts of both.
SUPPORTED = {"torch": "2.9.0", "torch_xla": "2.9.0"}
LIBPYTHON = Path(sysconfig.get_config_var("LIBDIR"), f"libpython3.{sys.version_info.minor}.so.1.0")


def check_versions() -> None:
    for package, supported in SUPPORTED.items():
        found = next((each.version for each in metadata.distributions(name=package)), "none")
        if found.partition("+")[0] != supported:
            wanted = " ".join(f"{name}=={version}" for name, version in SUPPORTED.items())
            raise ImportError(
                f"xla_coll needs {package} {supported} but found {found}, "
                f"so run: pip install {wanted}"
            )


def load_torch_xla() -> None:
    # torch_xla links to libpython, which many installations keep off the loader's path.
    if LIBPYTHON.exists():
        ctypes.CDLL(str(LIBPYTHON))
    try:
        importlib.import_module("torch_xla")
    except ImportError as error:
        if LIBPYTHON.name not in str(error):
            raise
        raise ImportError(
            f"torch_xla needs {LIBPYTHON.name}, so install it (on Debian or Ubuntu: apt install "
            f"libpython3.{sys.version_info.minor}) or add its directory to LD_LIBRARY_PATH"
        ) from error


check_versions()
load_torch_xla()
