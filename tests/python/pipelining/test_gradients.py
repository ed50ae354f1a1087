"""With default arguments, a pipeline has the gradients of the unsplit model's mean loss."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.metrics as metrics
from torch import nn
from torch.distributed import pipelining as stock
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from pipelining_support import SCHEDULES, SINGLE, assert_close, run, stage_count, stage_indices
from xla_coll.pipelining import PipelineError, PipelineStage, build_stage, clip_grad_norm_, pipeline

MAX_NORM = 0.01


class Chain(nn.Sequential):
    def forward(self, hidden):  # PyTorch's tracer cannot split a class of torch.nn itself
        for layer in self:
            hidden = layer(hidden)
        return hidden


def layers(tied=(), seed=0):
    """Four layers, of which those in `tied` have one weight."""
    torch.manual_seed(seed)
    model = Chain(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4)))
    for index in tied:
        model[index][0].weight = model[tied[0]][0].weight
    return model


def rows(count, seed=0):
    return torch.randn(2, count, 4, generator=torch.Generator().manual_seed(seed)).unbind()


def default_schedule(name, stages, microbatches=4, loss_fn=mse_loss):
    held = stages[0] if name in SINGLE else stages
    return getattr(stock, f"Schedule{name}")(held, microbatches, loss_fn)


def traced(model, name, device, trace=pipeline, group=None):
    cuts = range(0, 4, 4 // stage_count(name, dist.get_world_size(group)))[1:]
    points = {str(index): stock.SplitPoint.BEGINNING for index in cuts}
    pipe = trace(copy.deepcopy(model), (torch.ones(2, 4),), split_spec=points)
    return [build_stage(pipe, index, device, group) for index in stage_indices(name, group)]


def named_parameters(stages):
    for stage in stages:
        module = getattr(stage.submod, "module", stage.submod)
        yield from module.named_parameters(remove_duplicate=False)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_alike(schedule, stages, model, sizes, replica=0, replicas=1):
    """Twice: accumulates a batch of each size, clips, and updates."""
    ours = dict.fromkeys(parameter for _, parameter in named_parameters(stages))
    optimizers = [torch.optim.SGD(each, lr=10.0) for each in (list(ours), model.parameters())]
    for _ in range(2):
        for seed, size in enumerate(sizes):
            inputs, target = rows(size * replicas, seed)
            mine = [each.chunk(replicas)[replica] for each in (inputs, target)]
            run(schedule.step, stages, *mine)
            mse_loss(model(inputs), target).backward()
            for name, parameter in named_parameters(stages):
                assert_close(whole(parameter.grad), model.get_parameter(name).grad)
        norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        assert norm > MAX_NORM
        assert_close(clip_grad_norm_(stages, MAX_NORM), norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for name, parameter in named_parameters(stages):
            assert_close(whole(parameter), model.get_parameter(name))


def _train_traced(name, device, tied, sizes, trace=pipeline, backend=None):
    group = dist.new_group(backend=backend) if backend else None
    model = layers(tied)
    stages = traced(model, name, device, trace, group)
    assert_trains_alike(default_schedule(name, stages), stages, model, sizes)


@pytest.mark.parametrize("name", SCHEDULES)
def test_uneven_batches_accumulate_with_a_weight_of_three_layers(workers, name):
    workers(2).run(_train_traced, name, "cpu", (0, 2, 3), (9, 6))


@pytest.mark.parametrize("name", ["1F1B", "DualPipeV"])
@pytest.mark.parametrize("lowering", ["intent", "portable"])
def test_the_same_holds_on_xla_devices(workers, name, lowering):
    env = {"XLA_COLL_LOWERING": lowering} if lowering == "portable" else {}
    workers(2, **env).run(_train_traced, name, "xla", (0, 2, 3), (9, 8))


def test_a_weight_that_is_tied_within_one_stage_stays_tied_on_its_device(workers):
    workers(2).run(_train_traced, "1F1B", "xla", (2, 3), (8,))


def test_a_pipe_of_pytorchs_tracer_shares_over_gloo(workers):
    workers(2).run(_train_traced, "ZBVZeroBubble", "cpu", (1, 2, 3), (8, 8), stock.pipeline, "gloo")


def _train_without_a_target(length):
    def loss_fn(output, _target):
        return output.square().mean()

    model, (inputs, _) = layers(), rows(8)
    stages = traced(model, "GPipe", "cpu")
    run(default_schedule("GPipe", stages, 4, loss_fn).step, stages, inputs, torch.zeros(length))
    loss_fn(model(inputs), None).backward()
    for name, parameter in named_parameters(stages):
        assert_close(parameter.grad, model.get_parameter(name).grad)


@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_placeholder_for_the_target_weights_the_losses_equally(workers, length):
    workers(2).run(_train_without_a_target, length)


def _start_from_different_seeds():
    stages = traced(layers((0, 3), seed=dist.get_rank()), "GPipe", "cpu")
    run(default_schedule("GPipe", stages).eval, stages, *rows(8))
    name = "0.0.weight" if stages[0].is_first else "3.0.weight"
    assert torch.equal(stages[0].submod.get_parameter(name), layers()[0][0].weight)


def test_copies_start_from_the_earliest_stages_value(workers):
    workers(2).run(_start_from_different_seeds)


class Layer(nn.Module):
    """One layer of a model, under the name that it has there."""

    def __init__(self, model, index):
        super().__init__()
        self.add_module(str(index), model[index])

    def forward(self, hidden):
        return next(self.children())(hidden)


def by_hand(model, name, tied, device="cpu", group=None, wrap=lambda part: part):
    model = copy.deepcopy(model)  # in which the stages of a rank still hold one parameter
    stages = [
        PipelineStage(wrap(Layer(model, index).to(device)), index, 4, device, group=group)
        for index in stage_indices(name, group)
    ]
    for stage in stages:
        stage.share_weights([{index: f"{index}.0.weight" for index in tied}])
    return stages


def _train_by_hand(name, tied):
    model = layers(tied)
    stages = by_hand(model, name, tied)
    assert_trains_alike(default_schedule(name, stages), stages, model, (9, 6))


@pytest.mark.parametrize("tied", [(0, 3), (0, 1, 2), (0, 1, 2, 3)], ids=str)
def test_stages_that_were_split_by_hand_share_what_they_declare(workers, tied):
    workers(2).run(_train_by_hand, "ZBVZeroBubble", tied)


def _train_replicas(device, how):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "dp"))
    model, group = layers((0, 2, 3)), mesh.get_group("pp")
    if how == "ddp":
        stages = traced(model, "1F1B", device, group=group)
        stages[0].submod = DistributedDataParallel(
            stages[0].submod, process_group=mesh.get_group("dp"), gradient_as_bucket_view=True
        )
    else:

        def shard(part):
            return fully_shard(copy.deepcopy(part), mesh=mesh["dp"])

        stages = by_hand(model, "LoopedBFS", (0, 2, 3), device, group, shard)
    schedule = default_schedule("1F1B" if how == "ddp" else "LoopedBFS", stages, 2)
    assert_trains_alike(schedule, stages, model, (5, 4), mesh.get_local_rank("dp"), 2)


@pytest.mark.parametrize("device, how", [("cpu", "ddp"), ("xla", "ddp"), ("cpu", "fully_shard")])
def test_shared_weights_compose_with_data_parallelism(workers, device, how):
    workers(4).run(_train_replicas, device, how)


def _count_compilations():
    stages = traced(layers((0, 3)), "1F1B", "xla")
    schedule, counts = default_schedule("1F1B", stages), []
    for seed in range(4):
        run(schedule.step, stages, *rows(10, seed))
        torch_xla.sync()
        stages[0].submod.zero_grad()
        counts.append(metrics.counter_value("UncachedCompile"))
    assert counts[1] == counts[3]


def test_a_steady_loop_with_shared_weights_compiles_nothing(workers):
    workers(2).run(_count_compilations)


def _declare_badly():
    rank, group = dist.get_rank(), dist.new_group()
    stage = PipelineStage(nn.Linear(4, 4 + rank), rank, 2, "cpu", group=group)
    with pytest.raises(ValueError, match=r"share_weights: weights has .* there are 2 stages"):
        stage.share_weights([{0: "weight", 2: "weight"}])
    with pytest.raises(ValueError, match=f"in stage {rank} Linear has no attribute `wait`"):
        stage.share_weights([{0: "wait", 1: "wait"}])
    stage.share_weights([{0: "weight", 1: "weight"}])
    with pytest.raises(PipelineError, match=r"stage 0 shares \(float32\[4, 4\]\) with stage 1"):
        run(default_schedule("GPipe", [stage]).step, [stage], *rows(8))


def test_a_wrong_declaration_is_refused(workers):
    workers(2).run(_declare_badly)


def _fail_in_the_loss():
    stage = PipelineStage(nn.Linear(4, 4), dist.get_rank(), 2, "cpu", group=dist.new_group())
    schedule = default_schedule("GPipe", [stage], loss_fn=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError if stage.is_last else PipelineError, match="by zero"):
        run(schedule.step, [stage], *rows(8))


def test_an_exception_of_the_loss_function_reaches_the_other_ranks(workers):
    workers(2).run(_fail_in_the_loss)
