"""torch.distributed's calls, where generated sequences do not reach."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ranks import DEVICES, executions, mine, subgroup, sync, to
from xla_coll._requirements import HAS_XLA
from xla_coll.testing import Workers

if HAS_XLA:
    import torch_xla

on_devices = pytest.mark.parametrize("device", DEVICES)
on_transports = pytest.mark.parametrize("hosts", [None, "0011"])


@on_devices
def test_gather_of_an_empty_dimension_gives_empty_outputs(workers, device):
    def run():
        outputs = to(device, [torch.ones(0, 3)] * 2)
        dist.gather(torch.ones(0, 3).to(device), outputs if dist.get_rank() == 1 else None, 1)
        sync()
        assert [output.cpu().shape for output in outputs] == [(0, 3)] * 2

    workers(2).run(run)


@on_devices
def test_uint8_one_hots_sum_exactly_and_bools_sum_as_or(workers, device):
    def run():
        one_hot = torch.eye(4, dtype=torch.uint8)[dist.get_rank() % 2]
        counts, flags = to(device, [one_hot, one_hot.bool()])
        dist.all_reduce(counts)
        dist.all_reduce(flags)
        assert (counts.dtype, counts.tolist()) == (torch.uint8, [2, 1, 0, 0])
        assert flags.cpu().view(torch.uint8).tolist() == [1, 1, 0, 0]

    workers(3).run(run)


@on_devices
def test_a_scalar_meets_a_vector_of_one(workers, device):
    def run():
        rank = dist.get_rank()
        total, received = (mine(1, device, [1] * rank) for _ in range(2))
        dist.all_reduce(total)
        dist.recv(received, 0) if rank else dist.send(total, 1)
        assert (total.item(), received.item()) == (3, [1, 3][rank])

    workers(2).run(run)


@on_devices
def test_avg_and_stacked_forms(workers, device):
    def run():
        stacked, shard = mine(0, device, (2, 3)), mine(0, device)
        dist.all_gather_into_tensor(stacked, mine(1, device))
        dist.all_reduce(stacked, dist.ReduceOp.AVG)
        dist.reduce_scatter_tensor(shard, stacked)
        assert stacked.tolist() == [[1] * 3, [2] * 3]
        assert shard.tolist() == [2 + 2 * dist.get_rank()] * 3

    workers(2).run(run)


@on_transports
@on_devices
def test_uneven_all_gather_reduce_scatter_and_list_all_to_all(workers, hosts, device):
    def run():
        rank = dist.get_rank()
        pieces = to(device, [torch.zeros(peer, 2) for peer in range(4)])
        dist.all_gather(pieces, mine(0, device, (rank, 2)))
        assert [piece.tolist() for piece in pieces] == [[[peer] * 2] * peer for peer in range(4)]

        shard = mine(0, device, (rank, 2))
        dist.reduce_scatter(shard, pieces)
        assert shard.tolist() == [[4 * rank] * 2] * rank

        received = to(device, [torch.zeros(rank, 2)] * 4)
        dist.all_to_all(received, [piece + 10 * rank for piece in pieces])
        assert [r.tolist() for r in received] == [[[rank + 10 * p] * 2] * rank for p in range(4)]

    workers(4, hosts).run(run)


@on_devices
@pytest.mark.parametrize("with_device", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_coalesced_calls_and_the_coalescing_manager(workers, device, with_device):
    def run():
        options = {"device": torch.device(device)} if with_device else {}
        tensors = [mine(1, device), mine(5, device, (2,))]
        with dist._coalescing_manager(**options):
            for tensor in tensors:
                dist.all_reduce(tensor)
        gathered = [mine(0, device, (6,)), mine(0, device, (4,))]
        with dist._coalescing_manager(async_ops=True, **options) as manager:
            for output, tensor in zip(gathered, tensors, strict=True):
                dist.all_gather_into_tensor(output, tensor)
        manager.wait()
        with dist._coalescing_manager(**options):
            for tensor, whole in zip(tensors, gathered, strict=True):
                dist.reduce_scatter_tensor(tensor, whole)
        assert [tensor.tolist() for tensor in tensors] == [[6] * 3, [22] * 2]

        lists = [[torch.zeros_like(tensor) for tensor in tensors] for _ in range(2)]
        dist.all_gather_coalesced(lists, [mine(1, device), mine(5, device, (2,))])
        assert [[each[0].item() for each in by_rank] for by_rank in lists] == [[1, 5], [2, 6]]

    workers(2).run(run)


@on_devices
def test_async_calls_have_working_handles(workers, device):
    def run():
        first, second = mine(1, device), mine(2, device)
        works = [dist.all_reduce(tensor, async_op=True) for tensor in (first, second)]
        assert works[1].get_future().then(lambda done: done.value()[0] + 1).wait()[0].item() == 6
        while not works[0].is_completed():
            time.sleep(0.001)
        assert works[0].wait() and first.tolist() == [3] * 3

    workers(2).run(run)


def test_a_callback_may_wait_for_another_collective(workers):
    def run():
        def again(done):
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

        time.sleep(0.05 * dist.get_rank())
        future = dist.all_reduce(mine(1, "cpu"), async_op=True).get_future().then(again)
        assert future.wait().tolist() == [6] * 3

    workers(2).run(run)


@on_transports
@on_devices
@pytest.mark.parametrize("count", [0, 5, 3_000_000])
@pytest.mark.parametrize("first", ["isend", "irecv", "batch"])
def test_both_ends_may_start_with_the_same_call(workers, hosts, device, count, first):
    """Ranks 1 and 2 take no part."""

    def run():
        peer = 3 - dist.get_rank()
        sent, received = mine(10, device, (count,)), mine(0, device, (count,))
        calls = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
        if first == "batch":
            works = dist.batch_isend_irecv(calls)
        else:
            works = [c.op(c.tensor, peer) for c in calls[:: 1 if first == "isend" else -1]]
        for work in works:
            work.wait()
        assert (received.cpu() == 10 + peer).all()

    workers(4, hosts).run(run, ranks=[0, 3])


@on_transports
@on_devices
@pytest.mark.intent_only
def test_tags_match_out_of_order_and_equal_tags_in_order(workers, hosts, device):
    def run():
        if dist.get_rank() == 0:
            for value, tag in enumerate([7, 8, 8]):
                dist.send(mine(value, device, (200_000,)), 3, tag=tag)
            sync()
            return
        tensors = [mine(9, device, (200_000,)) for _ in range(3)]
        works = [dist.irecv(t, 0, tag=tag) for t, tag in zip(tensors, [8, 8, 7], strict=True)]
        for index in (1, 0, 2):
            works[index].wait()
        assert [tensor[-1].item() for tensor in tensors] == [1, 2, 0]

    workers(4, hosts).run(run, ranks=[0, 3])


@on_transports
@on_devices
@pytest.mark.intent_only
def test_receive_from_any_source_tells_the_global_rank(workers, hosts, device):
    def run():
        group, tensor = subgroup(1, 2, 3), mine(0, device)
        if dist.get_rank() == 2:
            got = {dist.recv(tensor, group=group): tensor[0].item() for _ in range(2)}
            assert got == {1: 1, 3: 3}
        elif dist.get_rank() != 0:
            dist.send(tensor, 2, group)
        dist.barrier()

    workers(4, hosts).run(run)


@on_devices
def test_a_receive_completes_by_polling_and_by_its_future(workers, device):
    def run():
        first, second = mine(1, device), mine(2, device)
        if dist.get_rank() == 0:
            dist.send(first, 1)
            dist.send(second, 1)
        else:
            work = dist.irecv(first, 0)
            while not work.is_completed():
                time.sleep(0.001)
            dist.irecv(second, 0).get_future().wait()
        assert (first.tolist(), second.tolist()) == ([1] * 3, [2] * 3)
        dist.barrier()

    workers(2).run(run)


@pytest.mark.intent_only
def test_calls_on_xla_tensors_force_no_sync(workers):
    def run():
        rank, tensor, pair = (
            dist.get_rank(),
            mine(1, "xla", (2,)),
            [mine(0, "xla", (2,)) for _ in "ab"],
        )
        before = executions()
        dist.broadcast(tensor, 1)
        dist.reduce(tensor, 0)
        dist.all_gather(pair, tensor)
        dist.gather(tensor, pair if rank == 0 else None, 0)
        dist.scatter(tensor, pair if rank == 0 else None, 0)
        dist.all_to_all_single(pair[0], tensor, [1, 1], [1, 1])
        dist.send(tensor, 1 - rank)
        dist.recv(pair[1], 1 - rank)
        assert executions() == before
        assert pair[1].tolist() == [[2, 2], [4, 4]][rank]

    workers(2).run(run)


@on_transports
@pytest.mark.parametrize("device", [None, "cpu", "xla"])
def test_object_collectives(workers, hosts, device):
    def run():
        rank, options = dist.get_rank(), {"device": device and torch.device(device)}
        objects = [{"rank": rank}, "x" * 1000 * rank]
        dist.broadcast_object_list(objects, 2, **options)
        assert objects == [{"rank": 2}, "x" * 2000]

        gathered, on_root, scattered = [None] * 4, [None] * 4, [None]
        dist.all_gather_object(gathered, "y" * rank)
        dist.gather_object(rank, on_root if rank == 1 else None, 1)
        dist.scatter_object_list(scattered, gathered if rank == 3 else None, 3)
        assert scattered == ["y" * rank] and (rank != 1 or on_root == [0, 1, 2, 3])

        dist.send_object_list([rank, (rank,)], (rank + 1) % 4, **options)
        dist.recv_object_list(objects, (rank - 1) % 4, **options)
        assert objects == [(rank - 1) % 4, ((rank - 1) % 4,)]

    workers(4, hosts).run(run)


@on_transports
@pytest.mark.parametrize("name", ["barrier", "monitored_barrier"])
def test_barriers_wait_for_the_last_rank(workers, hosts, name, tmp_path):
    def run():
        if dist.get_rank() == 3:
            time.sleep(0.2)
            (tmp_path / "arrived").touch()
        getattr(dist, name)(**({"timeout": timedelta(seconds=60)} if name != "barrier" else {}))
        assert (tmp_path / "arrived").exists()

    workers(4, hosts).run(run)


@on_devices
def test_new_subgroups_and_group_roots(workers, device):
    def run():
        group, _ = dist.new_subgroups(2)
        tensor = mine(0, device)
        dist.broadcast(tensor, group=group, group_src=1)
        dist.destroy_process_group(group)
        assert tensor.tolist() == [dist.get_rank() | 1] * 3

    workers(4).run(run)


def test_host_programs_do_not_start_xla_and_groups_can_start_again():
    def run(path, device):
        rank = dist.get_rank()
        dist.destroy_process_group()
        dist.init_process_group("xla_coll", store=dist.FileStore(path), rank=rank, world_size=2)
        tensor = mine(1, device)
        dist.all_reduce(tensor)
        dist.all_gather_object([None] * 2, rank)
        return tensor.tolist(), torch_xla._XLAC._xla_runtime_is_initialized()

    with Workers(2) as ranks:
        path = f"{ranks.directory}/again"
        for device in ("cpu", "xla", "xla"):
            assert ranks.run(run, path, device) == [([3] * 3, device == "xla")] * 2
