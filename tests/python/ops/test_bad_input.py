"""Bad input is refused by name before anything is sent or overwritten."""

import re

import pytest
import torch
import torch.distributed as dist

import xla_coll
from ranks import DEVICES, mine, subgroup

ops = torch.ops.xla_coll

# `z(*shape)` makes zeros on the device under test.
MISTAKES = {
    "all_gather_coalesced_out: outputs has 1 tensors, but inputs has 2": lambda z: (
        ops.all_gather_coalesced_out([z(4)], [z(2), z(2)])
    ),
    "outputs[1] has shape [9, 5], but inputs[1] of shape [4, 5] gathered over 2 ranks along dim 0 "
    "needs [8, 5]": lambda z: ops.all_gather_coalesced_out([z(2), z(9, 5)], [z(1), z(4, 5)]),
    "outputs[0] has dtype int32, but inputs[0] has float32": lambda z: ops.all_reduce_coalesced_out(
        [z(2).int()], [z(2)]
    ),
    "all_gather_coalesced: dim is -3, but inputs[1] has shape [2, 2]": lambda z: (
        ops.all_gather_coalesced([z(1, 1, 1), z(2, 2)], -3)
    ),
    "all_to_all_coalesced: concat_dim is 1": lambda z: ops.all_to_all_coalesced([z(2)], 0, 1),
    "whose dim 0 is not divisible by the group's 2 ranks": lambda z: ops.reduce_scatter_coalesced(
        [z(3)]
    ),
    "scatter_coalesced: inputs[0] is 0-d": lambda z: ops.scatter_coalesced([z()], 0),
    "broadcast_coalesced: root is 2, but the group has ranks 0 to 1": lambda z: (
        ops.broadcast_coalesced([z(1)], 2)
    ),
    "root is 4294967296, which is out of range": lambda z: ops.gather_coalesced([z(1)], 2**32),
    "send: dst is -1": lambda z: ops.send([z(1)], -1),
    "op is 'mean', but must be sum": lambda z: ops.all_reduce_coalesced([z(1)], "mean"),
    "op 'band' is not defined for inputs[0] of dtype float32": lambda z: ops.all_reduce_coalesced(
        [z(1)], "band"
    ),
    "op 'avg' is not defined for inputs[0] of dtype bool": lambda z: ops.all_reduce_coalesced(
        [z(1).bool()], "avg"
    ),
    "targets names rank 1 twice": lambda z: ops.permute_coalesced([z(1)], [0, 1], [1, 1]),
    "counts is float32[2], but needs": lambda z: ops.all_to_all_ragged([z(2, 3), z(2)]),
    "outputs[0] and outputs[1] overlap": lambda z: ops.all_reduce_coalesced_out(
        [(flat := z(5))[:3], flat[2:]], [z(3), z(3)]
    ),
    "outputs[0] and outputs[2] overlap": lambda z: ops.all_reduce_coalesced_out(
        [same := z(1), z(1), same], [z(1), z(1), z(1)]
    ),
    "_out: outputs[0] and outputs[1] overlap": lambda z: ops.all_reduce_coalesced_out(
        [(grid := z(3, 3))[:, 1], grid[1]], [z(3), z(3)]
    ),
    "an output requires grad": lambda z: ops.all_reduce_coalesced_out(
        [z(1).requires_grad_()], [z(1)]
    ),
    "is on meta": lambda z: ops.all_reduce_coalesced([z(1), torch.zeros(1, device="meta")]),
    "this rank is in no xla_coll group of that name": lambda z: ops.all_reduce_coalesced(
        [z(1)], "sum", "nonesuch"
    ),
    "bucket_cap_mb is 0": lambda z: xla_coll.all_reduce_coalesced([z(1)], bucket_cap_mb=0),
    "inputs[1] has shape [3]": lambda z: xla_coll.reduce_scatter_coalesced(
        [z(2), z(3)], bucket_cap_mb=1e-9
    ),
    "inputs has 65537 tensors; the limit is 65536": lambda z: ops.all_reduce_coalesced(
        [z(1)] * 65537
    ),
    "more than the limit of 1024 GiB": lambda z: ops.all_reduce_coalesced([z(1).expand(2**39)]),
    "all_gather: tensor_list has 1 tensors": lambda z: dist.all_gather([z(1)], z(1)),
    "all_gather: outputs 0 and 1 overlap": lambda z: dist.all_gather([z(1)] * 2, z(1)),
    "all_gather_into_tensor: the output has shape [3]": lambda z: dist.all_gather_into_tensor(
        z(3), z(1)
    ),
    "reduce_scatter_tensor: the input has shape [3]": lambda z: dist.reduce_scatter_tensor(
        z(1), z(3)
    ),
    "scatter: scatter_list[1] is": lambda z: dist.scatter(z(1), [z(1), z(2)], 0),
    "input_split_sizes is [1, 1], but": lambda z: dist.all_to_all_single(
        z(2), z(3), [1, 1], [1, 1]
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_named_and_leaves_the_group_usable(workers, device, message):
    def run():
        if dist.get_rank() == 0:
            with pytest.raises(ValueError, match=re.escape(message)):
                MISTAKES[message](lambda *shape: torch.zeros(shape).to(device))
        assert xla_coll.all_reduce_coalesced(mine(1, device)).tolist() == [3] * 3

    workers(2).run(run)


def test_outputs_are_untouched_when_a_later_one_is_wrong(workers):
    def run():
        good = mine(5, "xla")
        with pytest.raises(ValueError, match=r"outputs\[1\] is on cpu, but the call's first"):
            ops.all_reduce_coalesced_out([good, torch.zeros(3)], [mine(0, "xla"), mine(0, "xla")])
        assert good.tolist() == [5 + dist.get_rank()] * 3

    workers(2).run(run)


def test_host_tensors_that_cannot_be_sent_or_written_are_refused(workers):
    def run():
        with pytest.raises(ValueError, match="not a dense tensor"):
            xla_coll.broadcast_coalesced(torch.ones(2).to_sparse(), 0)
        # As for Gloo, PyTorch refuses this before it reaches the backend.
        with pytest.raises(NotImplementedError, match=r"c10d::broadcast_.*SparseCPU"):
            dist.broadcast(torch.ones(2).to_sparse(), 0)
        with pytest.raises(ValueError, match="overlaps itself"):
            dist.all_reduce(torch.ones(1).expand(4))
        with pytest.raises(ValueError, match="float8_e5m2fnuz, which is not supported"):
            dist.all_reduce(torch.empty(2, dtype=torch.float8_e5m2fnuz))

    workers(2).run(run)


@pytest.mark.parametrize("bytes_left", [0, 4, None], ids=["freed", "shrunk", "ZeroTensor"])
def test_host_tensors_without_memory_are_refused(workers, bytes_left):
    def run():
        bad, good = torch.ones(2), torch.ones(2)
        calls = [
            lambda: dist.all_reduce(bad),
            lambda: dist.all_reduce(bad, async_op=True),
            lambda: dist.all_gather_into_tensor(bad, torch.ones(1)),
            lambda: dist.all_gather([good, bad], torch.ones(2)),
            lambda: dist.reduce_scatter(torch.ones(2), [good, bad]),
            lambda: dist.send(bad, 1),
            lambda: dist.recv(bad, 1),
        ]
        if bytes_left is None:
            bad = torch._efficientzerotensor(2)
        else:
            bad.untyped_storage().resize_(bytes_left)
            calls.append(lambda: ops.all_reduce_coalesced([bad]))
        for call in calls if dist.get_rank() == 0 else []:
            with pytest.raises(ValueError, match="has no memory for its elements"):
                call()
        dist.all_reduce(good)
        assert good.tolist() == [2, 2]

    workers(2).run(run)


def test_a_rank_outside_the_group_is_refused(workers):
    def run():
        group = subgroup(0)
        if dist.get_rank() == 1:
            with pytest.raises(ValueError, match="this rank is not a member of group"):
                xla_coll.all_gather_coalesced(mine(0, "xla"), group=group)

    workers(2).run(run)
