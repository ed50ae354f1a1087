"""Devices that should hold the same values, and do not, raise before those are mixed."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

import xla_coll
from spmd_support import SPMD, data, grid, line, sharded
from xla_coll import testing

LARGE = (128, 64)  # too many elements for a result to be known by its bytes


def errors_of(make, ranks=2):
    """What each process gets when it reads the tensor that `make` gives. Then the groups fail."""

    def run():
        with pytest.raises(dist.DistBackendError) as raised:
            make(xr.process_index()).cpu()
        return str(raised.value)

    return testing.run(run, ranks=ranks, mode="spmd")


def rows(*shape):
    return sharded(data(*shape), line(), (0, None))


def synced(tensor):
    torch_xla.sync()
    return tensor


def weights(rank):
    return (rows(4, 8) @ data(8, 3, seed=rank).to("xla")).sum()


def scalars(rank):
    return (rows(4, 8) * (rank + 2)).sum()


def one_element(rank):
    weight = data(*LARGE)
    weight[77, 5] += rank
    return (rows(4, 128) @ weight.to("xla")).sum()


def computed_alone(rank):
    weight = synced(data(*LARGE).to("xla") * (rank + 2))
    return (rows(4, 128) @ weight).sum()


def updated_alone(rank):
    batch = rows(4, 128)
    gradient = synced(batch.T @ (batch @ data(*LARGE).to("xla")))
    return (batch @ synced(gradient * (rank + 2))).sum()


def swapped(rank):
    first, second = (data(8, seed=seed ^ rank).to("xla") for seed in range(2))
    return (rows(4, 8) * first + second).sum()


def device_seeds(rank):
    torch_xla.manual_seed(rank + 5)
    return F.dropout(rows(4, 8)).sum()


def unreduced_region(_rank):
    xs.set_global_mesh(line())
    shard = xs.enable_manual_sharding(data(4, 8).to("xla"), ("x", None)).global_tensor
    claimed = xs.disable_manual_sharding(shard * 2, (None, None), (2, 8)).global_tensor
    del shard
    return (rows(4, 2) @ synced(claimed)).sum()


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (weights, "float32[8,3]"),
        (scalars, "float32[]"),
        (one_element, "float32[128,64]"),
        (computed_alone, "float32[128,64]"),
        (updated_alone, "float32[128,64]"),
        (swapped, "float32[8]"),
        (device_seeds, "int64[]"),
        (unreduced_region, "float32[2,8]"),
    ],
)
def test_replicas_that_differ_raise_in_all_processes(make, shape):
    for error in errors_of(make):
        assert f"the processes hold different values of a replicated {shape}, an operand" in error
        assert "rank 0 differs from rank 1" in error
        assert "torch.manual_seed" in error


def test_scalars_that_become_constants_are_named_as_a_cause():
    for error in errors_of(lambda rank: (rows(4, 8) * rank).sum()):
        assert "A scalar that is 0 or 1 is a part of the graph" in error


def test_partial_replicas_are_compared_with_those_of_the_same_tile():
    def by_tile():  # `grid` gives the first tile to ranks 2 and 0, and the second to 3 and 1
        return sharded(torch.full((4, 8), xr.process_index() % 2 + 2.0), grid(), ("x", None)).sum()

    assert testing.run(lambda: by_tile().item(), ranks=4, mode="spmd") == [80] * 4
    for error in errors_of(lambda r: sharded(data(4, 8) + (r == 3), grid(), (0, None)).sum(), 4):
        assert "a partly replicated float32[4,8]" in error
        assert "rank 1 differs from rank 3" in error


def test_shards_remember_the_replicas_that_went_into_them():
    def make(rank):
        x = synced(rows(4, 8) * data(8, seed=rank).to("xla"))
        for _ in range(70):  # each doubles the ways in which the weight has reached x
            first, second = synced((x.sin(), x.cos()))
            x = synced(first + second)
        return x

    for error in errors_of(make):
        assert "a replicated float32[8], which went into the shards that a read of" in error


def test_weights_that_were_loaded_without_a_sync_are_told_apart():
    def make(rank):
        model = torch.nn.ParameterList([data(4, 8).to("xla") for _ in range(2)])
        for weight in model:
            xs.mark_sharding(weight, line(), (0, None))
        model.load_state_dict({str(key): data(4, 8, seed=key) for key in range(2)})
        return model[rank]

    for error in errors_of(make):
        assert "different values of a replicated float32[4,8]" in error


@pytest.mark.parametrize("shape", [(8, 3), LARGE])
@pytest.mark.parametrize("waits", [False, True], ids=["mixed at once", "mixed later"])
def test_equal_values_pass_however_they_were_made(workers, shape, waits):
    def run():
        rank, whole = xr.process_index(), data(*shape)
        weight = synced((whole + 2).to("xla") - 2) if rank == 0 else whole.to("xla")
        product = rows(4, shape[0]) @ weight
        if waits:
            torch_xla.sync()
        assert product.sum().item() == (data(4, shape[0]) @ whole).sum()

    workers(2, **SPMD).run(run)


def test_equal_values_pass_that_each_process_has_computed_on_in_its_own_way(workers):
    def run():
        batch, whole = rows(4, 128), data(4, 128)
        product = synced(batch.T @ batch)
        twice = synced(product * 2 if xr.process_index() == 0 else product + product)
        assert torch.equal((batch.sum(0) @ twice).cpu(), whole.sum(0) @ whole.T @ whole * 2)

    workers(2, **SPMD).run(run)


def test_a_graph_that_mixes_nothing_may_have_values_of_each_process(workers):
    def run():
        rank = xr.process_index()
        own, doubled = synced((data(8, seed=rank).to("xla") * 3, rows(4, 8) * 2))
        assert torch.equal(own.cpu(), data(8, seed=rank) * 3)
        assert torch.equal(doubled.cpu(), data(4, 8) * 2)

    workers(2, **SPMD).run(run)


def test_a_steady_step_takes_one_exchange_to_compare(tmp_path):
    def run():
        weight, batch = data(*LARGE).to("xla"), rows(4, 128)
        exchanges = []
        for _ in range(4):
            gradient = synced(batch.T @ (batch @ weight))
            weight = synced(weight - 1e-4 * gradient)
            torch_xla.sync(wait=True)
            exchanges.append(xla_coll.dump_trace(tmp_path).read_text().count("all_gather(uint8"))
        return exchanges[-1] - exchanges[0]

    assert testing.run(run, mode="spmd", fresh=True) == [3, 3]


def test_one_variable_turns_the_check_off():
    def run():
        with mock.patch.dict(os.environ, XLA_COLL_CHECK_REPLICAS="0"):
            ones = sharded(torch.ones(4, 1), line(), (0, None))
        return (ones * (xr.process_index() + 2)).sum().item()

    assert testing.run(run, mode="spmd") == [10, 10]
