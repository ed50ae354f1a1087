"""Runs a traced graph again and again without tracing it, as the `openxla` backend does."""

from collections.abc import Callable

import torch
import torch_xla
import torch_xla.core.xla_model as xm


def compile_replay(results: list[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
    """Compiles the pending graph of `results`, which stays pending.

    The function returned runs that graph on its present inputs, waits, and gives new results.
    """
    graph = torch_xla._XLAC._get_graph_hash(results)
    _, inputs = torch_xla._XLAC._get_tensors_xla_device_data_node(results)
    torch_xla._XLAC._xla_warm_up_cache(results, [])

    def replay() -> list[torch.Tensor]:
        outputs: list[torch.Tensor] = torch_xla._XLAC._run_cached_graph(graph, inputs)
        xm.wait_device_ops()
        return outputs

    return replay
