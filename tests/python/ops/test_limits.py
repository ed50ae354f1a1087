"""The large calls that users bring work, and the profiler sees calls."""

import resource
import time

import pytest
import torch
import torch.distributed as dist

import xla_coll
from ranks import DEVICES, mine
from xla_coll.testing import Workers


@pytest.mark.parametrize("device", DEVICES)
def test_thousands_of_tensors_in_one_call(device):
    count = 10_000 if device == "cpu" else 2_000  # XLA compiles in quadratic time

    def run():
        inputs = [mine(2 * index, device, (2,)) for index in range(count)]
        results = xla_coll.all_gather_coalesced(inputs)
        for index, result in enumerate(results):
            assert result.tolist() == [2 * index] * 2 + [2 * index + 1] * 2

    with Workers(2) as ranks:
        ranks.run(run)


def test_outputs_that_are_columns_of_one_matrix_take_linear_time(workers):
    def seconds_for_each(count):
        matrix = mine(0, "cpu", (3, count))
        columns = list(matrix.unbind(1))
        began = time.process_time()
        xla_coll.all_reduce_coalesced(columns, out=columns)
        seconds = time.process_time() - began
        assert matrix.unique().tolist() == [1]
        return seconds / count

    def run():
        few, many = (min(seconds_for_each(count) for _ in range(2)) for count in (500, 10_000))
        assert many < 4 * few

    workers(2).run(run)


@pytest.mark.parametrize("device", DEVICES)
def test_the_two_that_overlap_are_found_among_many_columns(workers, device):
    def run():
        matrix = torch.zeros(4, 50, device=device)
        outputs = [matrix[:2, column] for column in range(50)]
        outputs[9] = matrix[1:3, 41]
        with pytest.raises(ValueError, match=r"outputs\[9\] and outputs\[41\] overlap"):
            xla_coll.all_reduce_coalesced([mine(0, device, (2,))] * 50, out=outputs)

    workers(2).run(run)


def test_a_tensor_of_over_four_gib_needs_no_second_copy():
    count, device = 2**29 + 1000, "xla"

    def run():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        shard = mine(1, device, (1,), torch.int64).expand(count // 2).contiguous()
        whole = xla_coll.all_gather_coalesced(shard)
        del shard
        probes = (
            whole[count // 2 - 1 : count // 2 + 1].tolist(),
            whole[-1].item(),
            whole.sum().item(),
        )
        assert probes == ([1, 2], 2, 3 * count // 2)
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
        # The peer's shard is read where it lies, so its pages count as resident here too.
        own, borrowed = 1.5 * whole.nbytes, 0.5 * whole.nbytes
        assert grown < 1.15 * own + borrowed

    with Workers(2) as ranks:
        ranks.run(run)


@pytest.mark.parametrize("device", DEVICES)
def test_collectives_show_in_the_profiler_with_their_sizes(workers, device):
    def run():
        tensor = mine(0, device, (5, 7))
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(tensor)
            dist.broadcast(tensor, 0, async_op=True).wait()
        tensor.cpu()
        shapes = {event.name: event.input_shapes for event in profile.events()}
        assert shapes["xla_coll:all_reduce"] == shapes["xla_coll:broadcast"] == [[5, 7]]

    workers(2).run(run)
