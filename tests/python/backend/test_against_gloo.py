"""Generated sequences of calls give what Gloo gives, on host tensors and on XLA tensors."""

import math
import random

import pytest
import torch
import torch.distributed as dist

from ranks import DEVICES, in_place_of_gloo, subgroup
from reference import assert_same_bits

GROUPS = [(0, 1, 2, 3), (0, 2), (1, 2, 3)]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
Op = dist.ReduceOp


class Program:
    """Draws the same calls on every rank and backend. Each returns the tensors that it defines.

    Ranks differ in their dims of size 1.
    """

    def __init__(self, seed, members, group, device):
        self.rng, self.members, self.group, self.device = (
            random.Random(seed),
            members,
            group,
            device,
        )
        self.size, self.rank = len(members), members.index(dist.get_rank())
        self.generator = torch.Generator().manual_seed(seed * 8 + dist.get_rank())
        self.dtype = self.rng.choice(DTYPES)
        self.own_rng = random.Random(f"{seed} {self.rank}")
        shape = self.rng.choices([1, 2, 3, 7], k=self.rng.randint(1, 3))
        self.shape, self.row = self._own_form(shape), self._own_form(shape[1:])
        self.root = self.rng.choice(members)
        bitwise = [] if self.dtype.is_floating_point else [Op.BAND, Op.BOR, Op.BXOR]
        self.op = self.rng.choice([Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX, *bitwise])
        self.options = {"group": group, "async_op": self.rng.random() < 0.5}

    def _own_form(self, shape):
        shape = [size for size in shape if size != 1]
        for _ in range(self.own_rng.randint(0 if shape else 1, 2)):
            shape.insert(self.own_rng.randint(0, len(shape)), 1)
        return shape

    def _filled(self, *shape):
        return torch.randint(0, 4, shape, generator=self.generator).to(self.dtype).to(self.device)

    def _options(self, kind, **values):
        options = kind()
        for name, value in values.items():
            setattr(options, name, value)
        return options

    def tensor(self, rows=None):
        return self._filled(self.shape[0] if rows is None else rows, *self.shape[1:])

    def tensors(self, count=None):
        return [self.tensor() for _ in range(count or self.size)]

    def call(self, function, *args):
        if work := function(*args, **self.options):
            work.wait()

    def all_reduce(self):
        self.call(dist.all_reduce, tensor := self.tensor(), self.op)
        return [tensor]

    def broadcast(self):
        self.call(dist.broadcast, tensor := self.tensor(), self.root)
        return [tensor]

    def reduce(self):
        self.call(dist.reduce, tensor := self.tensor(), self.root, self.op)
        return [tensor] if dist.get_rank() == self.root else []

    def all_gather(self):
        self.call(dist.all_gather, outputs := self.tensors(), self.tensor())
        return outputs

    def all_gather_into_tensor(self):
        output = self.tensor(self.shape[0] * self.size)
        self.call(dist.all_gather_into_tensor, output, self.tensor())
        return [output]

    def gather(self):
        outputs = self.tensors() if dist.get_rank() == self.root else None
        self.call(dist.gather, self.tensor(), outputs, self.root)
        return outputs or []

    def scatter(self):
        inputs = self.tensors() if dist.get_rank() == self.root else None
        self.call(dist.scatter, output := self.tensor(), inputs, self.root)
        return [output]

    def reduce_scatter(self):
        self.call(dist.reduce_scatter, output := self.tensor(), self.tensors(), self.op)
        return [output]

    def reduce_scatter_tensor(self):
        whole = self.tensor(self.shape[0] * self.size)
        self.call(dist.reduce_scatter_tensor, output := self.tensor(), whole, self.op)
        return [output]

    def all_to_all_single(self):
        rows = self.shape[0] * self.size
        self.call(dist.all_to_all_single, output := self.tensor(rows), self.tensor(rows))
        return [output]

    def all_to_all_single_uneven(self):
        counts = [self.rng.choices([0, 1, 4], k=self.size) for _ in self.members]
        sent, received = counts[self.rank], [row[self.rank] for row in counts]
        output, whole = (self._filled(sum(rows), *self.row) for rows in (received, sent))
        self.call(dist.all_to_all_single, output, whole, received, sent)
        return [output]

    def ring(self):
        ahead, behind = self.members[(self.rank + 1) % self.size], self.members[self.rank - 1]
        output, tag = self.tensor(), self.rng.randrange(9)
        works = [
            dist.irecv(output, behind, self.group, tag),
            dist.isend(self.tensor(), ahead, self.group, tag),
        ]
        for work in works:
            work.wait()
        return [output]

    def scalars(self):
        self.call(dist.all_reduce, tensor := self._filled(*[1] * self.rank), self.op)
        self.call(dist.all_gather, outputs := [tensor.clone() for _ in self.members], tensor)
        return [tensor, *outputs]

    def allreduce_of_several(self):
        tensors = self.tensors(self.own_rng.randint(1, 3))
        self.group.allreduce(tensors, self._options(dist.AllreduceOptions, reduceOp=self.op)).wait()
        return tensors

    def broadcast_of_several(self):
        tensors, root = self.tensors(3), self.members.index(self.root)
        options = self._options(
            dist.BroadcastOptions, rootRank=root, rootTensor=self.rng.randrange(3)
        )
        self.group.broadcast(tensors, options).wait()
        return tensors

    def allgather_of_several(self):
        lists = [self.tensors(2 * self.size) for _ in range(2)]
        self.group.allgather(lists, self.tensors(2)).wait()
        return lists[0] + lists[1]

    def allreduce_coalesced(self):
        tensors = [self.tensor(), self._filled(5)]
        options = self._options(dist.AllreduceCoalescedOptions, reduceOp=self.op)
        self.group.allreduce_coalesced(tensors, options).wait()
        return tensors

    def allgather_coalesced(self):
        lists = [[self.tensor(), self._filled(5)] for _ in self.members]
        self.group.allgather_coalesced(lists, [self.tensor(), self._filled(5)]).wait()
        return [tensor for outputs in lists for tensor in outputs]

    def coalesced_gather_and_scatter(self):
        parts = [self.tensor(), self._filled(5)]
        wholes = [self.tensor(self.shape[0] * self.size), self._filled(5 * self.size)]
        self.group.allgather_into_tensor_coalesced(wholes, parts).wait()
        options = self._options(dist.ReduceScatterOptions, reduceOp=self.op)
        self.group.reduce_scatter_tensor_coalesced(parts, wholes, options).wait()
        return parts + wholes

    def barrier(self):
        self.call(dist.barrier)
        return []


