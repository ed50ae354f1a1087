"""The backward pass of one microbatch, whole or split in two for the zero-bubble schedules."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch.autograd.graph import Node, get_gradient_edge

_Grads = tuple[torch.Tensor | None, ...]


class Backward:
    """Backpropagates `grads` from `roots` to the weights, and to the leaves in `inputs`.

    PyTorch's own split refuses outputs that are views or integers and inputs that are unused, and
    it loses the gradient of a weight whose use does not depend on the inputs.
    """

    def __init__(
        self,
        roots: Sequence[torch.Tensor],
        grads: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
    ) -> None:
        self._roots = roots
        self._grads = grads
        self._inputs = inputs
        self._grads_at_forks: dict[Node, _Grads] = {}

    def run_for_inputs(self) -> _Grads:
        """Returns the gradients of the inputs, and leaves those of the weights to `run`."""
        if not (self._roots and self._inputs):
            return (None,) * len(self._inputs)
        with _prehooks(_forks(self._roots, self._inputs), self._grads_at_forks.__setitem__):
            return torch.autograd.grad(
                self._roots, self._inputs, self._grads, retain_graph=True, allow_unused=True
            )

    def run(
        self, accumulate: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], None]
    ) -> _Grads:
        """Runs the whole pass through `accumulate`, and returns the gradients of the inputs.

        After `run_for_inputs`, each fork is given the gradient that it had then. If the result is
        dropped, nothing uses the second pass towards the inputs, and a lazy graph leaves it out.
        """
        with _prehooks(self._grads_at_forks, lambda node, _: self._grads_at_forks[node]):
            accumulate(self._roots, self._grads)
        grads = tuple(leaf.grad for leaf in self._inputs)
        for leaf in self._inputs:
            leaf.grad = None
        return grads


@contextlib.contextmanager
def _prehooks(
    nodes: Iterable[Node], hook: Callable[[Node, _Grads], _Grads | None]
) -> Iterator[None]:
    with contextlib.ExitStack() as handles:
        for node in nodes:
            handles.enter_context(node.register_prehook(partial(hook, node)))
        yield


def _forks(roots: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[Node]:
    """The nodes on the way from `roots` to `inputs` at which a gradient branches off to weights."""
    parents: dict[Node, list[Node]] = {get_gradient_edge(root).node: [] for root in roots}
    stack = list(parents)
    while stack:
        node = stack.pop()
        for child in _children(node):
            if child not in parents:
                stack.append(child)
            parents.setdefault(child, []).append(node)

    on_the_way: set[Node] = set()
    stack = [get_gradient_edge(leaf).node for leaf in inputs]
    while stack:
        node = stack.pop()
        if node not in on_the_way:
            on_the_way.add(node)
            stack.extend(parents.get(node, ()))
    return [node for node in on_the_way if not on_the_way.issuperset(_children(node))]


def _children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]
