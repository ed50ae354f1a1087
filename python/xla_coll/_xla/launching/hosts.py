"""Tells torch_xla which host this rank is on, and who else is there.

``xm.save`` writes on local rank 0 alone, so a wrong guess would leave a host without its file. A
launcher's variables come first. What they leave open, a group of all ranks knows.
"""

import functools
import inspect
import itertools
import os
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist
import torch_xla
import torch_xla.runtime as xr

from ... import _C, _c10d, _runtime, _settings
from ..._launch import loopback
from .. import replica_groups, runtime, scope
from . import late_ranks

_Facts = dict[str, int]  # any of "local_rank", "local_size" and "host"


class _Launcher(NamedTuple):
    """The names of a launcher's variables."""

    rank: str
    size: str
    local_rank: str
    local_size: str
    host: str


_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", "SLURM_NODEID"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ""),
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "",
    ),
)

_DEPTH_OF_SYNC = 5  # two frames of ours, get_local_ordinal, is_master_ordinal and sync

_found: dict[_runtime.Place, _Facts] = {}  # by groups, which may have ended since
_settled: set[str] = set()  # the facts that torch_xla has asked for and got, as in every sync
_launcher_is_outdated = False


def install() -> None:
    _runtime.subscribe(lambda _place: _start_over())
    xr.local_ordinal = _once_known("local_rank", xr.local_ordinal)
    xr.local_process_count = _once_known("local_size", xr.local_process_count)
    if dist.group.WORLD is not None and _c10d.backend_of(dist.group.WORLD):
        follow(dist.group.WORLD)


def index() -> int:
    """The number of this rank's host."""
    if xr.is_spmd():
        return int(xr.process_index())
    late_ranks.follow_launcher()
    return _find("host") if _applies() else 0


def follow(group: dist.ProcessGroup) -> None:
    """Learns from a new default group."""
    if not _applies() or (group.rank(), group.size()) != replica_groups.place():
        return
    if _c10d.backend_of(group):
        _learn(_C.host_leaders(group.group_name))
    elif dist.get_backend(group) != "fake":  # whose other ranks do not exist
        _find("local_rank")  # now that all ranks are here; later, one may ask alone


def forget_launcher() -> None:
    """For ranks that have new numbers: the launcher's local rank 0 may be the one that was lost."""
    global _launcher_is_outdated
    _launcher_is_outdated = True


def _applies() -> bool:
    return runtime.is_placed() and scope.runtime_is_ours()


def _once_known(fact: str, stock: Callable[[], int]) -> Callable[[], int]:
    @functools.wraps(stock)
    def hooked() -> int:
        late_ranks.follow_launcher()
        if fact not in _settled and _applies() and (fact in _known() or not _is_asked_by_sync()):
            _find(fact)
            _export()
            _settled.add(fact)
        return stock()

    return hooked


def _is_asked_by_sync() -> bool:
    """A sync asks only to choose who logs metrics, and one rank may sync without the others."""
    code = inspect.unwrap(torch_xla.sync).__code__
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), _DEPTH_OF_SYNC)
    return any(frame.f_code is code for frame, _line in callers)


def _find(fact: str) -> int:
    """Connects the ranks if there is no other way to know."""
    if fact not in _known():
        ranks = range(replica_groups.place().world_size)
        if len(ranks) == 1 or _is_one_host():
            _learn([0 for _ in ranks])
        else:
            _learn(_C.host_leaders(replica_groups.group_of(ranks)))
    return _known()[fact]


def _is_one_host() -> bool:
    """Whether the ranks meet on loopback, and do not play at being on several hosts."""
    unnamed = "" if dist.is_initialized() else "localhost"  # as xla:// has it
    address = os.environ.get("MASTER_ADDR", unnamed)
    return loopback.is_loopback(address) and not _settings.host_label()


def _learn(leaders: list[int]) -> None:
    """`leaders` has, for each rank, the lowest rank that it shares memory with."""
    if not _settings.share_memory() and _is_one_host():
        leaders = [0] * len(leaders)
    place = replica_groups.place()
    own = leaders[place.rank]
    _found[place] = {
        "local_rank": leaders[: place.rank].count(own),
        "local_size": leaders.count(own),
        "host": sorted(set(leaders)).index(own),
    }
    _start_over()


def _known() -> _Facts:
    place = replica_groups.place()
    facts = dict(_found.get(place, {}))
    for launcher in () if _launcher_is_outdated else reversed(_LAUNCHERS):
        values = {fact: os.environ.get(name, "") for fact, name in launcher._asdict().items()}
        told = {fact: int(value) for fact, value in values.items() if value.isdigit()}
        # One launcher may have started another, and then speaks of other ranks.
        if (told.pop("rank", None), told.pop("size", place.world_size)) == place:
            facts |= told
    return facts


def _start_over() -> None:
    _settled.clear()
    _export()


def _export() -> None:
    """torch_xla reads these variables, also in C++, where it cannot wait for them to be known."""
    if _applies():
        place, facts = replica_groups.place(), _known()
        os.environ.update(
            PJRT_LOCAL_PROCESS_RANK=str(facts.get("local_rank", place.rank)),
            PJRT_LOCAL_PROCESS_COUNT=str(facts.get("local_size", place.world_size)),
        )
