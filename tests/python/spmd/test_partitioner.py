"""Graphs that XLA's partitioner, left to itself, gets wrong or aborts on."""

import json
import tempfile

import pytest
import torch
import torch_xla
import torch_xla.distributed.spmd as xs

import xla_coll
from spmd_support import SPMD, data, grid, line, sharded
from xla_coll import testing


@pytest.fixture(params=["4 processes", "4 devices in one"])
def run_on_four(request, workers):
    if request.param == "4 processes":
        return workers(4, **SPMD).run
    return lambda function: testing.run(
        function, ranks=1, mode="spmd", env={"CPU_NUM_DEVICES": "4"}
    )


def assert_equal(results, expected):
    torch_xla.sync(wait=True)
    for index, (result, whole) in enumerate(zip(results, expected, strict=True)):
        for shard in xs.XLAShardedTensor(result).local_shards:
            part = whole[... if shard.indices is ... else tuple(shard.indices)]
            assert torch.equal(shard.data[tuple(map(slice, part.shape))], part), index


def convolve(x, weight, gradient, groups):
    """The result, and the gradients of both operands."""
    ones = [1] * (x.dim() - 2)
    options = (ones, ones, ones, False, [0] * len(ones), groups)
    backward = torch.ops.aten.convolution_backward(
        gradient, x, weight, None, *options, [True, True, False]
    )
    return [torch.convolution(x, weight, None, *options), *backward[:2]]


def operands(spatial_dims, groups):
    x = data(4, 4, *[6] * spatial_dims)
    return x, data(4, 4 // groups, *[3] * spatial_dims, seed=1), data(*x.shape, seed=2)


def test_a_convolution_counts_replicated_tiles_once(run_on_four):
    def run():
        results, expected = [], []
        for spatial_dims, groups, *specs in [
            (1, 1, (None, 1, 0), (None, None, 1), (None, None, 0)),
            (1, 1, (None, None, 0), (1, None, None), (None, 1, None)),
            (2, 1, (None, None, 0, None), (None, None, 1, None), (None, None, 0, None)),
            (2, 4, (0, None, None, None), (None,) * 4, (0, None, None, None)),
            (3, 1, (None, 0, None, 1, None), (None, None, None, 1, None), (0, *[None] * 4)),
        ]:
            whole = operands(spatial_dims, groups)
            parts = [sharded(each, grid(), spec) for each, spec in zip(whole, specs, strict=True)]
            results += convolve(*parts, groups)
            expected += convolve(*whole, groups)
        assert_equal(results, expected)

    run_on_four(run)


@pytest.mark.parametrize("groups", [1, 4])
def test_data_parallel_convolutions_gather_no_activations(workers, groups):
    def gathers():
        with tempfile.TemporaryDirectory() as directory:
            trace = json.dumps(json.loads(xla_coll.dump_trace(directory).read_text()))
        return trace.count("all_gather(float32")

    def run():
        x, weight, gradient = whole = operands(2, groups)
        x, gradient = (sharded(each, line(), (0, None, None, None)) for each in (x, gradient))
        before = gathers()
        assert_equal(convolve(x, weight.to("xla"), gradient, groups), convolve(*whole, groups))
        assert gathers() <= before

    workers(4, **SPMD).run(run)


def test_a_scatter_takes_indices_that_the_mesh_does_not_divide(run_on_four):
    def scatter(x, rows, updates):
        return [
            x.index_add(0, rows, updates),
            x.index_put((rows,), updates),
            x.index_put((rows,), updates, accumulate=True),
            x.scatter_add(0, rows[:, None].expand(-1, 3), updates),
        ]

    def run():
        x, rows, updates = data(8, 3), torch.tensor([7, 0, 2, 5, 3]), data(5, 3, seed=1)
        results, expected = [], []
        for spec in [(0,), ((0, 1),)]:
            results += scatter(x.to("xla"), sharded(rows, grid(), spec), updates.to("xla"))
            expected += scatter(x, rows, updates)
        assert_equal(results, expected)

    run_on_four(run)
