"""The persistent cache of compiled graphs."""

import fcntl
import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_xla

from ranks import mine
from spmd_support import data, line, sharded
from xla_coll import testing


def sum_products():
    weight = torch.eye(4).to("xla")
    for step in range(2):
        dist.all_reduce(total := mine(1, "xla", (4, 4)) @ weight)
        weight.mul_(2)
        torch_xla.sync()
        assert total.cpu().unique().tolist() == [3 * 2**step]


def multiply_shards():
    whole = data(8, 4)
    part = sharded(whole, line(), ("x", None))
    assert torch.equal((part.T @ part).cpu(), whole.T @ whole)


JOBS = {
    "intent": (sum_products, {}, {}),
    "portable": (sum_products, {}, {"XLA_COLL_LOWERING": "portable"}),
    "overlapped": (sum_products, {"hosts": "01"}, {}),
    "spmd": (multiply_shards, {"mode": "spmd"}, {}),
}


def entries_after(job, directory, **env):
    """Each entry's inode, which changes if the entry is written again."""
    function, options, variables = JOBS[job]
    env = {
        "XLA_PERSISTENT_CACHE_PATH": str(directory),
        "XLA_COLL_CACHE_DIR": "",
        **variables,
        **env,
    }
    testing.run(function, fresh=True, env=env, **options)
    return {path: path.stat().st_ino for path in Path(directory, "xla_coll").glob("?" * 16)}


@pytest.mark.parametrize("job", JOBS)
def test_a_second_run_compiles_nothing(job, tmp_path):
    first = entries_after(job, tmp_path)
    assert first
    assert entries_after(job, tmp_path) == first


def test_torn_entries_and_those_of_other_flags_are_compiled_again(tmp_path):
    first = entries_after("intent", tmp_path)
    for path in first:
        os.truncate(path, path.stat().st_size - 1)
    assert entries_after("intent", tmp_path, XLA_PERSISTENT_CACHE_READ_ONLY="1") == first
    mended = entries_after("intent", tmp_path)
    assert mended.keys() == first.keys() and not mended.items() & first.items()
    flags = os.environ["XLA_FLAGS"] + " --xla_cpu_enable_fast_min_max=false"
    assert len(entries_after("intent", tmp_path, XLA_FLAGS=flags)) == 2 * len(first)


def test_a_process_that_froze_while_it_compiled_holds_no_rank_past_the_timeout(tmp_path):
    def run():
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        start = time.monotonic()
        return mine(1, "xla").add(1).tolist(), time.monotonic() - start

    with (tmp_path / "locks").open("w") as locks:
        fcntl.lockf(locks, fcntl.LOCK_EX)
        env = {"XLA_COLL_CACHE_DIR": str(tmp_path)}
        ((values, seconds),) = testing.run(run, ranks=1, fresh=True, env=env)
    assert values == [2] * 3 and 0.5 < seconds < 30


def test_entries_follow_the_flags_that_xla_has_read(tmp_path):
    def finds_nan(later_flags):
        torch.ones(1, device="xla").add(1).cpu()
        os.environ["XLA_FLAGS"] = later_flags
        values = torch.full((16,), torch.nan).to("xla")
        return (values != values).all().item()

    def run(flags, later_flags):
        env = {"XLA_COLL_CACHE_DIR": str(tmp_path / "cache"), "XLA_FLAGS": flags}
        return testing.run(finds_nan, str(later_flags), ranks=1, fresh=True, env=env)[0]

    file = tmp_path / "flags"
    file.write_text("--xla_cpu_enable_fast_math=true --xla_cpu_fast_math_honor_nans=false")
    assert not run(str(file), later_flags="")
    assert not run(str(file), later_flags=file)
    file.write_text("--xla_cpu_enable_fast_math=false")
    assert run(str(file), later_flags=file)
    assert run("", later_flags="")
