"""Stock XLA compiles and runs each module as lowered, and gives the reference result."""

import pytest
import torch

import stock_xla
from reference import KINDS, REDUCIBLE, Case, assert_same_bits, random_case
from stock_xla import REPLICAS, describe
from xla_coll import _C

EVERYONE = list(range(REPLICAS))


@pytest.fixture
def isolated(workers):
    """Runs a function in a worker that uses only stock XLA, where a deadlock cannot end pytest."""
    return workers(1, PJRT_DEVICE="CPU", USE="stock XLA").run


def check(case, members, **options):
    pairs = (case.sources, case.targets) if case.kind == "permute" else ((), ())
    dims = (case.split_dim, case.concat_dim)
    call = describe(case.kind, case.size, case.inputs(0), (), case.op, case.root, dims, pairs)
    module = _C.lower(call, members, REPLICAS, **options)
    inputs = [case.inputs(members.index(r) if r in members else 9) for r in EVERYONE]
    results = stock_xla.run(module, inputs, case.expected(0))
    for rank, replica in enumerate(members):
        assert_same_bits(results[replica], case.expected(rank), case)


@pytest.mark.parametrize("kind", KINDS)
def test_generated_calls(isolated, kind):
    def run():
        check(random_case(0, 4, kind, every_dtype=True), EVERYONE)
        for seed, members in enumerate([EVERYONE, [3, 1], [2], EVERYONE, [0, 2]]):
            check(random_case(seed, len(members), kind), members)

    isolated(run)


@pytest.mark.parametrize("option", ["pin_layout", "reduces_in_float32"])
@pytest.mark.parametrize("kind", KINDS)
def test_generated_calls_in_their_other_forms(isolated, kind, option):
    def run():
        for seed, members in enumerate([[2, 0, 3, 1], [3, 1], [2], EVERYONE]):
            check(random_case(10 + seed, len(members), kind), members, **{option: True})

    isolated(run)


@pytest.mark.parametrize("op", ["sum", "avg", "product", "min", "max"])
@pytest.mark.parametrize("kind", ["all_reduce", "reduce_scatter"])
def test_integers_are_combined_by_each_rank_where_reductions_round(isolated, kind, op):
    dtypes = [torch.int8, torch.uint8, torch.int32, torch.int64]
    case = Case(kind, 4, [(dtype, (2, 8)) for dtype in dtypes], op=op, split_dim=1)
    isolated(lambda: check(case, EVERYONE, reduces_in_float32=True))


@pytest.mark.parametrize("op", REDUCIBLE)
@pytest.mark.parametrize("kind", ["all_reduce", "reduce_scatter"])
def test_every_reduction_of_every_dtype(isolated, kind, op):
    isolated(check, random_case(3, 4, kind, op, every_dtype=True), EVERYONE)


@pytest.mark.parametrize("kind", ["all_reduce", "broadcast", "reduce", "permute"])
def test_groups_that_do_not_divide_the_replicas(isolated, kind):
    isolated(check, random_case(4, 3, kind, "max"), [0, 1, 3])


def test_calls_that_portable_hlo_cannot_say_are_refused_by_name():
    tensors = [torch.zeros(3)]
    with pytest.raises(ValueError, match="all_gather: a group of 3 ranks does not divide the 4"):
        _C.lower(describe("all_gather", 3, tensors), [0, 1, 2], REPLICAS)
    with pytest.raises(ValueError, match="recv: receiving from any source has no portable HLO"):
        _C.lower(describe("recv", 4, like=tensors, peer=-1), EVERYONE, REPLICAS)


def test_send_and_recv_are_the_same_one_pair_permute(isolated):
    """Stock XLA runs one module on all replicas, so each end runs by itself."""

    def run():
        tensors = [torch.ones(2, 3), torch.ones(4)]
        send = _C.lower(describe("send", 2, tensors, peer=0), [1, 3], REPLICAS, rank=1)
        recv = _C.lower(describe("recv", 2, like=tensors, peer=1), [1, 3], REPLICAS, rank=0)
        assert stock_xla.run(send, [tensors] * REPLICAS, []) == [[]] * REPLICAS
        received = stock_xla.run(recv, [[]] * REPLICAS, tensors)
        assert_same_bits(received[1], [torch.zeros_like(tensor) for tensor in tensors])
        for module in (send, recv):
            header, data = [it for it in stock_xla.text(module) if " collective-permute(" in it]
            assert "s32[1]" in header and "f32[10]" in data
            assert all("source_target_pairs={{3,1}}" in line for line in (header, data))

    isolated(run)


def test_uneven_all_to_all(isolated):
    """Rank 2's module. The others, running it too, send pieces that are as long as it expects."""

    def run():
        pieces = [[torch.arange(n) + 10 * r for n in (1, 0, 5, 7)] for r in EVERYONE]
        expected = [each[2][:n] for each, n in zip(pieces, (3, 0, 5, 1), strict=True)]
        call = describe("all_to_all_uneven", 4, pieces[2], expected)
        module = _C.lower(call, EVERYONE, REPLICAS, rank=2, capacity=9)
        assert_same_bits(stock_xla.run(module, pieces, expected)[2], expected)

    isolated(run)


def test_ragged_all_to_all(isolated):
    def run():
        rows = torch.arange(1.0, 97).view(4, 4, 3, 2)
        counts = torch.arange(16).view(4, 4) * 5 // 3 % 4
        inputs = list(zip(rows, counts, strict=True))
        module = _C.lower(describe("all_to_all_ragged", 4, inputs[0]), EVERYONE, REPLICAS)
        for rank, results in enumerate(stock_xla.run(module, inputs, inputs[0])):
            counted = torch.arange(3)[:, None] < counts[:, rank, None, None]
            assert_same_bits(results, [rows[:, rank].where(counted, 0), counts[:, rank]])

    isolated(run)
