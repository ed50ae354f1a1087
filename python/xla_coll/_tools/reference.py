"""What each op must give, in plain PyTorch in one process. The doctor and the tests rely on it.

Each function takes `tensors`, one from every rank of the group, then the `rank` whose result it
returns, and then the op's own arguments. A result may share memory with an input.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]  # PyTorch has no arithmetic for these
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES = [torch.bool, *INTEGERS, *UNSIGNED, *FLOATS, *COMPLEX, *FLOAT8]
REDUCIBLE: dict[str, Sequence[torch.dtype]] = {
    "sum": [torch.bool, *INTEGERS, *UNSIGNED, *FLOATS, *COMPLEX],
    "avg": [*INTEGERS, *UNSIGNED, *FLOATS, *COMPLEX],
    "product": [torch.bool, *INTEGERS, *UNSIGNED, *FLOATS, *COMPLEX],
    **dict.fromkeys(["min", "max"], (torch.bool, *INTEGERS, *UNSIGNED, *FLOATS)),
    **dict.fromkeys(["band", "bor", "bxor"], (torch.bool, *INTEGERS, *UNSIGNED)),
}
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_ACCUMULATED_AS = {
    **dict.fromkeys([torch.float16, torch.bfloat16], torch.float32),
    **dict.fromkeys(UNSIGNED, torch.int64),
}


def all_gather(tensors: Tensors, rank: int, dim: int = 0) -> Tensor:
    return torch.cat([torch.atleast_1d(tensor) for tensor in tensors], dim)


def all_reduce(tensors: Tensors, rank: int, op: str = "sum") -> Tensor:
    dtype, size = tensors[0].dtype, len(tensors)
    wide = [tensor.to(_ACCUMULATED_AS.get(dtype, dtype)) for tensor in tensors]
    total = functools.reduce(_COMBINE[op], wide)
    if op == "avg" and dtype.is_complex:
        total = torch.complex(total.real / size, total.imag / size)
    elif op == "avg":
        total = total.div(size, rounding_mode=None if dtype.is_floating_point else "trunc")
    return total.to(dtype)


def reduce_scatter(tensors: Tensors, rank: int, op: str = "sum", dim: int = 0) -> Tensor:
    return all_reduce(_parts(tensors, rank, dim), rank, op)


def all_to_all(tensors: Tensors, rank: int, split_dim: int = 0, concat_dim: int = 0) -> Tensor:
    return torch.cat(_parts(tensors, rank, split_dim), concat_dim)


def broadcast(tensors: Tensors, rank: int, root: int) -> Tensor:
    return tensors[root]


def reduce(tensors: Tensors, rank: int, root: int, op: str = "sum") -> Tensor:
    total = all_reduce(tensors, rank, op)
    return total if rank == root else torch.zeros_like(total)


def gather(tensors: Tensors, rank: int, root: int, dim: int = 0) -> Tensor:
    whole = all_gather(tensors, rank, dim)
    return whole if rank == root else torch.zeros_like(whole)


def scatter(tensors: Tensors, rank: int, root: int, dim: int = 0) -> Tensor:
    return _parts(tensors, rank, dim)[root]


def permute(tensors: Tensors, rank: int, sources: Sequence[int], targets: Sequence[int]) -> Tensor:
    if rank not in targets:
        return torch.zeros_like(tensors[rank])
    return tensors[sources[targets.index(rank)]]


PER_TENSOR: dict[str, Callable[..., Tensor]] = {
    "all_gather": all_gather,
    "reduce_scatter": reduce_scatter,
    "all_to_all": all_to_all,
    "all_reduce": all_reduce,
    "broadcast": broadcast,
    "reduce": reduce,
    "gather": gather,
    "scatter": scatter,
    "permute": permute,
}


def coalesced(kind: str, lists: Sequence[Tensors], rank: int, *args: Any) -> list[Tensor]:
    """The results of `<kind>_coalesced`, given every rank's list of inputs."""
    return [PER_TENSOR[kind](tensors, rank, *args) for tensors in zip(*lists, strict=True)]


def all_to_all_uneven(lists: Sequence[Tensors], rank: int) -> list[Tensor]:
    return [inputs[rank] for inputs in lists]


def all_to_all_ragged(pairs: Sequence[Tensors], rank: int) -> list[Tensor]:
    """`pairs` holds every rank's rows and counts."""
    rows, counts = coalesced("all_to_all", pairs, rank)
    for block, count in zip(rows, counts.tolist(), strict=True):
        block[count:] = 0
    return [rows, counts]


def _parts(tensors: Tensors, rank: int, dim: int) -> list[Tensor]:
    return [tensor.tensor_split(len(tensors), dim)[rank] for tensor in tensors]
