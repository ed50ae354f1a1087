"""A DTensor that meets a plain 0-d XLA tensor, as it may meet one on the host."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

pytestmark = [pytest.mark.xla, pytest.mark.ranks(2)]


def sharded(values):
    return distribute_tensor(values, init_device_mesh("xla", (dist.get_world_size(),)), [Shard(0)])


def test_the_result_is_a_dtensor():
    values, two = torch.arange(4.0), torch.tensor(2.0)
    on_xla = sharded(values), two.to("xla")
    for compute in (
        lambda x, s: x * s + 1,
        lambda x, s: s - x,
        lambda x, s: torch.div(x, s),
        lambda x, s: s.maximum(x),
        lambda x, s: torch.where(x > s, x, s),
        lambda x, s: torch._foreach_mul([x], s)[0],
        lambda x, s: x.clone().mul_(s),
    ):
        assert isinstance(result := compute(*on_xla), DTensor)
        assert result.full_tensor().tolist() == compute(values, two).tolist()


def test_both_get_their_gradients():
    tensor = sharded(torch.arange(4.0)).requires_grad_()
    scale = torch.tensor(2.0).to("xla").requires_grad_()
    (tensor * scale).full_tensor().sum().backward()
    assert tensor.grad.full_tensor().tolist() == [2] * 4
    assert (type(scale.grad), scale.grad.item()) == (torch.Tensor, 6)


def test_a_larger_plain_tensor_is_still_refused():
    with pytest.raises(RuntimeError, match=r"got mixed torch\.Tensor and DTensor"):
        sharded(torch.ones(4)) * torch.ones(4).to("xla")
