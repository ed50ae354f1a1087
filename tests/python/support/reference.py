"""Generated calls, with every rank's inputs and expected results from a shared seed."""

import dataclasses
import functools
import random

import torch

from xla_coll._tools import reference
from xla_coll._tools.reference import DTYPES, FLOAT8, REDUCIBLE

# The arguments of each op, between its tensors and its group.
PARAMETERS = {
    "all_gather": ["concat_dim"],
    "reduce_scatter": ["op", "split_dim"],
    "all_to_all": ["split_dim", "concat_dim"],
    "all_reduce": ["op"],
    "broadcast": ["root"],
    "reduce": ["root", "op"],
    "gather": ["root", "concat_dim"],
    "scatter": ["root", "split_dim"],
    "permute": ["sources", "targets"],
}
KINDS = list(PARAMETERS)


def bits(tensor):
    return tensor.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_same_bits(actual, expected, context=None):
    assert len(actual) == len(expected), context
    for got, want in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (context, got.dtype, got.shape)
        assert torch.equal(bits(got), bits(want)), (context, got.cpu(), want)


@dataclasses.dataclass
class Case:
    kind: str
    size: int
    tensors: list  # of (dtype, shape)
    seed: int = 0
    op: str = "sum"
    root: int = 0
    split_dim: int = 0
    concat_dim: int = 0
    sources: tuple = ()
    targets: tuple = ()

    @property
    def arguments(self):
        return [getattr(self, name) for name in PARAMETERS[self.kind]]

    def inputs(self, rank):
        """Any bits at all for movement; for reductions, values on which any order is exact."""
        generator = torch.Generator().manual_seed(self.seed * 1024 + rank)
        draw = functools.partial(torch.randint, generator=generator)

        def one(dtype, shape):
            if dtype == torch.bool:
                return draw(0, 2, shape).bool()
            if "op" not in PARAMETERS[self.kind]:
                count = torch.Size(shape).numel()
                raw = draw(0, 256, ((count + 1) * dtype.itemsize,), dtype=torch.uint8)
                return raw.view(dtype)[:count].reshape(shape)
            if dtype.is_complex:  # no part of a product is zero, whose sign would depend on order
                return (draw(4, 6, shape) + 1j).to(dtype)
            values = draw(1, 8, shape)
            if dtype.is_signed:
                values = values * (draw(0, 2, shape) * 2 - 1)
            return values.to(dtype)

        return [one(dtype, shape) for dtype, shape in self.tensors]

    def expected(self, rank):
        by_rank = [self.inputs(peer) for peer in range(self.size)]
        return reference.coalesced(self.kind, by_rank, rank, *self.arguments)

    def outputs(self, rank):
        return [torch.ones(each.shape).to(each.dtype) for each in self.expected(rank)]

    def call(self, inputs, group="", out=None, **options):
        name = f"{self.kind}_coalesced"
        if out is None:
            return getattr(torch.ops.xla_coll, name)(inputs, *self.arguments, group, **options)
        getattr(torch.ops.xla_coll, name + "_out")(out, inputs, *self.arguments, group, **options)
        return out


def random_case(seed, size, kind=None, op=None, every_dtype=False):
    """Mixed shapes and dtypes, any dim, and sometimes 0-d and empty tensors."""
    rng = random.Random(f"{seed} {size} {kind} {op}")
    case = Case(kind or rng.choice(KINDS), size, [], seed, root=rng.randrange(size))
    parameters = PARAMETERS[case.kind]
    if "op" in parameters:
        case.op = op or rng.choice(list(REDUCIBLE))
    pairs = rng.randint(0, size)
    case.sources, case.targets = rng.sample(range(size), pairs), rng.sample(range(size), pairs)
    least = rng.randint(1 if "split_dim" in parameters else 0, 3)
    for name in {"split_dim", "concat_dim"} & set(parameters):
        setattr(
            case, name, random.Random(f"{seed} {name}").randrange(-max(least, 1), max(least, 1))
        )

    dtypes = REDUCIBLE[case.op] if "op" in parameters else DTYPES
    if not every_dtype:
        dtypes = rng.choices(rng.sample(dtypes, 2), k=rng.randint(1, 4))
    for dtype in dtypes:
        sizes = [1, 2, 3, 5] if every_dtype else [0, 1, 1, 2, 2, 3, 3, 5, 5, 19]
        shape = rng.choices(sizes, k=rng.randint(least, 3))
        if dtype in FLOAT8 and not shape:  # torch_xla cannot upload one
            shape = [2]
        if "split_dim" in parameters:
            shape[case.split_dim] *= size
        case.tensors.append((dtype, tuple(shape)))
    return case
