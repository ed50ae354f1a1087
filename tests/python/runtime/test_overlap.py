"""Calls that cross the network run beside compute and beside each other, and stay exact."""

import time

import pytest
import torch
import torch.distributed as dist
import torch_xla
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import xla_coll
from network import Workers
from ranks import mine, subgroup
from training_support import (
    assert_matches_one_process,
    make_model,
    sgd,
    train_data_parallel,
    whole_weights,
)

SHAPE = (32, 32)  # XLA runs a graph of tiny tensors in sequence


def total(value):
    return 2 * value + 1


def values(*tensors):
    return [tensor.cpu().unique().item() for tensor in tensors]


def test_a_waiting_call_holds_up_neither_compute_nor_another_group(workers):
    """Rank 1 joins the first call only after the second, which needs a product from rank 0."""

    def run():
        other, x = subgroup(0, 1), mine(1, "xla", SHAPE)
        if dist.get_rank() == 0:
            first = xla_coll.all_reduce_coalesced(x)
        second = xla_coll.all_reduce_coalesced(x @ x @ x, group=other)
        assert values(second) == [9 * 32**2]
        if dist.get_rank() == 1:
            first = xla_coll.all_reduce_coalesced(x)
        assert values(first) == [total(1)]

    workers(2, "01").run(run)


def test_an_operand_may_be_updated_in_place_while_its_call_waits(workers):
    def run():
        x, y, other = mine(1, "xla", SHAPE), mine(2, "xla", SHAPE), subgroup(0, 1)
        torch_xla.sync()
        for step in range(3):
            time.sleep(0.1 * dist.get_rank())
            # The second waits behind the first, and reads x only when rank 1 has come.
            sums = [xla_coll.all_reduce_coalesced(each) for each in (y @ y, x)]
            dist.send(y, 1 - dist.get_rank(), other)
            x.fill_(dist.get_rank() + 2 + step)
            x[0] = x[1] + y[1] - y[2]
            dist.recv(torch.empty_like(y), 1 - dist.get_rank(), other)
            torch_xla.sync()  # gives x's old buffer to its new value
            assert values(*sums) == [13 * 32, total(1 + step)]

    workers(2, "01").run(run)


def test_many_calls_in_flight_keep_their_order(workers):
    def run():
        time.sleep(0.1 * dist.get_rank())
        x = mine(0, "xla", SHAPE)
        sums = [xla_coll.all_reduce_coalesced(x + k) for k in range(100)]
        product = x @ x
        assert torch.stack(sums).cpu()[:, -1, -1].tolist() == [total(k) for k in range(100)]
        assert values(product) == [32 * dist.get_rank()]

    workers(2, "01").run(run)


def test_a_failure_ends_the_calls_in_flight_and_spares_the_other_groups():
    def run():
        waiting, failing = subgroup(0, 1), dist.new_group()
        x = mine(1, "xla", SHAPE)
        results = []
        if dist.get_rank() == 0:  # rank 1 never joins this one
            results.append(xla_coll.all_reduce_coalesced(x, group=waiting))
        op = ["min", "max"][dist.get_rank()]
        results.append(xla_coll.all_reduce_coalesced(x @ x @ x, op, failing))
        torch_xla.sync()
        for result in results:
            with pytest.raises(dist.DistBackendError, match=r"op=min.*op=max"):
                result.cpu()
        with pytest.raises(dist.DistBackendError, match="another call of its graph failed"):
            dist.barrier(waiting)
        x = mine(1, "xla", SHAPE)
        sums = [xla_coll.all_reduce_coalesced(each) for each in (x, x @ x @ x)]
        assert values(*sums) == [total(1), 9 * 32**2]

    with Workers(2, "01", timeout=120) as ranks:
        ranks.run(run)


@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
def test_training_across_hosts_matches_one_process(workers, wrapper):
    def run():
        model = make_model().to("xla")
        if wrapper == "ddp":
            model = DistributedDataParallel(model, bucket_cap_mb=1e-4)
        else:
            for module in (*model.children(), model):
                fully_shard(module, mesh=init_device_mesh("xla", (2,)))
        losses = train_data_parallel(model, sgd(model.parameters()), "xla")
        assert_matches_one_process(losses, whole_weights(model))

    workers(2, "01").run(run)
