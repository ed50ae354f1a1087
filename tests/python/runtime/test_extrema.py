"""Maxima and minima pass a NaN on, as in eager PyTorch, or a run that diverged looks healthy."""

import torch
import torch.nn.functional as F
import torch_xla

from spmd_support import SPMD, assert_shards_match, line, sharded

NAN = float("nan")
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}


def extrema(x):
    return [
        *(reduce(x, 0) for reduce in (torch.amax, torch.amin, torch.argmax, torch.argmin)),
        *(choose(x, x.flip(0)) for choose in (torch.maximum, torch.minimum)),
        *x.max(0),
        x.min(),
        x.bfloat16().amax(0),
        x.nan_to_num(0).int().argmax(0),
        x.cummax(0).values,
        x.relu(),
        x.clamp(0, 1),
        F.max_pool2d(x[None, None], 2),
    ]


def example():
    return torch.tensor([[NAN, 9, 1, 4], [2, NAN, 3, 7], [-1, 5, NAN, 7], [6, NAN, 0, -2]])


def test_extrema_pass_nan_on(workers):
    def run():
        results = extrema(example().to("xla"))
        torch_xla.sync()
        torch.testing.assert_close([each.cpu() for each in results], extrema(example()), **EXACT)

    workers(1).run(run)


def test_extrema_over_a_sharded_dim_pass_nan_on(workers):
    def run():
        results = extrema(sharded(example(), line(), (0, None)))
        assert_shards_match(results, extrema(example()), **EXACT)

    workers(2, **SPMD).run(run)
