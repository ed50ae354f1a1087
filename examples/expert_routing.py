"""Routes tokens to one expert on each rank and back, as a mixture-of-experts layer does.

    xla-coll run -n 4 examples/expert_routing.py

How many tokens go where changes in every step. `all_to_all_single` takes those counts as Python
numbers, as on NCCL, so each step compiles anew. `all_to_all_ragged` takes them as a device tensor,
and compiles once. Both are checked against running all the experts locally.
"""

import argparse

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.metrics as metrics
from torch import Tensor, nn

import xla_coll

WIDTH = 16


def route_with_splits(tokens: Tensor, choices: Tensor, expert: nn.Module) -> Tensor:
    sent = nn.functional.one_hot(choices, dist.get_world_size()).sum(0)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    send_splits, receive_splits = torch.stack([sent, received]).tolist()

    order = choices.argsort()
    arrived = tokens.new_empty(sum(receive_splits), WIDTH)
    dist.all_to_all_single(arrived, tokens[order], receive_splits, send_splits)
    returned = torch.empty_like(tokens)
    dist.all_to_all_single(returned, expert(arrived), send_splits, receive_splits)
    return returned[order.argsort()]


def route_with_capacity(tokens: Tensor, choices: Tensor, expert: nn.Module) -> Tensor:
    """Every expert has room for all the tokens. Only the rows in use are sent."""
    chosen = nn.functional.one_hot(choices, dist.get_world_size())
    slots = (chosen.cumsum(0) * chosen).sum(1) - 1
    rows = tokens.new_zeros(dist.get_world_size(), *tokens.shape)
    rows[choices, slots] = tokens

    arrived, counts = xla_coll.all_to_all_ragged(rows, chosen.sum(0))
    returned, _ = xla_coll.all_to_all_ragged(expert(arrived), counts)
    return returned[choices, slots]


def make_expert(rank: int) -> nn.Module:
    torch.manual_seed(rank)
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=32, help="on each rank")
    args = parser.parse_args()

    dist.init_process_group("xla_coll")
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), torch_xla.device()
    experts = [make_expert(each) for each in range(ranks)]
    router = nn.Linear(WIDTH, ranks)
    own_expert = make_expert(rank).to(device)

    for route in (route_with_splits, route_with_capacity):
        metrics.clear_counters()
        for step in range(args.steps):
            torch.manual_seed(step * ranks + rank)
            tokens = torch.randn(args.tokens, WIDTH)
            choices = router(tokens).argmax(1)
            routed = route(tokens.to(device), choices.to(device), own_expert)
            torch_xla.sync()
            expected = [
                experts[choice](token) for token, choice in zip(tokens, choices, strict=True)
            ]
            torch.testing.assert_close(routed.cpu(), torch.stack(expected))
        if rank == 0:
            compiled = metrics.counter_value("UncachedCompile")
            print(f"{route.__name__}: {args.steps} steps right, graphs compiled: {compiled}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
