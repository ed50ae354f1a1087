"""Finds out which parameters of a traced model's stages are one weight of the model.

A `Pipe` copies a shared weight for each stage, but under only one of its names there, and moving a
module to an XLA device makes a parameter for every name.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import fx, nn
from torch.distributed.pipelining import Pipe

_FOUND = "xla_coll_tied_weights"


def find(pipe: Pipe) -> list[dict[int, list[str]]]:
    """For each weight that has several names or stages, its names in each of those stages."""
    if _FOUND not in pipe.split_gm.meta:  # kept, since building a stage wipes out the evidence
        aliases: dict[str, frozenset[str]] = {}
        for names in _names_of_one_weight(pipe):
            merged = frozenset(names).union(*(aliases.get(name, ()) for name in names))
            aliases.update(dict.fromkeys(merged, merged))
        weights: defaultdict[frozenset[str], dict[int, list[str]]] = defaultdict(dict)
        for index, module in enumerate(_modules(pipe)):
            for name, _ in module.named_parameters(remove_duplicate=False):
                weights[aliases[name]].setdefault(index, []).append(name)
        tied = [names for names in weights.values() if sum(map(len, names.values())) > 1]
        # In an order that does not depend on the process's hashes, as the tracer's may.
        pipe.split_gm.meta[_FOUND] = sorted(tied, key=lambda it: min(map(min, it.values())))
    found: list[dict[int, list[str]]] = pipe.split_gm.meta[_FOUND]
    return found


def tie(module: nn.Module, names: Sequence[str]) -> None:
    """Makes all these names stand for the parameter of the first."""
    for name in names[1:]:
        parent, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(parent), attribute, module.get_parameter(names[0]))


def _names_of_one_weight(pipe: Pipe) -> Iterator[list[str]]:
    """Yields lists that may overlap. A name means the same weight in every stage."""
    for copies in pipe.replicated_params:
        yield list(copies.values())
    by_tensor: defaultdict[int, list[str]] = defaultdict(list)
    for module in _modules(pipe):
        for name, parameter in module.named_parameters(remove_duplicate=False):
            by_tensor[id(parameter)].append(name)
        # The reads of one weight all have the fake tensor that stood for it in the trace.
        for scope, part in module.named_modules(remove_duplicate=False):
            if isinstance(graph := getattr(part, "graph", None), fx.Graph):
                for node in graph.find_nodes(op="get_attr"):
                    if (fake := node.meta.get("val")) is not None:
                        by_tensor[id(fake)].append(f"{scope}.{node.target}".lstrip("."))
    yield from by_tensor.values()


def _modules(pipe: Pipe) -> list[nn.Module]:
    return [pipe.get_stage_module(index) for index in range(pipe.num_stages)]
