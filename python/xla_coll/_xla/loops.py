"""Collectives inside torch_xla's loops, which trace their body once and run it as an HLO `while`.

Each loop carries the ordering token as one more tensor.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._functorch.config
import wrapt
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _C, _ops
from . import scope
from .lazy import graph

_Function = Callable[..., Any]
_Mode = _C.Capture.Mode
# torch_xla caches the graphs of a pure body by the function's identity.
_scan_bodies: weakref.WeakKeyDictionary[_Function, _Function] = weakref.WeakKeyDictionary()


def install_scan() -> None:
    _wrap("scan", "value_and_grad_partitioned", _differentiate)
    _wrap("scan", "_make_get_graph_compiler", _make_compiler)
    _wrap("scan", "_scan_impl_flat", _scan)


def install_gradient_accumulation() -> None:
    _wrap("gradient_accumulation", "_gradient_accumulation_impl", _accumulate)
    _wrap("gradient_accumulation", "_gradient_accumulation", _average_afterwards)


def install_while_loop() -> None:
    _wrap("fori_loop", "_xla_while_loop", _while_loop)


def _wrap(module: str, name: str, ours: _Function) -> None:
    def choose(stock: _Function, _instance: None, args: Any, kwargs: Any) -> Any:
        applies = scope.runtime_is_ours() or scope.default_group_is_ours()
        return ours(stock, *args, **kwargs) if applies else stock(*args, **kwargs)

    wrapt.wrap_function_wrapper(f"torch_xla.experimental.{module}", name, choose)


def _differentiate(stock: _Function, fn: _Function, *args: Any, **kwargs: Any) -> Any:
    """torch_xla runs a body on blank tensors to get its graphs, and gives those no tokens."""
    body = _differentiable(fn)
    if kwargs.get("is_fn_pure", True):
        body = _scan_bodies.setdefault(fn, _differentiable(weakref.proxy(fn)))
    with (
        graph.recording(_C.Capture(_Mode.DRY_RUN, "the body of scan")),
        torch._functorch.config.patch(unlift_effect_tokens=True),
    ):
        return stock(body, *args, **kwargs)


def _differentiable(fn: _Function) -> _Function:
    """scan wants a gradient through every result, and `xm.*` and the `_out` ops record none."""

    def body(carry: Any, x: Any) -> Any:
        def attach(result: Tensor) -> Any:
            is_detached = result.is_floating_point() and not result.requires_grad
            return _ZeroGradient.apply(result, *tree_leaves(carry)) if is_detached else result

        return tree_map_only(Tensor, attach, fn(carry, x))

    return body


class _ZeroGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.sources = [(each.shape, each.dtype) for each in sources]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, *(gradients[0].new_zeros(shape, dtype=dtype) for shape, dtype in ctx.sources)


def _make_compiler(stock: _Function) -> tuple[_Function, _Function]:
    from .._compile import effects  # it loads Dynamo, which only running a scan needs

    compiler, get_graph = stock()

    def without_tokens(module: GraphModule, inputs: Any) -> Any:
        effects.strip_tokens(module)
        return compiler(module, inputs)

    return without_tokens, get_graph


def _scan(
    stock: _Function, fn: _Function, init: Sequence[Tensor], xs: Sequence[Tensor], **options: Any
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    capture = _C.Capture(_Mode.LOOP, "the body of scan")

    def body(carry: Sequence[Tensor], x: Sequence[Tensor]) -> Any:
        with graph.recording(capture, carry[-1]) as carried:
            carry, y = fn(carry[:-1], x)
        return [*carry, carried.token], y

    (*carry, token), ys = stock(body, [*init, _C.current_token()], xs, **options)
    capture.resume(len(xs[0]), token)
    return carry, ys


def _average_afterwards(
    stock: _Function, steps: int, train_step: _Function, batches: Any, model: Any, carry: Any
) -> Any:
    """DDP's buckets outlive a loop's body, so its gradients are averaged once, after the loop."""
    run = functools.partial(stock, steps, train_step, batches, model, carry)
    if not isinstance(model, DistributedDataParallel) or not model.require_backward_grad_sync:
        return run()
    if model._comm_hooks:
        raise ValueError("gradient_accumulation: model is a DDP with a communication hook")
    if model.will_sync_module_buffers():
        model._sync_buffers()
        model.require_forward_param_sync = False
    with model.no_sync():
        results = run()
    model.require_forward_param_sync = True
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    _ops.all_reduce_coalesced(gradients, "avg", model.process_group, out=gradients)
    return results


def _accumulate(
    stock: _Function,
    context: Any,
    body_fn: _Function,
    batches: Sequence[Tensor],
    parameters: Sequence[Tensor],
    carry: Sequence[Tensor],
) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
    capture = _C.Capture(_Mode.LOOP, "gradient_accumulation")

    def body(batch: Any, parameters: Any, carry: Sequence[Tensor]) -> Any:
        with graph.recording(capture, carry[-1]) as carried:
            results = body_fn(batch, parameters, carry[:-1])
        return *results, carried.token

    first = _C.start_graph()  # torch_xla syncs whatever the loop carries
    context = dataclasses.replace(context, num_carried_tensors=len(carry) + 1)
    loss, gradients, after = stock(context, body, batches, parameters, (*carry, first))
    # torch_xla returns carried tensor i at index -i.
    *carry, token = (after[-i] for i in range(len(after)))
    capture.resume(context.num_gradient_steps, token, first)
    return loss, gradients, carry


def _while_loop(stock: _Function, *args: Any, **kwargs: Any) -> Any:
    subject = "while_loop or fori_loop, whose number of iterations is not known while tracing"
    # It builds the body from its inputs' graphs, and would take pending collectives into it.
    _C.launch_lazy_collectives()
    with graph.recording(_C.Capture(_Mode.REFUSED, subject)):
        return stock(*args, **kwargs)
