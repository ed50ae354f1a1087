"""The two figures for XLA tensors: a whole lazy step, and one more collective inside a graph."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm

from xla_coll._bench import data, ops
from xla_coll._bench.case import STORAGE, Case
from xla_coll._bench.data import Buffers
from xla_coll._bench.tensors import as_array, as_tensor
from xla_coll._bench.trial import time_calls, time_slope
from xla_coll._internals.replay import compile_replay

# The short graph already has a result that is dropped, so both graphs pay for scratch memory.
_SHORT_GRAPH = 2


def finish_step() -> None:
    torch_xla.sync()
    xm.wait_device_ops()


class OnDevice:
    """A case's tensors on the XLA device, and the call that traces its collective."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        case = buffers.case
        # One tensor at a time, so that no host copy of the list counts towards peak memory.
        self.inputs = self._upload(data.inputs(case, buffers.rank))
        self.outputs = self._upload(
            np.zeros(shape, STORAGE[case.dtype]) for shape in case.output_shapes()
        )
        self.trace: Callable[[], object] = ops.bind(case, buffers.rank, self.outputs, self.inputs)
        finish_step()

    def count_wrong(self, results: ops.Tensors) -> int:
        case = self.buffers.case
        arrays: Iterable[np.ndarray] = (as_array(case, result) for result in results)
        if not case.kind.takes_list:
            arrays = [np.concatenate(list(arrays))]
        return data.count_wrong(case, self.buffers.rank, arrays)

    def _upload(self, arrays: Iterable[np.ndarray]) -> ops.Tensors:
        return [
            part.to(torch_xla.device())
            for array in arrays
            for part in ops.operands(self.buffers, as_tensor(self.buffers.case, array))
        ]


class StepTrial(OnDevice):
    """Tracing one call, launching its graph and waiting for the end."""

    def step(self) -> None:
        self.trace()
        finish_step()

    def time(self, repeats: int) -> float:
        return time_calls(self.step, repeats)

    def wrong(self) -> int:
        for output in self.outputs:
            output.copy_(torch.zeros(output.shape, dtype=output.dtype))
        finish_step()
        self.step()
        return self.count_wrong(self.outputs)


class GraphTrial(OnDevice):
    """The slope between two compiled graphs that differ only in their number of calls."""

    def __init__(self, buffers: Buffers) -> None:
        super().__init__(buffers)
        self._extra = _extra_calls(buffers.case)
        self._short = self._compile(_SHORT_GRAPH)
        self._long = self._compile(_SHORT_GRAPH + self._extra)

    def time(self, repeats: int) -> float:
        return time_slope(self._short, self._long, self._extra, repeats)

    def wrong(self) -> int:
        return self.count_wrong(self._long())

    def _compile(self, calls: int) -> Callable[[], ops.Tensors]:
        def trace() -> ops.Tensors:
            outputs = [torch.empty_like(output) for output in self.outputs]
            call = ops.bind(self.buffers.case, self.buffers.rank, outputs, self.inputs)
            for _ in range(calls):
                call()
            return outputs

        return compile_replay(trace)


def _extra_calls(case: Case) -> int:
    """Enough to stand out from the jitter of a launch, and few enough to compile quickly."""
    return max(4, min(64 // len(case.shapes), (64 << 20) // case.size))
