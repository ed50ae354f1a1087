"""The GPT-2 example, over two hosts."""

import contextlib
import io
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch_xla

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "pipeline_gpt2.py")


def _run_example():
    with (
        mock.patch("sys.argv", [EXAMPLE, "--tiny", "--steps=4", "--lr=0.01"]),
        # The workers have their default group already, and later tests need it.
        mock.patch("torch.distributed.init_process_group"),
        mock.patch("torch.distributed.destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(EXAMPLE, run_name="__main__")
    return output.getvalue()


def test_gpt2_over_two_hosts_has_the_loss_curve_of_the_unsplit_model(workers):
    rows = [line.split() for line in workers(2, hosts="01").run(_run_example)[1].splitlines()[1:5]]
    pipeline, unsplit = ([float(row[column]) for row in rows] for column in (1, 2))
    assert pipeline == pytest.approx(unsplit, rel=1e-4)
    assert pipeline[-1] < 0.9 * pipeline[0]


def _multiply_by_a_changing_weight():
    inputs, weight = torch.ones(64, 768).to("xla"), torch.ones(768, 768).to("xla")
    for step in range(3):
        product = inputs @ weight
        torch_xla.sync()
        assert product.cpu().unique().tolist() == [768 * 2**step]
        weight.mul_(2)
        torch_xla.sync()


def test_a_large_weight_is_read_afresh_after_an_update(workers):
    """At the real model's sizes, XLA's XNNPACK dot keeps a stale copy of its right operand."""
    workers(2).run(_multiply_by_a_changing_weight)
