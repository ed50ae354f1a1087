"""The private parts of ``torch.distributed.pipelining`` that our stages rely on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch.distributed.pipelining import Pipe, PipelineStage
from torch.distributed.pipelining._IR import _modify_graph_op_device, annotate_split_points
from torch.distributed.pipelining.schedules import PipelineScheduleMulti, PipelineScheduleSingle
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "HandshakeFreeStage",
    "Schedule",
    "SelfSendingStage",
    "annotate_split_points",
    "input_guard",
    "plan_of",
    "retarget_factories",
    "split_program",
    "stages_of",
    "tree_leaves",
    "tree_map",
    "wrap_steps",
]

Schedule = PipelineScheduleSingle | PipelineScheduleMulti


class HandshakeFreeStage(PipelineStage):
    """PyTorch's stage without the handshake, whose mismatched dtypes abort Gloo."""

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        return []


class SelfSendingStage(HandshakeFreeStage):
    """A stage that moves its own tensors, and so gives the schedule nothing to transfer.

    This turns off PyTorch's shape inference and receive buffers.
    """

    def _prepare_forward_infra(
        self, num_microbatches: int, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> tuple[Any, ...]:
        return ()

    def _prepare_backward_infra(self, num_microbatches: int) -> None:
        pass

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return []

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return []

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return []

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return []

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        pass

    def get_local_bwd_output(self, mb_index: int) -> tuple[()]:
        return ()

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        pass

    def accumulate_gradients(
        self, roots: Sequence[torch.Tensor], grads: Sequence[torch.Tensor], last: bool
    ) -> None:
        """Runs a backward pass. A data-parallel module reduces its gradients only if `last`."""
        arguments = {"stage_output": roots, "output_grads": grads, "input_values": []}
        self.backward_maybe_with_nosync("full", arguments, last_backward=last)


def wrap_steps(wrapper: Callable[..., Any]) -> None:
    """Has `wrapper` take every schedule's ``step``, which ``eval`` calls too."""
    for base in (PipelineScheduleSingle, PipelineScheduleMulti):
        wrapt.wrap_function_wrapper(base, "step", wrapper)


def stages_of(schedule: Schedule) -> Sequence[Any]:
    return schedule._stages if isinstance(schedule, PipelineScheduleMulti) else [schedule._stage]


def plan_of(schedule: Schedule) -> tuple[int, bool]:
    """The number of microbatches in the step that is starting, and whether it trains."""
    return schedule._n_microbatches, schedule._has_backward


def split_program(
    module: torch.nn.Module,
    program: ExportedProgram,
    split_policy: Callable[[GraphModule], GraphModule] | None,
) -> Pipe:
    """Cuts an exported `module` at its split points."""
    pipe: Pipe = Pipe._from_traced(module, program, split_policy=split_policy)
    return pipe


def input_guard(program: ExportedProgram) -> Callable[..., None]:
    """A function of the flat inputs that asserts what tracing assumed about their sizes."""
    return program.module().get_submodule("_guards_fn")


def retarget_factories(module: GraphModule, device: torch.device) -> None:
    """Replaces the device that tracing wrote into calls such as ``torch.arange``."""
    _modify_graph_op_device(module, device)
