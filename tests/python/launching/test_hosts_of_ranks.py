"""Local ranks and host indices, whatever the launcher has said about them."""

import os

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

import xla_coll
from xla_coll import testing

LOCAL = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
# For ranks on the hosts "aba": the local rank, the ranks of the host, the host, and its master.
EXPECTED = [(0, 2, 0, True), (0, 1, 1, True), (1, 2, 0, False)]


def whereabouts():
    return xr.local_ordinal(), xr.local_process_count(), xr.host_index(), xm.is_master_ordinal()


def forget_local_variables():
    for name in LOCAL:
        del os.environ[name]


def on_hosts(function, *args, hosts="aba", **env):
    return testing.run(function, *args, ranks=3, hosts=hosts, env=env, group=False, limit=120)


def test_the_launchers_variables_answer_without_a_group():
    def ask():
        return whereabouts() if os.environ["RANK"] == "2" else None

    assert on_hosts(ask)[2] == EXPECTED[2]


@pytest.mark.parametrize("backend", ["xla_coll", "gloo"])
def test_a_default_group_answers_each_rank_alone_and_also_after_its_end(backend):
    def ask():
        forget_local_variables()
        dist.init_process_group(backend)
        dist.barrier()
        dist.destroy_process_group()
        return whereabouts() if os.environ["RANK"] != "0" else EXPECTED[0]

    assert on_hosts(ask) == EXPECTED


def test_without_variables_or_a_group_every_host_saves(tmp_path):
    def save():
        forget_local_variables()
        xm.save(torch.ones(1, device="xla"), tmp_path / os.environ["RANK"])
        xm.rendezvous("saved")
        return whereabouts()

    assert on_hosts(save) == EXPECTED
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


@pytest.mark.parametrize(
    "names",
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ],
    ids=["srun", "openmpi", "mpich"],
)
@pytest.mark.parametrize("size, expected", [("4", 1), ("5", 3)])
def test_other_launchers_count_only_if_they_started_these_ranks(names, size, expected):
    env = dict(zip(names, ("3", size, "1"), strict=True), RANK="3", WORLD_SIZE="4")
    with testing.Workers(1, env=env, timeout=None) as alone:
        assert alone.run(lambda: xr.local_ordinal()) == [expected]


def test_a_sync_waits_for_nobody_to_say_where_they_are():
    def sync():
        torch_xla.sync()
        return xla_coll._C.has_group("ranks:0,1")

    env = {"RANK": "0", "WORLD_SIZE": "2"}
    with testing.Workers(1, hosts="a", env=env, timeout=None) as alone:
        assert alone.run(sync, limit=60) == [False]


def test_a_sync_saves_metrics_on_each_hosts_master(tmp_path):
    def sync():
        forget_local_variables()
        os.environ["XLA_METRICS_FILE"] = str(tmp_path / os.environ["RANK"])
        torch_xla.sync()

    on_hosts(sync)
    assert sorted(os.listdir(tmp_path)) == ["0.0", "1.0"]


def test_ranks_that_share_no_memory_are_still_on_one_host():
    def ask():
        forget_local_variables()
        dist.init_process_group("xla_coll")
        return whereabouts()

    assert on_hosts(ask, hosts=None, XLA_COLL_SHM="0") == [(r, 3, 0, r == 0) for r in range(3)]


def test_survivors_find_their_hosts_anew(tmp_path):
    def go_on_without_rank_0():
        dist.init_process_group("xla_coll")
        dist.all_reduce(torch.ones(1, device="xla"))
        rank = dist.get_rank()
        dist.destroy_process_group()
        if rank != 0:
            store = dist.FileStore(str(tmp_path / "store"))
            dist.init_process_group("xla_coll", store=store, rank=rank - 1, world_size=2)
            return whereabouts()

    assert on_hosts(go_on_without_rank_0) == [None, (0, 1, 0, True), (0, 1, 1, True)]


def test_ordinals_follow_new_ranks_and_replicas_do_not(tmp_path):
    def swap():
        tensor, rank = torch.ones(1).to("xla"), 1 - xr.global_ordinal()
        store = dist.FileStore(str(tmp_path / "store"))
        dist.init_process_group("xla_coll", store=store, rank=rank, world_size=2)
        with pytest.raises(ValueError, match="no longer the default group's ranks"):
            xm.all_reduce.__wrapped__("sum", tensor, pin_layout=False).cpu()
        return xr.global_ordinal(), xr.local_ordinal(), xr.process_index()

    assert testing.run(swap, group=False) == [(1, 1, 0), (0, 0, 1)]
