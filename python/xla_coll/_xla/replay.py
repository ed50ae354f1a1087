"""Runs a traced graph again and again without tracing it, as the `openxla` backend does."""

from collections.abc import Callable

import torch_xla
from torch import Tensor

from .. import _C
from .lazy import graph

_XLAC = torch_xla._XLAC


def compile_replay(
    trace: Callable[[], list[Tensor]], reads: list[Tensor]
) -> Callable[[], list[Tensor]]:
    """Compiles the graph of what `trace` returns, without running it.

    Nothing may be pending, now or at a replay, and `trace` must leave no tensor of its graph
    alive. The function returned runs the graph on the same inputs, waits, and gives new results.
    It holds the tensors in `reads` themselves, and a new live tensor for any other input.
    """
    capture = _C.Capture(_C.Capture.Mode.GRAPH, "a replayed graph")
    first = _C.start_graph()
    with graph.recording(capture, first) as carried:
        results = trace()
    results = [*results, carried.token]
    key = _XLAC._get_graph_hash(results)
    ids, inputs = _XLAC._get_tensors_xla_device_data_node(results, reads)
    token_index = ids.index(_XLAC._xla_get_tensor_id(first))
    _XLAC._xla_warm_up_cache(results, [])

    def replay() -> list[Tensor]:
        inputs[token_index] = capture.replay()
        outputs: list[Tensor] = _XLAC._run_cached_graph(key, inputs)
        capture.replayed(outputs[-1])
        graph.wait()
        return outputs[:-1]

    return replay
