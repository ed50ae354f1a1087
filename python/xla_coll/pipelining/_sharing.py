"""Makes the copies of a weight that several stages use behave as one weight.

The earliest of those stages owns it. The owner gives the copies their first value, and after each
step it adds their gradients to its own and sends the sum back, so that all have the same bits.
The functions take all of a rank's stages, in order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ._coordinator import PipelineError
from ._metadata import describe
from ._stage import PipelineStage


def copies_in(stages: Sequence[PipelineStage]) -> set[nn.Parameter]:
    """The weights that another stage owns. Two stages of one rank may hold the very same one."""
    owned: set[nn.Parameter] = set()
    copies: set[nn.Parameter] = set()
    for stage in stages:
        for peer, weights in stage.shared_weights().items():
            (copies if peer < stage.stage_index else owned).update(weights)
    return copies - owned


@torch.no_grad()
def begin_step(stages: Sequence[PipelineStage]) -> None:
    for stage in stages:
        if stage.has_new_sharing:
            _start_from_owners_values(stage)
            stage.has_new_sharing = False
    if stages[0].has_backward:
        # The owner keeps what earlier steps have accumulated, so that the sum has it once.
        for weight in copies_in(stages):
            weight.grad = None


@torch.no_grad()
def end_step(stages: Sequence[PipelineStage]) -> None:
    sharers = [stage for stage in stages if stage.has_backward and stage.shared_weights()]
    for stage in sharers:
        with stage.action():
            for owner, weights in _by_owner(stage).items():
                stage.send_shared(owner, [_take_grad(weight) for weight in weights])
    for stage in sharers:
        with stage.action():
            _sum_and_send_back(stage)
    for stage in sharers:
        with stage.action():
            for owner, weights in _by_owner(stage).items():
                for weight, total in zip(weights, stage.recv_shared(owner), strict=True):
                    weight.grad = None if total is None else _like(weight, total)


def _start_from_owners_values(stage: PipelineStage) -> None:
    with stage.action():
        for owner, weights in _by_owner(stage).items():
            values = stage.recv_shared(owner)
            if describe(values) != describe(weights):
                raise PipelineError(
                    f"stage {owner} shares {describe(values)} with stage {stage.stage_index}, "
                    f"whose copies are {describe(weights)}"
                )
            for weight, value in zip(weights, values, strict=True):
                weight.copy_(_like(weight, value))
        for borrower, weights in _by_borrower(stage).items():
            stage.send_shared(borrower, [_whole(weight) for weight in weights])


def _sum_and_send_back(stage: PipelineStage) -> None:
    lent = _by_borrower(stage)
    for borrower, weights in lent.items():
        for weight, grad in zip(weights, stage.recv_shared(borrower), strict=True):
            if grad is not None:
                grad = _like(weight, grad)
                weight.grad = grad if weight.grad is None else grad.add_(weight.grad)
    for borrower, weights in lent.items():
        stage.send_shared(borrower, [_whole(weight.grad) for weight in weights])


def _by_owner(stage: PipelineStage) -> dict[int, list[nn.Parameter]]:
    return {peer: it for peer, it in stage.shared_weights().items() if peer < stage.stage_index}


def _by_borrower(stage: PipelineStage) -> dict[int, list[nn.Parameter]]:
    return {peer: it for peer, it in stage.shared_weights().items() if peer > stage.stage_index}


def _take_grad(weight: nn.Parameter) -> Tensor | None:
    grad, weight.grad = weight.grad, None
    return _whole(grad)


def _whole(tensor: Tensor | None) -> Tensor | None:
    """A plain tensor, since each stage may shard its copy in another way."""
    if isinstance(tensor, DTensor):
        return tensor.full_tensor()
    return tensor.to_dense() if tensor is not None and tensor.is_sparse else tensor


def _like(weight: nn.Parameter, whole: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return whole
    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
