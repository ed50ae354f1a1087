"""A transformer block with tensor and sequence parallelism, compiled whole.

    xla-coll run -n 2 examples/tensor_parallel.py

Each rank holds a part of every weight, and a part of the sequence between the sublayers. The
block is trained next to an unsharded copy, and must reach the same losses.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_xla
from torch import Tensor

import xla_coll

LENGTH, WIDTH, HEADS, STEPS = 24, 48, 12, 20
HEAD_WIDTH = WIDTH // HEADS

# The shape of each weight, and the dim along which it is sharded.
LAYOUT = {
    "attention_norm": ((WIDTH,), 0),
    "qkv": ((WIDTH, 3 * WIDTH), 1),  # columns are ordered by head
    "attention_out": ((WIDTH, WIDTH), 0),
    "mlp_norm": ((WIDTH,), 0),
    "up": ((WIDTH, 4 * WIDTH), 1),
    "down": ((4 * WIDTH, WIDTH), 0),
}

Weights = dict[str, Tensor]


def attention(x: Tensor, weights: Weights) -> Tensor:
    """Causal attention with as many heads as `weights` has."""
    q, k, v = (x @ weights["qkv"]).view(LENGTH, -1, 3, HEAD_WIDTH).permute(2, 1, 0, 3)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return mixed.transpose(0, 1).flatten(1) @ weights["attention_out"]


def mlp(x: Tensor, weights: Weights) -> Tensor:
    return F.gelu(x @ weights["up"]) @ weights["down"]


def unsharded_loss(weights: Weights, x: Tensor, target: Tensor) -> Tensor:
    for sublayer, gain in ((attention, weights["attention_norm"]), (mlp, weights["mlp_norm"])):
        x = x + sublayer(F.layer_norm(x, [WIDTH]) * gain, weights)
    return F.mse_loss(x, target)


def sharded_loss(weights: Weights, x: Tensor, target: Tensor) -> Tensor:
    """This rank's share of the loss. Gradients are those of the sum of all shares."""
    gains = xla_coll.all_gather_coalesced([weights["attention_norm"], weights["mlp_norm"]])
    for sublayer, gain in zip((attention, mlp), gains, strict=True):
        sequence = xla_coll.all_gather_coalesced(F.layer_norm(x, [WIDTH]) * gain)
        x = x + xla_coll.reduce_scatter_coalesced(sublayer(sequence, weights))
    return F.mse_loss(x, target) / dist.get_world_size()


def train(loss_of: Callable[..., Tensor], weights: Weights, *batch: Tensor) -> Tensor:
    optimizer = torch.optim.SGD([weight.requires_grad_() for weight in weights.values()], lr=0.2)
    losses = []
    for _ in range(STEPS):
        loss = loss_of(weights, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        losses.append(loss.detach())
    return torch.stack(losses)


def shard(tensor: Tensor, dim: int = 0) -> Tensor:
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()].to(torch_xla.device())


def compare() -> None:
    if HEADS % dist.get_world_size():
        raise SystemExit(f"the number of ranks must divide the {HEADS} heads")
    torch.manual_seed(0)
    x, target = torch.randn(2, LENGTH, WIDTH)
    weights = {
        name: torch.ones(shape) if len(shape) == 1 else torch.randn(shape) / shape[0] ** 0.5
        for name, (shape, _) in LAYOUT.items()
    }
    shards = {name: shard(weights[name], dim) for name, (_, dim) in LAYOUT.items()}

    compiled = torch.compile(sharded_loss, backend="openxla", fullgraph=True)
    shares = train(compiled, shards, shard(x), shard(target))
    losses = xla_coll.all_reduce_coalesced(shares).cpu()
    expected = train(unsharded_loss, weights, x, target)

    if dist.get_rank() == 0:
        for step in (0, STEPS // 2, STEPS - 1):
            print(f"step {step:2}: sharded {losses[step]:.6f}, unsharded {expected[step]:.6f}")
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)


if __name__ == "__main__":
    dist.init_process_group("xla_coll")
    compare()
    dist.destroy_process_group()
