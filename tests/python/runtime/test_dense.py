"""Large matrix products and column sums, for which our runtime has its own kernels."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_xla

from spmd_support import data, line, sharded
from xla_coll import testing


def operands():
    """Each way to store two stacks, of sizes that no kernel's block divides."""
    for seed, (batch, left, right) in enumerate(
        itertools.product([(), (3,)], [False, True], [False, True])
    ):
        lhs = data(*batch, *((131, 257) if left else (257, 131)), seed=seed)
        rhs = data(*batch, *((193, 131) if right else (131, 193)), seed=-seed)
        yield lhs, rhs, left, right


def products(device):
    results = []
    for lhs, rhs, left, right in operands():
        lhs, rhs = lhs.to(device), rhs.to(device)
        lhs, rhs = lhs.mT if left else lhs, rhs.mT if right else rhs
        shared = lhs @ (rhs + 1)
        results += [lhs @ rhs, ((lhs + 1) @ rhs).mT, shared, shared.mT + 1]
    weight = data(193, 131).to(device).requires_grad_()
    inputs = data(2, 128, 131, seed=1).to(device).requires_grad_()
    torch.nn.functional.linear(inputs, weight).backward(data(2, 128, 193, seed=2).to(device))
    heads = data(2, 64, 4, 64).to(device)
    others = [
        torch.einsum("bqhd,bkhd->bhqk", heads, heads + 1),
        torch.einsum("bqhd,bkhd->qk", heads, heads + 1),
        data(128, 128).double().to(device) @ data(128, 128, seed=1).double().to(device),
    ]
    terms = data(3, 67, 5, 1031).to(device)
    others += [terms.sum(axes) for axes in [1, (0, 1), (2, 1), (1, 3), 3]]
    others += [terms.amax(1), terms.transpose(1, 3).sum(1), terms[:, :1].expand_as(terms).sum(1)]
    return [*results, weight.grad, inputs.grad, *others]


def compare_products():
    results = products("xla")
    dist.all_reduce(results[0])  # so that a rehearsal takes two stages
    torch_xla.sync()
    expected = products("cpu")
    expected[0] *= dist.get_world_size()
    for index, (result, reference) in enumerate(zip(results, expected, strict=True)):
        assert torch.equal(result.cpu(), reference), index


@pytest.mark.parametrize(
    ("env", "fast_kernels"),
    [
        ({}, True),
        ({"XLA_COLL_LOWERING": "portable"}, True),
        ({"XLA_COLL_FAST_KERNELS": "0"}, False),
    ],
    ids=["intent", "portable", "off"],
)
def test_products_are_exact_however_they_are_stored(env, fast_kernels, tmp_path):
    testing.run(compare_products, fresh=True, env={"XLA_COLL_CACHE_DIR": str(tmp_path), **env})
    compiled = [path.read_bytes() for path in Path(tmp_path).rglob("?" * 16) if path.is_file()]
    assert compiled
    for kernel in (b"xla_coll_matmul", b"xla_coll_column_sum"):
        is_used = fast_kernels and not (b"sum" in kernel and "XLA_COLL_LOWERING" in env)
        assert any(kernel in entry for entry in compiled) == is_used


def test_special_values_give_what_xlas_own_code_gives():
    def run():
        results = []
        tiny = 2.0**-130
        for special, other in [
            (tiny, 2.0**100),  # a subnormal operand
            (2.0**-70, 2.0**-70),  # a subnormal product
            (float("nan"), 0),
            (float("inf"), 0),
            (float("inf"), -1),
            (2.0**127, 2),
            (-0.0, 1),
        ]:
            lhs, rhs = torch.zeros(512, 256), torch.full((256, 256), float(other))
            lhs[::5, 3] = lhs[-1, -1] = special  # in every tile
            lhs, rhs = lhs.to("xla"), rhs.to("xla")
            results += [each.cpu() for each in (lhs @ rhs, rhs @ lhs.T, lhs.sum(0))]
        return results

    ours, xlas = (
        testing.run(run, ranks=1, fresh=True, env={"XLA_COLL_FAST_KERNELS": fast})[0]
        for fast in "10"
    )
    torch.testing.assert_close(ours, xlas, rtol=0, atol=0, equal_nan=True)


def test_a_long_column_sum_does_not_stall():
    def add_up():
        terms = torch.full((1 << 20, 16), 0.1)
        torch.testing.assert_close(terms.to("xla").sum(0).cpu(), terms.double().sum(0).float())

    testing.run(add_up)


def test_products_of_shards_are_exact():
    def multiply():
        lhs, rhs = data(256, 512), data(512, 384, seed=1)
        mesh = line()
        for specs in [(("x", None), (None, None)), ((None, "x"), ("x", None))]:
            product = sharded(lhs, mesh, specs[0]) @ sharded(rhs, mesh, specs[1])
            assert torch.equal(product.cpu(), lhs @ rhs)

    testing.run(multiply, mode="spmd")
