import functools
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from training_support import (
    assert_matches_one_process,
    batch,
    make_model,
    sgd,
    train,
    train_data_parallel,
    whole_weights,
)
from xla_coll._requirements import HAS_XLA

if HAS_XLA:
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as metrics
    from torch_xla.distributed.fsdp import (
        XlaFullyShardedDataParallel,
        consolidate_sharded_state_dicts,
    )
    from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

on_both_devices = pytest.mark.parametrize("device", ["xla", "cpu"])

COALESCED = {
    "coalesce_all_gather_ops": True,
    "shard_param_on_dim_0": True,  # torch_xla's coalescing assumes it
    "reduce_scatter_bucket_size_mb": 1,
}


def tensor_parallel(model, mesh):
    for block in model[:2]:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def fully_sharded(model, mesh, **options):
    for module in [*model[:2], model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def test_optimizer_step_of_xla_model_matches_one_process(workers):
    def run():
        model = make_model(seed=dist.get_rank()).to("xla")
        xm.broadcast_master_param(model)
        optimizer = sgd(model.parameters())
        losses = train_data_parallel(model, optimizer, "xla", step_with=xm.optimizer_step)
        assert_matches_one_process(losses, whole_weights(model))

    workers(2).run(run)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {}),
        (2, {"flatten_parameters": True}),
        (4, COALESCED),
    ],
    ids=["defaults", "flattened", "coalesced"],
)
def test_torch_xla_fsdp_matches_one_process(workers, size, options):
    def run():
        shard = functools.partial(XlaFullyShardedDataParallel, **options)
        model = make_model().to("xla")
        model[0], model[1] = shard(model[0]), shard(model[1])
        model = shard(model)
        losses = train_data_parallel(model, sgd(model.parameters()), "xla")

        shards = [None] * size
        dist.all_gather_object(shards, {k: v.cpu() for k, v in model.state_dict().items()})
        whole = make_model()
        whole.load_state_dict(consolidate_sharded_state_dicts(shards, model.get_shard_metadata()))
        assert_matches_one_process(losses, whole_weights(whole))

    workers(size).run(run)


@pytest.mark.parametrize(("size", "bucket_mb"), [(2, 0), (4, 1)], ids=["defaults", "coalesced"])
def test_torch_xla_zero_1_matches_one_process(workers, size, bucket_mb):
    def run():
        model = make_model().to("xla")
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(),
            torch.optim.SGD,
            lr=0.1,
            momentum=0.9,
            grad_clipping=False,
            pin_layout=not bucket_mb,
            bucket_cap_mb_all_gather=bucket_mb,
            bucket_cap_mb_reduce_scatter=bucket_mb,
        )
        losses = train_data_parallel(model, optimizer, "xla")
        assert_matches_one_process(losses, whole_weights(model))

    workers(size).run(run)


@on_both_devices
def test_tensor_parallelism_matches_one_process(workers, device):
    def run():
        model = tensor_parallel(make_model().to(device), init_device_mesh(device, (2,)))
        assert model[0].up.weight.to_local().shape == (6, 8)
        losses = train(model, sgd(model.parameters()), device)
        assert_matches_one_process(losses, whole_weights(model))

    workers(2).run(run)


@on_both_devices
@pytest.mark.parametrize("reshard", [True, False], ids=["reshard", "keep"])
def test_fully_shard_matches_one_process(workers, device, reshard):
    def run():
        mesh = init_device_mesh(device, (2,))
        model = fully_sharded(make_model(), mesh, reshard_after_forward=reshard)
        losses = train_data_parallel(model, sgd(model.parameters()), device)
        assert model[0].up.weight.to_local().shape == (6, 8)
        assert_matches_one_process(losses, whole_weights(model))

    workers(2).run(run)


@on_both_devices
def test_fully_shard_divides_gradients_by_the_factor_it_is_given(workers, device):
    def run():
        model = fully_shard(make_model(), mesh=init_device_mesh(device, (2,)))
        model.set_gradient_divide_factor(5)
        model(batch(0, dist.get_rank(), 2)[0].to(device)).sum().backward()
        reference = make_model()
        (reference(batch(0)[0]).sum() / 5).backward()
        torch.testing.assert_close(
            [weight.grad.full_tensor().cpu() for weight in model.parameters()],
            [weight.grad for weight in reference.parameters()],
        )

    workers(2).run(run)


@on_both_devices
def test_fully_shard_with_clipping_and_adam_matches_one_process(workers, device):
    def clipped_adam(parameters, **options):
        parameters = list(parameters)

        def clip(*_):
            torch.nn.utils.clip_grad_norm_(parameters, 0.1)

        # With so large an epsilon, the size of a gradient matters.
        optimizer = torch.optim.Adam(parameters, lr=0.1, eps=0.01, **options)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    def run():
        model = fully_sharded(make_model(), init_device_mesh(device, (2,)))
        optimizer = clipped_adam(model.parameters(), capturable=device == "xla")
        losses = train_data_parallel(model, optimizer, device)
        assert_matches_one_process(losses, whole_weights(model), make_optimizer=clipped_adam)

    workers(2).run(run)