class LenientProgram(Program):
    """Also does what only a group that replaces Gloo takes. Ranks differ in their whole shapes."""

    def _own_form(self, shape):
        forms = [shape, shape[::-1], [math.prod(shape)]]
        return super()._own_form(self.own_rng.choice(forms))

    def receive_into_a_larger_tensor(self):
        ahead, behind = self.members[(self.rank + 1) % self.size], self.members[self.rank - 1]
        output = self.tensor(self.shape[0] + 2)
        works = [dist.isend(self.tensor(), ahead, self.group)]
        if self.rng.random() < 0.5:  # so that the message waits for its receive
            dist.barrier(self.group)
        works.append(dist.irecv(output, behind, self.group))
        for work in works:
            work.wait()
        return [output]

    def split_sizes_on_some_ranks(self):
        """Rank 0 exchanges one row with everyone, and so need not say so."""
        counts = [2 if min(self.rank, peer) > 1 else 1 for peer in range(self.size)]
        output, whole = (self._filled(sum(counts), *self.row) for _ in range(2))
        splits = [counts, counts] if self.rank != 0 else []
        self.call(dist.all_to_all_single, output, whole, *splits)
        return [output]

    def all_gather_into_one_tensor(self):
        self.call(dist.all_gather, [output := self.tensor()] * self.size, self.tensor())
        return [output]

    def gather_into_one_tensor(self):
        outputs = [self.tensor()] * self.size if dist.get_rank() == self.root else None
        self.call(dist.gather, self.tensor(), outputs, self.root)
        return outputs or []

    def allreduce_coalesced_of_one_tensor(self):
        self.group.allreduce_coalesced([tensor := self.tensor()] * 2).wait()
        return [tensor]


def run_sequence(kind, groups, device, rounds):
    calls = [name for name in dir(kind) if not name.startswith(("_", "tensor", "call"))]
    results = {}
    for seed in range(rounds * len(calls)):
        members, name = random.Random(-seed).choice(GROUPS), calls[seed % len(calls)]
        if dist.get_rank() in members:
            results[seed, name] = getattr(kind(seed, members, groups[members], device), name)()
    return {key: [tensor.cpu() for tensor in tensors] for key, tensors in results.items()}


def groups_of(backend):
    return {members: subgroup(*members, backend=backend) for members in GROUPS}


on_transports = pytest.mark.parametrize("hosts", [None, "0011", "0111"])


@on_transports
def test_sequences_give_what_gloo_gives(workers, hosts):
    def run():
        expected = run_sequence(Program, groups_of("gloo"), "cpu", 6)
        for device in DEVICES:
            for key, tensors in run_sequence(Program, groups_of("xla_coll"), device, 6).items():
                assert_same_bits(tensors, expected[key], (device, key))

    workers(4, hosts).run(run)


@on_transports
def test_a_group_that_replaces_gloo_takes_what_gloo_takes(workers, hosts):
    def run():
        expected = run_sequence(LenientProgram, groups_of("gloo"), "cpu", 12)
        groups = {members: in_place_of_gloo(*members) for members in GROUPS}
        for key, tensors in run_sequence(LenientProgram, groups, "cpu", 12).items():
            assert_same_bits(tensors, expected[key], key)
        for group in groups.values():
            dist.destroy_process_group(group)

    workers(4, hosts).run(run)
