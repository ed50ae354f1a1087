"""A graph names neither a rank nor a live group."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import xla_coll
from ranks import compilations, mine
from xla_coll import testing

LOWERINGS = pytest.mark.parametrize("lowering", ["intent", "portable"])


@LOWERINGS
def test_a_group_that_replaces_another_compiles_nothing(workers, lowering):
    def run():
        counts = []
        for turn in range(3):
            group = dist.new_group()
            dist.all_reduce(x := mine(turn, "xla"), group=group)
            assert x.tolist() == [2 * turn + 1] * 3
            dist.destroy_process_group(group)
            counts.append(compilations())
        assert counts[0] == counts[2]

    workers(2, XLA_COLL_LOWERING=lowering).run(run)


def test_each_call_runs_on_its_own_group_when_groups_share_a_graph(workers):
    def run():
        rank = dist.get_rank()
        for members in ([0, 1], [1, 2], [0, 2]):
            group = dist.new_group(members)
            if rank in members:
                gathered = xla_coll.all_gather_coalesced(mine(0, "xla", (1,)), group=group)
                assert gathered.tolist() == members
                dist.destroy_process_group(group)

    workers(3).run(run)


@LOWERINGS
def test_a_compiled_function_outlives_the_default_group(tmp_path, lowering):
    def join(turn, rank):
        store = dist.FileStore(f"{tmp_path}/{turn}")
        dist.init_process_group("xla_coll", store=store, rank=rank, world_size=2)

    def run():
        gather = torch.compile(lambda x: xla_coll.all_gather_coalesced(x), backend="openxla")
        first = int(os.environ["RANK"])
        x = torch.tensor([first, first]).to("xla")
        for turn in range(2):
            join(turn, first)
            assert gather(x).tolist() == [0, 0, 1, 1]
            dist.destroy_process_group()
        join(2, 1 - first)
        if lowering == "portable":  # whose HLO has the replicas in their old order
            with pytest.raises(ValueError, match="compiled for other members of group"):
                gather(x)
            torch.compiler.reset()
        assert gather(x).tolist() == [1, 1, 0, 0]

    testing.run(run, group=False, env={"XLA_COLL_LOWERING": lowering})


@pytest.mark.parametrize(("lowering", "stages"), [("intent", 1), ("portable", 2)])
def test_ranks_that_share_a_cache_compile_their_collectives_once(tmp_path, lowering, stages):
    def run():
        x = xla_coll.all_gather_coalesced(mine(0, "xla"))
        assert xla_coll.reduce_scatter_coalesced(x).tolist() == [3 * dist.get_rank()] * 3

    env = {"XLA_COLL_CACHE_DIR": str(tmp_path), "XLA_COLL_LOWERING": lowering}
    testing.run(run, ranks=3, env=env, fresh=True)
    assert len([each for each in Path(tmp_path).iterdir() if each.name != "locks"]) == stages