def test_fully_shard_starts_on_meta_and_accumulates_in_mixed_precision(workers):
    def run():
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        model = fully_sharded(
            make_model().to("meta"), init_device_mesh("xla", (2,)), mp_policy=policy
        )
        model.to_empty(device="xla")
        reference = make_model()
        set_model_state_dict(
            model, reference.state_dict(), options=StateDictOptions(full_state_dict=True)
        )
        for step in range(2):
            model.set_requires_gradient_sync(step == 1)
            outputs = model(batch(step, dist.get_rank(), 2)[0].to("xla"))
            assert outputs.dtype == torch.bfloat16
            outputs.mean().backward()
            reference(batch(step)[0]).mean().backward()
        torch.testing.assert_close(
            [weight.grad.full_tensor().cpu() for weight in model.parameters()],
            [weight.grad for weight in reference.parameters()],
            rtol=0.03,
            atol=3e-3,
        )

    workers(2).run(run)


def test_fully_shard_keeps_only_shards_between_steps_and_compiles_nothing_more(workers):
    def run():
        model = fully_shard(
            torch.nn.Linear(8, 1006, bias=False), mesh=init_device_mesh("xla", (2,))
        )
        optimizer = sgd(model.parameters())
        for _ in range(4):
            metrics.clear_counters()
            model(torch.ones(8).to("xla")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            about_to_be_stored = torch_xla._XLAC._xla_tensors_report(0, "")
            torch_xla.sync()
        assert metrics.counter_value("UncachedCompile") is None
        return set(re.findall(r"Tensor: id=\d+, shape=f32\[(.*?)\]", about_to_be_stored))

    for shapes in workers(2).run(run):
        assert "503,8" in shapes
        assert not shapes & {"1006,8", "8,1006", "8048", "2,4024"}


@on_both_devices
def test_fully_shard_with_replicas_matches_one_process(workers, device):
    def run():
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("replicate", "shard"))
        model = fully_sharded(make_model(), mesh)
        losses = train_data_parallel(model, sgd(model.parameters()), device)
        assert_matches_one_process(losses, whole_weights(model))

    workers(4).run(run)


@on_both_devices
def test_fully_shard_over_tensor_parallelism_matches_one_process(workers, device):
    def run():
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "tensor"))
        model = tensor_parallel(make_model().to(device), mesh["tensor"])
        model = fully_sharded(model, mesh["data"])
        losses = train(model, sgd(model.parameters()), device, mesh["data"].get_local_rank(), 2)
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        assert_matches_one_process(losses, whole_weights(model))

    workers(4).run(run)


@on_both_devices
def test_training_resumes_from_a_checkpoint_on_another_number_of_ranks(workers, device, tmp_path):
    def start(seed):
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        model = tensor_parallel(make_model(seed).to(device), mesh)
        return model, sgd(model.parameters())

    def first_half():
        model, optimizer = start(seed=0)
        losses = train(model, optimizer, device, steps=range(2))
        weights, momenta = get_state_dict(model, optimizer)
        dcp.save({"weights": weights, "momenta": momenta}, checkpoint_id=tmp_path)
        return losses

    def second_half(earlier):
        model, optimizer = start(seed=1)
        weights, momenta = get_state_dict(model, optimizer)
        dcp.load({"weights": weights, "momenta": momenta}, checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=momenta)
        losses = train(model, optimizer, device, steps=range(2, 4))
        assert_matches_one_process(torch.cat([earlier, losses]), whole_weights(model))

    workers(2).run(second_half, workers(4).run(first_half)[0])


def test_a_mesh_of_xla_devices_has_a_real_group_along_each_dimension(workers):
    def run():
        mesh = init_device_mesh("xla", (2, 2), mesh_dim_names=("rows", "columns"))
        sums = [torch.tensor(10 ** dist.get_rank(), device="xla") for _ in range(2)]
        dist.all_reduce(sums[0], group=mesh.get_group("rows"))
        dist.all_reduce(sums[1], group=mesh["columns"].get_group())
        return [each.item() for each in sums]

    assert workers(4).run(run) == [[101, 11], [1010, 11], [101, 1100], [1010, 1100]]


def test_distribute_tensor_gives_a_dtensor_of_rank_0s_data(workers):
    def run():
        whole = torch.arange(15.0).view(5, 3)
        mesh = init_device_mesh("xla", (2,))
        rows = distribute_tensor(whole + 100 * dist.get_rank(), mesh, [Shard(0)])
        assert type(rows) is DTensor
        for placed, dim in ((rows, 0), (rows.redistribute(placements=[Shard(1)]), 1)):
            assert placed.to_local().tolist() == whole.chunk(2, dim)[dist.get_rank()].tolist()

    workers(2).run(run)


def test_random_dtensors_agree_between_replicas_and_differ_between_shards(workers):
    def run():
        torch_xla.manual_seed(0)
        mesh = init_device_mesh("xla", (2, 2))
        tensor = distribute_tensor(torch.zeros(16), mesh, [Replicate(), Shard(0)])
        return [tensor.uniform_().to_local().tolist() for _ in range(2)]

    draws = workers(4).run(run)
    assert draws[:2] == draws[2:]
    assert len({tuple(draw) for shard in draws[:2] for draw in shard}) == 4
