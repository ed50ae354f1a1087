"""PyTorch's schedules, on stages split by hand, against the unsplit model."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.metrics as metrics
from torch import nn

from pipelining_support import (
    SCHEDULES,
    VOCABULARY,
    WIDTH,
    Block,
    Chain,
    Embed,
    Head,
    assert_close,
    assert_outputs_match,
    assert_same_gradients,
    assert_step_matches,
    batch,
    language_model,
    make_schedule,
    run,
    split_by_hand,
    squared_error,
    stage_count,
)
from xla_coll.pipelining import PipelineStage


def _train(name, device="xla", backend=None):
    group = dist.new_group(backend=backend) if backend else None
    ranks = dist.get_world_size()
    model = language_model(stage_count(name, ranks))
    stages = split_by_hand(model, name, device, group)
    schedule = make_schedule(name, stages, 2 * ranks)
    modules = nn.ModuleList([model, *(stage.submod for stage in stages)])
    optimizer = torch.optim.SGD(modules.parameters(), lr=0.1)
    for seed in range(2):
        assert_step_matches(schedule, stages, model, *batch(4 * ranks, seed=seed))
        optimizer.step()


@pytest.mark.parametrize("name", SCHEDULES)
def test_training_matches_the_unsplit_model(workers, name):
    workers(2).run(_train, name)


@pytest.mark.parametrize("name", ["1F1B", "ZBVZeroBubble"])
def test_training_matches_on_four_ranks(workers, name):
    workers(4).run(_train, name)


@pytest.mark.parametrize("name", ["1F1B", "InterleavedZeroBubble"])
def test_training_matches_across_hosts(workers, name):
    workers(2, hosts="01").run(_train, name)


@pytest.mark.parametrize("backend", [None, "gloo"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_training_matches_on_host_tensors(workers, name, backend):
    workers(2).run(_train, name, "cpu", backend)


def _evaluate_around_training(name):
    model = language_model(stage_count(name, 2))
    stages = split_by_hand(model, name, "xla")
    schedule = make_schedule(name, stages, 4, scale_grads=True)
    tokens, target = batch(8)
    expected = model(tokens)

    def evaluate():
        output, losses = run(schedule.eval, stages, tokens, target)
        if stages[-1].is_last:
            assert_outputs_match(output, losses, expected, target)
        assert_same_gradients(stages, model.__getitem__)

    evaluate()
    run(schedule.step, stages, tokens, target)
    (squared_error(expected, target) / 4).backward()
    evaluate()


@pytest.mark.parametrize("name", SCHEDULES)
def test_evaluation_matches_and_leaves_the_averaged_gradients_alone(workers, name):
    workers(2).run(_evaluate_around_training, name)


def _infer():
    model = language_model(2)
    stages = split_by_hand(model, "GPipe", "xla")
    tokens, _ = batch(8)
    schedule = make_schedule("GPipe", stages, 4, loss_fn=None)
    output = schedule.step(tokens.to("xla")) if stages[0].is_first else schedule.step()
    assert_close(output, model(tokens) if stages[0].is_last else None)


def test_a_schedule_without_a_loss_returns_the_output(workers):
    workers(2).run(_infer)


class Spread(nn.Module):
    """Returns a view, a value that nobody uses, a boolean mask and constants."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(WIDTH, 1)

    def forward(self, hidden, mask):
        return hidden.transpose(0, 1), self.spare(hidden), mask.bool(), None, 0.5


class Reuse(nn.Module):
    """Uses one weight twice, and another apart from its inputs."""

    def __init__(self):
        super().__init__()
        self.twice = nn.Linear(WIDTH, WIDTH)
        self.apart = nn.Parameter(torch.randn(WIDTH))

    def forward(self, hidden, unused, mask, nothing, scale):
        assert nothing is None
        hidden = self.twice(self.twice(hidden.transpose(0, 1)).tanh())
        return hidden * scale, mask, self.apart.sin()


class Shifted(Head):
    def forward(self, hidden, mask, shift):
        return super().forward(hidden + shift, mask)


def _train_awkward_model(name):
    torch.manual_seed(0)
    model = Chain(Embed().requires_grad_(False), Chain(Block(), Spread()), Reuse(), Shifted())
    stages = split_by_hand(model, name, "xla")
    assert_step_matches(make_schedule(name, stages, 2), stages, model, *batch(4))


@pytest.mark.parametrize("name", ["LoopedBFS", "InterleavedZeroBubble"])
def test_frozen_unused_and_reused_values_get_the_gradients_of_the_unsplit_model(workers, name):
    workers(2).run(_train_awkward_model, name)


def _defer_weights(name):
    model, calls = language_model(4), []
    stages = [
        PipelineStage(
            copy.deepcopy(model[i]), i, 4, "cpu", dw_builder=lambda i=i: lambda: calls.append(i)
        )
        for i in (dist.get_rank(), dist.get_rank() + 2)
    ]
    assert_step_matches(make_schedule(name, stages, 4), stages, model, *batch(8))
    assert sorted(calls) == [stage.stage_index for stage in stages for _ in range(4)]


@pytest.mark.parametrize("name", ["Interleaved1F1B", "InterleavedZeroBubble"])
def test_dw_builder_runs_once_for_each_microbatch(workers, name):
    workers(2).run(_defer_weights, name)


def _count_compilations(name):
    # A length that no other test uses, so that the first count is of real compilations.
    length = 20 + SCHEDULES.index(name)
    stages = split_by_hand(language_model(stage_count(name, 2)), name, "xla")

    def compilations(microbatches, steps):
        schedule = make_schedule(name, stages, microbatches)
        before = metrics.counter_value("UncachedCompile") or 0
        for seed in range(steps):
            run(schedule.step, stages, *batch(2 * microbatches, length, seed))
            torch_xla.sync()
            for stage in stages:
                stage.submod.zero_grad()
        return metrics.counter_value("UncachedCompile") - before

    assert compilations(4, steps=1) >= 3
    assert compilations(4, steps=3) == 0
    # Only the graphs that cut the batch and join the outputs know the number of microbatches.
    assert compilations(12, steps=1) <= 2


@pytest.mark.parametrize("name", ["GPipe", "1F1B", "InterleavedZeroBubble"])
def test_compilations_grow_with_neither_steps_nor_microbatches(workers, name):
    workers(2).run(_count_compilations, name)


def _hold_first_stage_until_second_has_computed(marker):
    stages = split_by_hand(language_model(2), "GPipe", "xla")
    started = []

    def wait_for_marker(module, inputs):
        # A file, because to wait on the group would itself launch this rank's graph.
        deadline = time.monotonic() + 60
        while started and not marker.exists():
            assert time.monotonic() < deadline, "stage 1 never computed the first microbatch"
            time.sleep(0.01)
        started.append(True)

    def loss_fn(output, target):
        assert output.cpu().shape == (2, 5, VOCABULARY)
        marker.touch()
        return squared_error(output, target)

    if stages[0].is_first:
        stages[0].submod.register_forward_pre_hook(wait_for_marker)
    run(make_schedule("GPipe", stages, 2, loss_fn).step, stages, *batch(4))


def test_a_stage_computes_a_microbatch_while_its_neighbour_is_in_the_next(workers, tmp_path):
    workers(2).run(_hold_first_stage_until_second_has_computed, tmp_path / "computed")
