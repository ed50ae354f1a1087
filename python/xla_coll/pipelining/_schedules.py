"""What a step of PyTorch's schedules lacks for the gradients of the unsplit model.

A schedule divides the gradients by the number of microbatches when it is done. That is wrong for
microbatches of different sizes and for gradients of earlier steps, and DualPipeV may forget it. So
on our stages each loss is weighted instead. Nor does a schedule know of shared weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _sharing
from ._stage import PipelineStage
from ._torch import Schedule, plan_of, stages_of, tree_map, wrap_steps


def install() -> None:
    wrap_steps(_step)


def _step(stock: Callable[..., Any], schedule: Schedule, args: Any, kwargs: Any) -> Any:
    stages = sorted(stages_of(schedule), key=lambda stage: stage.stage_index)
    ours = [stage for stage in stages if isinstance(stage, PipelineStage)]
    if len(ours) != len(stages):
        return stock(*args, **kwargs)
    microbatches, trains = plan_of(schedule)
    averages, schedule.scale_grads = schedule.scale_grads, False
    try:
        shares = _shares(kwargs.get("target"), microbatches) if averages else None
        for stage in ours:
            stage.begin_step(microbatches, trains, shares)
        _sharing.begin_step(ours)
        output = stock(*args, **kwargs)
    except Exception as error:
        # The stages report their own failures, but this may be the loss function's.
        if ours[-1].output_chunks:
            ours[-1].fail(error)
        raise
    finally:
        schedule.scale_grads = averages
        ours[-1].output_chunks.clear()
    _sharing.end_step(ours)
    ours[0].flush()
    return tree_map(lambda it: it.detach() if isinstance(it, torch.Tensor) else it, output)


def _shares(target: object, microbatches: int) -> Sequence[float]:
    """The part of the batch's rows that each microbatch has, as the schedule will cut `target`."""
    rows = len(target) if isinstance(target, torch.Tensor) else 0
    # A target that is too short to cut is a placeholder, as for a model that computes its own loss.
    rows = max(rows, microbatches)
    least, longer = divmod(rows, microbatches)
    return [(least + (index < longer)) / rows for index in range(microbatches)]
