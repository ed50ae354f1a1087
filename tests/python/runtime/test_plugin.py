"""What the CPU plugin changes about XLA, beside collectives."""

import gzip
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.runtime as xr
from torch_xla.debug import profiler
from torch_xla.utils import dlpack

from xla_coll import _runtime, testing
from xla_coll.testing import Workers


def _multiply_by_a_changing_weight():
    inputs, weight = torch.ones(64, 768).to("xla"), torch.ones(768, 768).to("xla")
    for step in range(3):
        product = inputs @ weight
        torch_xla.sync()
        assert product.cpu().unique().tolist() == [768 * 2**step]
        weight.mul_(2)
        torch_xla.sync()


def test_a_large_weight_is_read_afresh_after_an_update(workers):
    """At a real model's sizes, XLA's XNNPACK dot keeps a stale copy of its right operand."""
    workers(2).run(_multiply_by_a_changing_weight)


def test_a_profile_shows_the_collectives_that_ran_meanwhile(workers, tmp_path):
    def run():
        dist.broadcast(torch.ones(1), 0)
        profiler.start_trace(directory := tmp_path / str(dist.get_rank()))
        dist.all_reduce(tensor := torch.ones(7).to("xla"))
        assert tensor.tolist() == [2] * 7
        profiler.stop_trace()
        (trace,) = directory.rglob("*.trace.json.gz")
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        names = {event.get("name") for event in events}
        assert "all_reduce(float32[7], op=sum)" in names
        assert "broadcast(float32[1], root=0)" not in names

    workers(2).run(run)


def test_from_dlpack_works_on_every_rank(workers):
    def run():
        host = torch.full((1024,), 1.0 + dist.get_rank())
        tensor = dlpack.from_dlpack(host)
        assert torch_xla._XLAC._unsafe_buffer_pointer(tensor) == host.data_ptr()
        again = dlpack.from_dlpack(dlpack.to_dlpack(tensor))
        dist.all_reduce(total := tensor + again)
        assert total.cpu().unique().tolist() == [12]

    workers(3).run(run)


def test_threads_and_results_do_not_depend_on_the_world_size():
    def run(size):
        _runtime.select(size - 1, size)
        torch.manual_seed(0)
        results = []
        for dtype in (torch.float32, torch.float64):  # our kernels, and XLA's
            lhs, rhs = torch.randn(2, 64, 1 << 15, dtype=dtype).to("xla")
            results += [(lhs @ rhs.T).tolist(), lhs.T.sum(0).tolist()]
        assert (xr.global_runtime_device_count(), xr.process_index()) == (size, size - 1)
        return len(os.listdir("/proc/self/task")), results

    (few,), (many,) = (testing.run(run, size, ranks=1, group=False) for size in (2, 1024))
    assert many[0] == few[0]
    assert many[1] == few[1]


def test_memory_levels_off_when_shapes_keep_changing():
    def run():
        resident_mib = []
        for step in range(50):
            dist.all_reduce(tensor := torch.ones((2 << 20) + 8 * step).to("xla") + 1)
            torch_xla.sync()
            assert tensor.cpu()[-1] == 2
            resident_mib.append(int(Path("/proc/self/statm").read_text().split()[1]) // 256)
        assert resident_mib[-1] - resident_mib[15] < 60, resident_mib

    with Workers(1, env={"XLA_COMPILATION_CACHE_SIZE": "8"}) as ranks:
        ranks.run(run)
