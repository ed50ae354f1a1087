import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import (
    allreduce_hook,
    bf16_compress_wrapper,
    fp16_compress_wrapper,
)
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ranks import subgroup
from training_support import (
    WIDTH,
    Block,
    assert_matches_one_process,
    batch,
    make_model,
    sgd,
    train_data_parallel,
    whole_weights,
)
from xla_coll._requirements import HAS_XLA

if HAS_XLA:
    import torch_xla.debug.metrics as metrics

on_both_devices = pytest.mark.parametrize("device", ["xla", "cpu"])


class Branching(nn.Module):
    """Uses one block in even steps, another in odd steps, and a third never."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, 5)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.head(self.blocks[self.calls % 2](x))


@on_both_devices
@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": 1e-4}, {"gradient_as_bucket_view": True}, {"static_graph": True}],
    ids=lambda options: next(iter(options), "defaults"),
)
def test_ddp_starts_from_rank_0_and_matches_one_process(workers, device, options):
    def run():
        model = DistributedDataParallel(make_model(seed=dist.get_rank()).to(device), **options)
        losses = train_data_parallel(model, sgd(model.parameters()), device)
        assert_matches_one_process(losses, whole_weights(model))

    workers(2).run(run)


@on_both_devices
def test_ddp_with_a_communication_hook_matches_one_process(workers, device):
    def run():
        model = DistributedDataParallel(make_model().to(device))
        model.register_comm_hook(None, allreduce_hook)
        losses = train_data_parallel(model, sgd(model.parameters()), device)
        assert_matches_one_process(losses, whole_weights(model))

    workers(4).run(run)


def power_sgd_gradients(wrapper):
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(6)))
    model = DistributedDataParallel(layers, bucket_cap_mb=1e-3)
    hook = wrapper(powerSGD_hook) if wrapper else powerSGD_hook
    model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), hook)
    torch.manual_seed(dist.get_rank())
    gradients = []
    for step in range(8):
        model.zero_grad()
        loss = model(torch.randn(4, 16)).sum()
        time.sleep(0.02 * (step % 2 == dist.get_rank()))  # so that the peer queues its calls
        loss.backward()
        gradients.append([weight.grad.clone() for weight in model.parameters()])
    return gradients


@pytest.mark.parametrize("wrapper", [None, fp16_compress_wrapper, bf16_compress_wrapper])
def test_power_sgd_gives_what_it_gives_with_one_call_at_a_time_on_gloo(workers, wrapper):
    """Its hook chains calls in callbacks. Those of a complete future run at once, and in order."""

    def run():
        gloo = subgroup(0, 1, backend="gloo")

        def blocking_all_reduce(tensor, **_):
            gloo.allreduce([tensor]).wait()
            future = torch.futures.Future()
            future.set_result([tensor])
            return mock.Mock(get_future=lambda: future)

        with mock.patch.object(dist, "all_reduce", blocking_all_reduce):
            expected = power_sgd_gradients(wrapper)
        torch.testing.assert_close(power_sgd_gradients(wrapper), expected, rtol=0, atol=0)

    workers(2).run(run)


@on_both_devices
def test_ddp_finds_unused_parameters(workers, device):
    def run():
        model = DistributedDataParallel(Branching().to(device), find_unused_parameters=True)
        losses = train_data_parallel(model, sgd(model.parameters()), device)
        assert_matches_one_process(losses, whole_weights(model), Branching)
        assert model.module.blocks[2].up.weight.grad is None

    workers(2).run(run)


@on_both_devices
def test_ddp_averages_gradients_of_parameters_that_only_some_ranks_used(workers, device):
    def run():
        model = DistributedDataParallel(Branching().to(device), find_unused_parameters=True)
        model.module.calls = dist.get_rank()
        model(batch(0)[0].to(device)).sum().backward()

        reference = Branching()
        ((reference(batch(0)[0]) + reference(batch(0)[0])).sum() / 2).backward()
        torch.testing.assert_close(
            [weight.grad for weight in model.parameters()],
            [weight.grad for weight in reference.parameters()],
            check_device=False,
        )

    workers(2).run(run)


@on_both_devices
def test_ddp_accumulates_gradients_under_no_sync(workers, device):
    def run():
        model, reference = DistributedDataParallel(make_model().to(device)), make_model()
        with model.no_sync():
            model(batch(0, dist.get_rank(), 2)[0].to(device)).mean().backward()
        model(batch(1, dist.get_rank(), 2)[0].to(device)).mean().backward()

        for step in range(2):
            reference(batch(step)[0]).mean().backward()
        torch.testing.assert_close(
            [weight.grad.cpu() for weight in model.parameters()],
            [weight.grad for weight in reference.parameters()],
        )

    workers(2).run(run)


def test_ddp_sums_the_gradients_of_a_sparse_embedding_on_the_host(workers):
    def run():
        model = DistributedDataParallel(nn.Embedding(4, 1, sparse=True))
        model(torch.tensor([[0, 1, 1], [1]][dist.get_rank()])).sum().backward()
        return model.module.weight.grad.to_dense().flatten().tolist()

    assert workers(2).run(run) == [[0.5, 1.5, 0, 0]] * 2


def test_a_steady_ddp_step_is_one_graph_and_compiles_nothing(workers):
    def run():
        model = DistributedDataParallel(make_model().to("xla"))
        optimizer = sgd(model.parameters())
        train_data_parallel(model, optimizer, "xla")
        metrics.clear_all()
        train_data_parallel(model, optimizer, "xla", steps=range(3))
        return metrics.counter_value("UncachedCompile"), metrics.counter_value("CachedCompile")

    assert workers(2).run(run) == [(None, 3)] * 2


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_replays_dropout_on_xla(workers, use_reentrant):
    def run():
        ones = torch.ones(64, device="xla", requires_grad=True)
        dropped = checkpoint(nn.functional.dropout, ones, use_reentrant=use_reentrant)
        dropped.sum().backward()
        assert set(dropped.tolist()) == {0, 2}
        assert ones.grad.tolist() == dropped.tolist()

    workers(2).run(run)
