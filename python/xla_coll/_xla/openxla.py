"""Graphs with collectives under ``torch.compile(backend="openxla")``.

torch_xla's bridge runs a graph three times to compile it, may cut it up and reorder the pieces,
and keeps only what the outputs need. A graph with collectives is instead traced once and whole,
with the ordering token as one more input and output.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.core.dynamo_bridge as entry_point
import torch_xla.core.xla_model as xm
from torch import Tensor
from torch.fx import GraphModule, Node
from torch_xla._dynamo.dynamo_bridge import extract_internal
from torch_xla.debug import metrics
from torch_xla.experimental import eager_mode_context

from .. import _C
from .._compile import effects, functional_collectives, traced_c10d, views
from .lazy import graph

_Function = Callable[..., Any]


class _NeedsHostError(Exception):
    """A part of the graph runs on the host, where an executable would keep its first result."""


def install() -> None:
    stock = entry_point.extract_compiled_graph

    def extract_compiled_graph(xla_model: GraphModule, xla_args: Sequence[Any]) -> Any:
        if not any(map(_is_collective, xla_model.graph.nodes)):
            return stock(xla_model, xla_args)
        _make_copies_pure(xla_model)
        if effects.strip_tokens(xla_model):
            return _Compiled(xla_model)
        # The openxla_eval backend passes a graph that is not functional, so none can be replayed.
        return functools.partial(_run_lazily, xla_model)

    entry_point.extract_compiled_graph = extract_compiled_graph


def _is_collective(node: Node) -> bool:
    namespace, _, _ = str(effects.called_op(node)).partition(".")
    return (
        namespace == "xla_coll"
        or node.target is traced_c10d.call_distributed
        or functional_collectives.is_ours(node)
    )


def _make_copies_pure(module: GraphModule) -> None:
    """Keeps `aten.copy`, the functional form of `copy_`, from changing its first operand.

    torch_xla's kernel overwrites that operand and returns it. Later nodes would read the new value
    for the old, and the bridge would take an argument for one more result and shift the others.
    """
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        node.target = _pure_copy
    module.recompile()


def _pure_copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return target.clone().copy_(source, non_blocking)


class _Compiled:
    """Holds an executable for each combination of sizes that the graph is called with."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._with_views = views.split_off_shared_views(module)
        self._functions: dict[tuple[Any, ...], _Function] = {}

    def __call__(self, *args: Any) -> Any:
        # Every dynamic size is an argument, as a number.
        key = tuple(arg for arg in args if not isinstance(arg, Tensor))
        if key not in self._functions:
            self._functions[key] = _compile(self._module, args)
        return self._with_views(*self._functions[key](*args))


class _TokenPassing(torch.nn.Module):
    """The graph as a function of the token and its tensors, in the form that the bridge takes."""

    def __init__(self, module: GraphModule, args: Sequence[Any]) -> None:
        super().__init__()
        self.graph_module = module
        self.code = module.code
        self.capture = _C.Capture(_C.Capture.Mode.GRAPH, "a compiled graph")
        self.others = {i: arg for i, arg in enumerate(args) if not isinstance(arg, Tensor)}

    def forward(self, token: Tensor, *tensors: Tensor) -> list[Any]:
        args = list(tensors)
        for index, value in self.others.items():
            args.insert(index, value)
        fallbacks = _count_fallbacks()
        try:
            with graph.recording(self.capture, token) as carried:
                results = self.graph_module(*args)
        except RuntimeError:
            if self.capture.was_read:
                raise _NeedsHostError("an op that XLA lacks reads its inputs") from None
            raise
        if ops := [op for op, count in _count_fallbacks().items() if count != fallbacks.get(op)]:
            raise _NeedsHostError(f"XLA lacks {', '.join(ops)}")
        self.layout = _ResultLayout()
        inputs = set(map(id, tensors))
        packed = self.layout.pack(results)
        return [*(t if id(t) in inputs else _with_own_node(t) for t in packed), carried.token]


class _ResultLayout:
    """Turns a graph's results into a list of distinct tensors, and back."""

    def pack(self, results: Sequence[Any]) -> list[Tensor]:
        distinct = {id(tensor): tensor for tensor in _tensors(results)}
        index_of = {key: index for index, key in enumerate(distinct)}
        self._indices = [index_of[id(tensor)] for tensor in _tensors(results)]
        # Sizes and absent gradients are the same in every call.
        self._template = [... if isinstance(result, Tensor) else result for result in results]
        return list(distinct.values())

    def unpack(self, distinct: Sequence[Tensor]) -> list[Any]:
        tensors = (distinct[index] for index in self._indices)
        return [next(tensors) if each is ... else each for each in self._template]


