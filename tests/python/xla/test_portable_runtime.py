"""XLA_COLL_LOWERING=portable: what stock XLA leaves of our modules, and what it would refuse."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm

import xla_coll
from ranks import mine, subgroup, sync
from xla_coll.testing import Workers

COLLECTIVE = re.compile(r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\(")


@pytest.fixture(scope="module")
def dumping(tmp_path_factory):
    """Runs a function on two ranks, and gives each rank's graph as stock XLA optimised it."""
    directory = tmp_path_factory.mktemp("dumps")

    def start():
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={directory}/{dist.get_rank()}"

    def optimised(function):
        dumps = Path(directory, str(dist.get_rank()))
        sync()
        before = set(dumps.glob("*after_optimizations.txt"))
        function()
        sync(wait=True)
        texts = [path.read_text() for path in set(dumps.glob("*after_optimizations.txt")) - before]
        (text,) = filter(COLLECTIVE.search, texts)
        return text[text.index("\nENTRY") :]

    with Workers(2, env={"XLA_COLL_LOWERING": "portable"}) as ranks:
        ranks.run(start)
        yield lambda function: ranks.run(optimised, function)


def test_dropped_results_and_sends_survive_in_order(dumping):
    def run():
        x = mine(1, "xla", (4,))
        xla_coll.reduce_coalesced(x, 0)
        xla_coll.gather_coalesced(x, 0)
        dist.send(x, 1) if dist.get_rank() == 0 else dist.recv(x.clone(), 0)
        xla_coll.scatter_coalesced(x, 1)
        xla_coll.all_to_all_coalesced(x)
        xla_coll.broadcast_coalesced(x, 1)
        xla_coll.broadcast_coalesced(x, 1)

    kept = (
        "all-reduce all-gather collective-permute collective-permute reduce-scatter all-to-all "
        "all-reduce all-reduce"
    )
    for text in dumping(run):
        assert COLLECTIVE.findall(text) == kept.split()


def test_constants_are_not_folded(dumping):
    def run():
        constant = (torch.ones if dist.get_rank() == 0 else torch.zeros)(2, device="xla")
        results = [
            xla_coll.all_reduce_coalesced(constant),
            xla_coll.reduce_scatter_coalesced(constant),
            xla_coll.all_gather_coalesced(constant),
            xla_coll.all_to_all_coalesced(constant),
        ]
        assert [each.tolist() for each in results] == [[1, 1], [1], [1, 1, 0, 0], [1, 0]]

    for text in dumping(run):
        assert len(COLLECTIVE.findall(text)) == 4


def test_order_adds_no_pass_over_the_data_of_a_variadic_instruction(dumping):
    def run():
        lists = [[mine(1, "xla", (1000,)), mine(2, "xla", (2000,))] for _ in range(3)]
        results = [
            xla_coll.all_gather_coalesced(lists[0]),
            xla_coll.all_reduce_coalesced(lists[1]),
            xla_coll.reduce_scatter_coalesced(lists[2]),
        ]
        sync()
        del results

    for text in dumping(run):
        opcodes = re.findall(r"= f32\[\d{3,}\]\S* ([\w-]+)\(", text)
        assert set(opcodes) == {"parameter", "get-tuple-element"}


@pytest.mark.parametrize("pin_layout", [False, True])
def test_only_pin_layout_pins(dumping, pin_layout):
    def run():
        x = mine(1, "xla", (4, 4)).requires_grad_()
        xla_coll.all_gather_coalesced(x, 1, pin_layout=pin_layout).sum().backward()
        xla_coll.all_reduce_coalesced(x.grad, out=x.grad, pin_layout=pin_layout)
        xla_coll.all_to_all_coalesced(x.grad, pin_layout=pin_layout)

    for text in dumping(run):
        lines = [line for line in text.splitlines() if COLLECTIVE.search(line)]
        assert ["constrain_layout=true" in line for line in lines] == [pin_layout] * 4


def test_the_collectives_of_torch_xla_pin_nothing(dumping):
    def run():
        x = mine(1, "xla", (4, 4))
        xm.all_reduce("sum", xm.all_gather(x))
        xm.reduce_scatter("sum", xm.all_to_all(x, 0, 1, 2), 1.0, 0, 2)
        xm.collective_broadcast([x])

    for text in dumping(run):
        assert len(COLLECTIVE.findall(text)) == 5 and "constrain_layout" not in text


def test_pinned_and_unpinned_calls_go_into_different_graphs(workers):
    def both(x):
        return xla_coll.all_reduce_coalesced(xla_coll.all_reduce_coalesced(x, pin_layout=True))

    def run():
        x = mine(1, "xla", (2, 2))
        assert both(both(x)).tolist() == [[24] * 2] * 2
        with pytest.raises(Exception, match="all_reduce: pin_layout is False, unlike that of an"):
            torch.compile(both, backend="openxla")(x)
        assert xla_coll.all_reduce_coalesced(x).tolist() == [[3] * 2] * 2

    workers(2, XLA_COLL_LOWERING="portable").run(run)


@pytest.mark.parametrize("pin_layout", [False, True])
def test_ranks_whose_graphs_favour_different_layouts_agree(workers, pin_layout):
    def run():
        rank, square = dist.get_rank(), torch.arange(16.0).view(4, 4)
        x = square.to("xla") if rank == 0 else square.t().contiguous().to("xla").t()
        ops = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
        results = [getattr(xla_coll, f"{op}_coalesced")(x, pin_layout=pin_layout) for op in ops]
        results = [each.t().clone() if rank == 1 else each for each in results]
        own = square.chunk(2)[rank]
        expected = [2 * square, square.repeat(2, 1), 2 * own, own.repeat(2, 1)]
        for result, wanted in zip(results, expected, strict=True):
            assert torch.equal(result.cpu(), wanted.t() if rank == 1 else wanted)

    workers(2, XLA_COLL_LOWERING="portable").run(run)


def test_what_an_accelerator_would_refuse_is_refused_by_name(workers):
    def run():
        x, pair, rank = mine(1, "xla"), subgroup(0, 1), dist.get_rank()
        with pytest.raises(ValueError, match="recv: receiving from any source has no portable"):
            dist.recv(x)
        with pytest.raises(ValueError, match="send: a message from a rank to itself"):
            torch.ops.xla_coll.send([x], rank)
        if rank < 2:
            with pytest.raises(
                ValueError, match="a group of 2 ranks does not divide the 3 replicas"
            ):
                xla_coll.all_gather_coalesced(x, group=pair)
            assert xla_coll.all_reduce_coalesced(x, group=pair).tolist() == [3] * 3

    workers(3, XLA_COLL_LOWERING="portable").run(run)


def test_an_unknown_lowering_is_refused():
    def run():
        with pytest.raises(ValueError, match="XLA_COLL_LOWERING is 'fast', but must be intent or"):
            dist.init_process_group("xla_coll", store=dist.HashStore(), rank=0, world_size=1)

    with Workers(1, env={"XLA_COLL_LOWERING": "fast"}, timeout=None) as alone:
        alone.run(run)
