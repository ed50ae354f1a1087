"""Makes ``CheckpointManager.save_async`` store the state as it was at the call.

torch_xla copies the XLA tensors to the host before it returns. But it writes all else, such as
Adam's step count, from the program's own objects, while the program goes on changing them.
"""

import copy
from collections.abc import Callable
from typing import Any

import wrapt
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils._pytree import tree_map


def install() -> None:
    manager = "torch_xla.experimental.distributed_checkpoint.manager"
    wrapt.wrap_function_wrapper(manager, "_sharded_cpu_state_dict", _snapshot)


def _snapshot(to_host: Callable[..., Any], _instance: None, args: Any, _kwargs: Any) -> Any:
    (state,) = args
    plain = {key: it.state_dict() if isinstance(it, Stateful) else it for key, it in state.items()}
    return to_host(tree_map(_copy_unless_on_device, plain))


def _copy_unless_on_device(leaf: object) -> object:
    if not isinstance(leaf, Tensor):
        return copy.deepcopy(leaf)
    return leaf.detach().clone() if leaf.device.type == "cpu" else leaf
