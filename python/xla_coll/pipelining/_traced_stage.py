"""A stage of a model that the tracer has split."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import Pipe
from torch.fx import GraphModule, Node, map_arg
from torch.fx.graph import CodeGen

from . import _tied_weights
from ._endpoint import Values
from ._stage import PipelineStage
from ._torch import retarget_factories, tree_leaves
from ._tracing import TracedInputs


def build_stage(
    pipe: Pipe, stage_index: int, device: torch.device, group: dist.ProcessGroup | None = None
) -> PipelineStage:
    """Takes the place of ``pipe.build_stage``, and likewise moves the stage's module to `device`.

    Only the first stage is given the model's inputs. Each value goes straight to the stages that
    use it, however far ahead they are. Weights that are tied in the model stay tied.
    """
    module = pipe.get_stage_module(stage_index)
    assert isinstance(module, GraphModule)
    # The tracer may give the first module the model's signature, even where the module takes the
    # same inputs in another order.
    module.graph.set_codegen(CodeGen())
    module.recompile()
    retarget_factories(module, torch.device(device))
    weights = _tied_weights.find(pipe)
    module.to(device)
    for names in weights:
        _tied_weights.tie(module, names.get(stage_index, []))
    stage = _TracedStage(pipe, module, stage_index, device, group)
    stage.share_weights({index: it[0] for index, it in names.items()} for names in weights)
    return stage


class _TracedStage(PipelineStage):
    """Follows the pipe's outer graph, in which each stage is one call."""

    def __init__(
        self,
        pipe: Pipe,
        module: torch.nn.Module,
        stage_index: int,
        device: torch.device,
        group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__(module, stage_index, pipe.num_stages, device, group=group)
        graph = pipe.split_gm.graph
        calls = [node for node in graph.nodes if node.op == "call_module"]
        self._inputs = TracedInputs(pipe)
        self._call = calls[stage_index]
        self._result = graph.output_node()
        self._incoming: dict[int, list[Node]] = {}
        self._outgoing: dict[int, list[Node]] = {}
        for target, call in enumerate(calls):
            needed = call.all_input_nodes
            if call is calls[-1]:
                needed += [node for node in self._result.all_input_nodes if node not in needed]
            for node in needed:
                source = _producer(node, calls)
                if source < target == stage_index:
                    self._incoming.setdefault(source, []).append(node)
                elif stage_index == source < target:
                    self._outgoing.setdefault(target, []).append(node)
        self._sources = list(self._incoming)

    def _forward(
        self, received: dict[int, Values], args: Values, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[int, Values]]:
        known = self._inputs.bind(args, kwargs) if self.is_first else {}
        for source, nodes in self._incoming.items():
            known.update(zip(nodes, received[source], strict=True))
        output = self._call_module(map_arg(self._call.args, known.__getitem__), {})
        known[self._call] = output
        for user in self._call.users:
            if user.op == "call_function":
                known[user] = output[user.args[1]]

        if self.is_last:
            results = tree_leaves(map_arg(self._result.args, known.__getitem__))
            output = results[0] if len(results) == 1 else tuple(results)
        sent = {
            target: tuple(known[node] for node in nodes) for target, nodes in self._outgoing.items()
        }
        return output, sent


def _producer(node: Node, calls: list[Node]) -> int:
    """The stage that holds `node`: an input of the model, a stage's output, or an item of one."""
    if node.op == "placeholder":
        return 0
    return calls.index(node if node.op == "call_module" else node.all_input_nodes[0])
