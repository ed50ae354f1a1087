"""Keeps ``torch.compile`` from taking an argument for a constant, in SPMD mode.

torch_xla's bridge finds an argument in the traced graph by the tensor id on its buffer. But it
first clones the arguments, and the clone of a tensor with a sharding may put its own id there.
Every later call would then use the weights and inputs of the first.

After five calls the bridge also stops checking how the arguments are sharded, and XLA's CPU client
takes any shard of the right size in bytes. So the check stays on.
"""

import functools
import os
import sys
from typing import Any

import torch_xla
from torch import Tensor
from torch_xla._dynamo import dynamo_bridge

from .. import scope
from ..lazy import graph

_XLAC = torch_xla._XLAC


def install() -> None:
    stock = dynamo_bridge.extract_graph_helper

    @functools.wraps(stock)
    def extract_graph_helper(xla_model: Any, *args: Any) -> Any:
        if not scope.spmd_is_ours():
            return stock(xla_model, *args)
        os.environ.setdefault("XLA_DYNAMO_INPUT_SHARDING_CHECK_THRESHOLD", str(sys.maxsize))
        positions = _by_buffer([each for each in xla_model.xla_args if isinstance(each, Tensor)])
        extracted = stock(xla_model, *args)
        (matcher,) = (it for it in extracted if isinstance(it, dynamo_bridge.GraphInputMatcher))
        for index, constant in enumerate(matcher.graph_input_xla_values):
            if constant is not None and (buffer := _buffer_of(constant)) in positions:
                matcher.arg_idxs[index] = positions[buffer]
                matcher.graph_input_xla_values[index] = None
        return extracted

    dynamo_bridge.extract_graph_helper = extract_graph_helper  # type: ignore[assignment]


def _by_buffer(arguments: list[Tensor]) -> dict[int, int]:
    """The position of each argument that is in a buffer."""
    graph.wait()
    clones = [each.clone() for each in arguments]  # which uploads those that are still on the host
    pending = _XLAC._check_tensor_need_materialization(clones)
    return {_buffer_of(each): index for index, each in enumerate(clones) if not pending[index]}


def _buffer_of(tensor: Tensor) -> int:
    return int(_XLAC._get_tensors_handle([tensor])[0])
