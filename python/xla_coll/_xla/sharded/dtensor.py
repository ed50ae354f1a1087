"""Lets a DTensor hold an XLA tensor.

An XLA tensor is a functional wrapper, which needs the Functionalize dispatch key to keep its views
up to date. PyTorch turns that key off inside the ``__torch_dispatch__`` of any tensor subclass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ... import _C


def install() -> None:
    dispatch = DTensor._op_dispatcher.dispatch

    def dispatch_functionalized(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if not _holds_lazy_tensor(args):
            return dispatch(op, args, kwargs)
        if op is torch.ops.aten._propagate_xla_data.default:
            return None  # an aliasing hint, sent when a DTensor has met a plain XLA tensor
        with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.Functionalize, False):
            return dispatch(op, args, kwargs)

    DTensor._op_dispatcher.dispatch = dispatch_functionalized  # type: ignore[assignment, method-assign]
    _C.adopt_mixed_operands(_ops_of_several_tensors(), _replicated_beside)


def local_part(tensor: Tensor) -> Tensor:
    """The very tensor that a DTensor holds, where ``to_local`` may give a view of it."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_lazy(tensor: Tensor) -> bool:
    return (
        tensor.device.type == "xla"
        and not torch.compiler.is_compiling()
        and torch._is_functional_tensor(tensor)
    )


def _ops_of_several_tensors() -> list[str]:
    """Those that DTensor knows, and that make a new tensor."""
    known = DTensor._op_dispatcher.sharding_propagator
    return [
        op.__name__.removesuffix(".default")
        for op in {*known.op_strategy_funcs, *known.op_to_rules}
        if op.namespace == "aten"
        and not op._schema.is_mutable
        and sum("Tensor" in str(argument.type) for argument in op._schema.arguments) > 1
    ]


def _replicated_beside(plain: Tensor, other: Tensor) -> Tensor:
    """Does what DTensor would do with a plain operand, before XLA's wrapper hides the result."""
    counts_as_replicated = plain.numel() == 1 or DTensor._op_dispatcher._allow_implicit_replication
    if isinstance(other, DTensor) and counts_as_replicated:
        return DTensor.from_local(plain, other.device_mesh)
    return plain


def _holds_lazy_tensor(value: object) -> bool:
    if isinstance(value, DTensor):
        return is_lazy(local_part(value))
    return isinstance(value, (list, tuple)) and any(map(_holds_lazy_tensor, value))
