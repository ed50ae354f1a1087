"""This process's place in its job, which our CPU runtime needs if torch_xla is ever imported."""

import os
from collections.abc import Callable
from typing import NamedTuple

from . import _settings

DEVICE_TYPE = "XLACOLL"  # the value of PJRT_DEVICE that names our runtime
# How torchrun, Open MPI, MPICH and srun tell the number of ranks.
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Place(NamedTuple):
    rank: int
    world_size: int


_place: Place | None = None
_launcher_place_seen: Place | None = None
_listeners: list[Callable[[Place], None]] = []


def accelerator() -> str | None:
    """The device type that PJRT_DEVICE names, unless that is the CPU."""
    device_type = os.environ.get("PJRT_DEVICE", "CPU")
    return None if device_type in ("CPU", DEVICE_TYPE) else device_type


def rule_out_tpus() -> None:
    """Keeps torch_xla from asking a cloud's metadata server, when Lightning looks for TPUs."""
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "none")  # which it reads in the server's place


def select(rank: int, world_size: int) -> None:
    """Asks for our runtime, with this process as that rank."""
    global _place, _launcher_place_seen
    _place, _launcher_place_seen = Place(rank, world_size), launcher_place()
    for listener in _listeners:
        listener(_place)


def select_from_launcher() -> None:
    """Lets a script under torchrun touch its device before it makes a group, or never make one.

    A later selection stands until the launcher's variables change.
    """
    place = launcher_place()
    if place is not None and place != _launcher_place_seen:
        select(*place)


def rehearsed_replica() -> int | None:
    """The replica that a rehearsal makes of this process, unless XLA has started already."""
    is_rehearsal = _settings.lowering() == "portable" and not accelerator()
    return _place.rank if is_rehearsal and _place else None


def launcher_place() -> Place | None:
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    return Place(int(rank), int(size)) if rank and size else None


def sign_of_several_ranks() -> str | None:
    """A variable by which a launcher says that this process has peers, as NAME=value."""
    for name in _SIZE_VARIABLES:
        if (value := os.environ.get(name, "")).isdigit() and int(value) > 1:
            return f"{name}={value}"
    return None


def threads_for_each(ranks: int) -> int:
    """What OMP_NUM_THREADS should be, for that many ranks to share this process's cores."""
    return max(1, len(os.sched_getaffinity(0)) // ranks)


def subscribe(listener: Callable[[Place], None]) -> None:
    """Calls `listener` with the latest selection, if there was one, and with each later one."""
    _listeners.append(listener)
    if _place is not None:
        listener(_place)
