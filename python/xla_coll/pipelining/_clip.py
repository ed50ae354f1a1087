"""Gradient clipping for a model whose parameters are spread over the stages."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from ._sharing import copies_in
from ._stage import PipelineStage


@torch.no_grad()
def clip_grad_norm_(
    stages: PipelineStage | Sequence[PipelineStage], max_norm: float, norm_type: float = 2.0
) -> torch.Tensor:
    """Clips gradients by their norm over all stages, and returns that norm as float32.

    Every rank of the pipeline calls it with the stages that it holds. A `DTensor` counts as a
    whole, and a shared weight once. Under data parallelism the gradients must already be reduced.
    """
    stages = [stages] if isinstance(stages, PipelineStage) else stages
    if not stages:
        raise ValueError("clip_grad_norm_: stages is empty")
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm_: norm_type must be positive, but is {norm_type}")
    group, device = stages[0].group, stages[0].device
    if any(stage.group is not group for stage in stages):
        raise ValueError("clip_grad_norm_: stages are on different groups")

    # One operation cannot mix plain tensors and DTensors, nor DTensors of different meshes.
    by_mesh: defaultdict[DeviceMesh | None, list[torch.Tensor]] = defaultdict(list)
    for parameter in torch.nn.ModuleList(stage.submod for stage in stages).parameters():
        if parameter.grad is not None:
            mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
            by_mesh[mesh].append(parameter)

    copies = copies_in(stages)
    counted = [[each for each in held if each not in copies] for held in by_mesh.values()]
    norms = torch.stack(
        [torch.zeros((), dtype=torch.float32, device=device)]
        + [_grad_norm(parameters, norm_type) for parameters in counted if parameters]
    )
    if math.isinf(norm_type):
        total = norms.max()
        dist.all_reduce(total, dist.ReduceOp.MAX, group)
    else:
        total = norms.pow(norm_type).sum()
        dist.all_reduce(total, dist.ReduceOp.SUM, group)
        total = total.pow(1 / norm_type)
    for parameters in by_mesh.values():
        clip_grads_with_norm_(parameters, max_norm, total)
    return total


def _grad_norm(parameters: list[torch.Tensor], norm_type: float) -> torch.Tensor:
    norm = get_total_norm([p.grad for p in parameters if p.grad is not None], norm_type)
    return (norm.full_tensor() if isinstance(norm, DTensor) else norm).float()