def _with_own_node(tensor: Tensor) -> Tensor:
    """The same value, from a new node of the lazy graph, so that it gets a buffer of its own.

    The bridge loses a result that needs no computing, and gives one buffer to the results of one
    node. A sync that donates such a buffer for one of them would destroy the others.
    """
    return torch.view_copy(tensor, tensor.shape)


def _compile(module: GraphModule, args: Sequence[Any]) -> _Function:
    try:
        _refuse_host_values(module)
        with eager_mode_context(False):
            return _extract(module, args)
    except _NeedsHostError as cause:
        reason = str(cause)
    warnings.warn(
        f"xla_coll: a compiled graph with collectives is traced again on every call: {reason}",
        stacklevel=1,
    )
    return functools.partial(_run_lazily, module)


def _extract(module: GraphModule, args: Sequence[Any]) -> _Function:
    traced: Any = _TokenPassing(module, args)
    torch_xla.sync(reset_scope=False)
    xm.unlazy(_tensors(args))  # a sync misses views whose base has changed
    traced.xla_args = [_C.start_graph(), *_recognisable(_tensors(args))]
    try:
        executable = extract_internal(traced)
    except BaseException:
        # The next sync must not run what was traced so far.
        torch_xla._XLAC._clear_pending_irs(str(torch_xla.device()))
        raise
    del traced.xla_args

    def replay(*args: Any) -> Any:
        _compute(_tensors(args))
        outputs = executable(traced.capture.replay(), *_tensors(args))
        *tensors, token = [outputs] if isinstance(outputs, Tensor) else outputs
        traced.capture.replayed(token)
        return traced.layout.unpack(tensors)

    return replay


def _compute(tensors: list[Tensor]) -> None:
    """Launches the lazy graph if one of the tensors needs it.

    The bridge would compute these alone, and donate buffers that other pending tensors still read.
    """
    if any(torch_xla._XLAC._check_tensor_need_materialization(tensors)):
        torch_xla._XLAC._xla_sync_live_tensors(str(torch_xla.device()), [], False)


def _run_lazily(module: GraphModule, *args: Any) -> Any:
    results = module(*args)
    _C.launch_lazy_collectives()
    return results


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _recognisable(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors, with a copy in place of each that the bridge would mistake.

    The bridge finds its arguments in the traced graph by their buffers, and takes any other buffer
    for a constant. So it merges two arguments that share a buffer in this call, and a scalar with
    a constant of the same value.
    """
    seen, chosen = set(), []
    for tensor in tensors:
        (buffer,) = torch_xla._XLAC._get_tensors_handle([tensor])
        if buffer in seen or tensor.dim() == 0 or not _is_traced_as_itself(tensor):
            copies: Any = xm.send_cpu_data_to_device(tensor.detach().cpu(), tensor.device)
            tensor = copies[0]
        seen.add(buffer)
        chosen.append(tensor)
    return chosen


def _is_traced_as_itself(tensor: Tensor) -> bool:
    """False for a view of a tensor that was updated, whose own views are traced from that base."""
    ids, _ = torch_xla._XLAC._get_tensors_xla_device_data_node([tensor.view(tensor.shape)])
    return bool(ids == [torch_xla._XLAC._xla_get_tensor_id(tensor)])


def _refuse_host_values(module: GraphModule) -> None:
    for node in module.graph.nodes:
        value = node.meta.get("val")
        is_literal = node.op == "get_attr" or node.target is torch.ops.aten.lift_fresh_copy.default
        is_on_host = isinstance(value, Tensor) and value.device.type == "cpu"
        if is_on_host and value.numel() != 0 and not is_literal:  # effect tokens are empty
            raise _NeedsHostError(f"{node.name} is a tensor on the host")
        if node.meta.get("unbacked_bindings"):
            raise _NeedsHostError(f"{node.name} depends on the values in a tensor")


def _count_fallbacks() -> dict[str, int]:
    return {op: metrics.counter_value(op) for op in metrics.executed_fallback_ops()}
