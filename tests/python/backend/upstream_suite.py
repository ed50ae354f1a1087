"""Runs the backend tests that the torch wheel ships, inside workers that it keeps.

They normally start new processes for each test, and skip by the backend's name. Here each gets only
a new default group, and the name excuses none.
"""

import functools
import itertools
import os
import re
import unittest
from datetime import timedelta
from unittest import mock

import torch.distributed as dist

SIZE = 4
TIMEOUT = timedelta(seconds=30)
_NO_GPU = re.compile("CUDA|accelerator")


# What these need they do not declare, beyond the name of a backend.
NOT_APPLICABLE = {
    "test_SyncBatchNorm_process_group": "needs torchvision",
    "test_all_to_all_cuda": "needs CUDA",
    "test_all_to_all_cuda_complex": "needs CUDA",
    "test_all_to_all_full_group_cuda": "needs CUDA",
    "test_all_to_all_group_cuda": "needs CUDA",
    "test_batch_isend_irecv_mixed_backend_err": "needs CUDA",
    "test_batch_isend_irecv_op_err": "needs CUDA",
}
# These match the text of Gloo's timeouts or the name in DDP's log, and are given ours to match.
REWORDED = {
    "test_barrier_timeout_full_group",
    "test_barrier_timeout_global",
    "test_barrier_timeout_group",
    "test_ddp_logging_data_cpu",
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
    "test_monitored_barrier_wait_all_ranks",
}


@functools.cache
def _load():
    os.environ.update(BACKEND="xla_coll", WORLD_SIZE=str(SIZE))
    from torch.testing._internal import common_distributed

    # The tests that this guards need 3 ranks, but it asks for 8.
    common_distributed.skip_if_small_worldsize = lambda test: test
    from torch.testing._internal.distributed import distributed_test as upstream

    class Suite(upstream.TestDistBackend, upstream.DistributedTest._DistTestBase):
        def _barrier(self, wait_for=SIZE, timeout=None):
            """The original polls files ten times a second."""
            key = f"barrier {next(self.barriers)}"
            if self.store.add(key, 1) == wait_for:
                self.store.set(f"{key} is full", "")
            self.store.wait([f"{key} is full"], TIMEOUT)

        def _test_accumulate_gradients_no_sync(self, *args, **kwargs):
            """Builds its model only for a backend that it knows. The group is still ours."""
            with mock.patch.object(upstream, "BACKEND", "gloo"):
                super()._test_accumulate_gradients_no_sync(*args, **kwargs)

        def test_ddp_logging_data_cpu(self):
            """DDP logs every backend from outside PyTorch under this name."""
            with mock.patch.object(dist, "get_backend", return_value="custom"):
                super().test_ddp_logging_data_cpu()

        def assertRaisesRegex(self, error, pattern):
            if self._testMethodName in REWORDED:
                pattern = r"timed out after \d+ ms; ranks? [\d, ]+ never arrived"
            return super().assertRaisesRegex(error, pattern)

    return upstream, Suite


def names():
    return unittest.TestLoader().getTestCaseNames(_load()[1])


def run(name, rank, directory):
    """Returns the outcome on this rank, or raises the test's failure."""
    if name in NOT_APPLICABLE:
        return NOT_APPLICABLE[name]
    upstream, suite = _load()
    os.environ["TEMP_DIR"] = directory = f"{directory}/{name}"
    os.makedirs(f"{directory}/test_dir", exist_ok=True)
    upstream.INIT_METHOD = f"file://{directory}/second_store"
    test = suite(name)
    test.rank, test.file_name = rank, f"{directory}/store"
    test.store, test.barriers = dist.FileStore(f"{directory}/barriers"), itertools.count()
    dist.init_process_group("xla_coll", test.init_method, TIMEOUT, SIZE, rank)
    try:
        test._barrier()  # under DETAIL each group has a Gloo one, to which all must have connected
        getattr(test, name)()
        test._barrier()
    except SystemExit as exit:
        reason = next(s.message for s in upstream.TEST_SKIPS.values() if s.exit_code == exit.code)
        return "needs CUDA" if _NO_GPU.search(reason) else reason
    except unittest.SkipTest as skip:
        return "needs CUDA" if _NO_GPU.search(str(skip)) else "disabled by PyTorch"
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return "passed with our wording" if name in REWORDED else "passed"
