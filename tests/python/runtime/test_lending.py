"""Large calls of a graph, whose operands the ranks of a host read in each other's heaps."""

import ctypes
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_xla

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


def test_a_lender_that_dies_is_named():
    def run():
        exchange(ELEMENTS)
        with pytest.raises(dist.DistBackendError, match="rank 1 died"):
            exchange(ELEMENTS)

    testing.run(run, faults=[testing.Kill(1, op="all_reduce", call=2)])
