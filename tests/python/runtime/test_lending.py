"""Large calls of a graph, whose operands the ranks of a host read in each other's heaps."""

import ctypes
import os
import resource
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_xla
from torch_xla.utils import dlpack

from spmd_support import data
from xla_coll import testing

ELEMENTS = 12 << 14  # divides among 2, 3 and 4 ranks


def borrowed_heaps():
    maps = Path("/proc/self/maps").read_text().splitlines()
    return sum("xla_coll heap" in line and " r--s " in line for line in maps)


def exchange(elements):
    """Each operand is overwritten in the same graph, as soon as the call has returned."""
    rank, size = dist.get_rank(), dist.get_world_size()
    inputs = [data(elements, seed=elements + each) for each in range(size)]
    operand = inputs[rank].to("xla") + 0
    gathered, swapped, part = (
        torch.empty(count, device="xla") for count in (size * elements, elements, elements // size)
    )
    dist.all_gather_into_tensor(gathered, operand)
    dist.all_to_all_single(swapped, operand.mul_(2))
    dist.reduce_scatter_tensor(part, operand.mul_(2))
    dist.all_reduce(operand.mul_(2))
    torch_xla.sync()
    assert torch.equal(gathered.cpu(), torch.cat(inputs))
    assert torch.equal(swapped.cpu(), 2 * torch.cat([each.chunk(size)[rank] for each in inputs]))
    assert torch.equal(part.cpu(), 4 * sum(inputs).chunk(size)[rank])
    assert torch.equal(operand.cpu(), 8 * sum(inputs))


@pytest.mark.parametrize("ranks", [2, 3])
def test_results_are_exact_while_heaps_grow(ranks):
    def run():
        for factor in (1, 40, 1):
            exchange(factor * ELEMENTS)
        return borrowed_heaps()

    assert testing.run(run, ranks=ranks, fresh=True) == [ranks - 1] * ranks


def test_all_groups_share_one_mapping_of_a_heap():
    def run():
        for factor, group in [(1, dist.new_group()), (40, dist.new_group()), (1, None)]:
            dist.all_reduce(tensor := torch.ones(factor * ELEMENTS).to("xla") + 1, group=group)
            assert tensor.cpu().unique().tolist() == [4]
        return borrowed_heaps()

    assert testing.run(run, fresh=True) == [1, 1]


def test_a_dead_ranks_heap_is_given_back_with_no_call():
    def borrow():
        dist.all_reduce(tensor := torch.ones(ELEMENTS).to("xla") + 1)
        assert tensor.cpu().unique().tolist() == [6]
        return borrowed_heaps()

    def await_one_heap():
        while borrowed_heaps() != 1:
            time.sleep(0.05)

    with testing.Workers(3) as ranks:
        assert ranks.run(borrow) == [2, 2, 2]
        ranks.processes[2].kill()
        ranks.run(await_one_heap, ranks=[0, 1], limit=20)


def test_without_shared_memory_nothing_is_lent():
    def run():
        exchange(ELEMENTS)
        return "xla_coll heap" in Path("/proc/self/maps").read_text()

    assert testing.run(run, fresh=True, env={"XLA_COLL_SHM": "0"}) == [False, False]


def test_a_rank_whose_address_space_is_limited_maps_no_heap():
    def run():
        if dist.get_rank() == 0:
            resource.setrlimit(resource.RLIMIT_AS, (2**45, 2**45))
        exchange(ELEMENTS)
        return borrowed_heaps()

    assert testing.run(run, fresh=True)[0] == 0


def test_a_forked_child_cannot_change_its_parents_tensors():
    def run():
        tensor = data(ELEMENTS).to("xla") + 1
        torch_xla.sync(wait=True)
        address = torch_xla._XLAC._unsafe_buffer_pointer(tensor)
        if (child := os.fork()) == 0:
            ctypes.memset(address, 0xFF, tensor.nbytes)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        dist.all_reduce(tensor)
        assert torch.equal(tensor.cpu(), 2 * (data(ELEMENTS) + 1))

    testing.run(run)


@pytest.mark.parametrize("elements", [4, 4096, ELEMENTS])
def test_a_host_view_keeps_its_values_in_a_forked_child(elements):
    def run():
        tensor = data(elements).to("xla") + 1
        torch_xla.sync(wait=True)
        view, expected = torch.from_dlpack(dlpack.to_dlpack(tensor)), data(elements) + 1
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reader, 1)
            os._exit(0 if torch.equal(view, expected) else 1)
        view.fill_(7)
        assert tensor.cpu().unique().tolist() == [7]
        del tensor, view
        (data(elements, seed=1).to("xla") + 1).cpu()
        os.write(writer, b".")
        assert os.waitpid(child, 0)[1] == 0
        os.close(reader), os.close(writer)

    testing.run(run)


def test_a_fork_copies_only_what_has_a_host_view():
    def private_mib():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) >> 10

    def copied_mib():
        before = private_mib()
        if (child := os.fork()) == 0:
            os._exit(max(0, private_mib() - before))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def run():
        tensors = [torch.ones(1).to("xla").expand(8 << 20) + each for each in (2, 3, 4)]
        torch_xla.sync(wait=True)
        view = torch.from_dlpack(dlpack.to_dlpack(tensors[1]))
        assert 28 < copied_mib() < 40
        del view
        assert copied_mib() < 8

    testing.run(run)


def test_a_forked_child_cannot_take_a_host_view():
    def run():
        tensor = data(ELEMENTS).to("xla") + 1
        torch_xla.sync(wait=True)
        if (child := os.fork()) == 0:
            try:
                dlpack.to_dlpack(tensor)
            except RuntimeError as error:
                os._exit(0 if "take the view before the fork" in str(error) else 1)
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0

    testing.run(run)


def test_a_lender_that_dies_is_named():
    def run():
        exchange(ELEMENTS)
        with pytest.raises(dist.DistBackendError, match="rank 1 died"):
            exchange(ELEMENTS)

    testing.run(run, faults=[testing.Kill(1, op="all_reduce", call=2)])
