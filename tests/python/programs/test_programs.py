"""The quick set of generated programs. `scripts/programs` runs any number of them."""

import contextlib

import pytest

from .generator import generate
from .program import Program
from .runner import Runner

QUICK_SET = {"host": 300, "lazy": 40, "compiled": 30, "portable": 30, "overlapped": 20}


@pytest.fixture(scope="module")
def runner():
    with contextlib.closing(Runner()) as runner:
        yield runner


@pytest.mark.parametrize(("mode", "count"), QUICK_SET.items())
def test_generated_programs_read_what_the_model_reads(runner, mode, count):
    for seed in range(count):
        if report := runner.check_seed(seed, mode):
            pytest.fail(report, pytrace=False)


@pytest.mark.xla
def test_a_program_that_reads_a_clone_before_a_launch(runner):
    assert not runner.check_seed(4321, "portable")


@pytest.mark.xla
def test_a_wrong_read_is_reported(runner):
    # The model runs on the host, so this program reads other values there.
    source = "# 2 ranks\ndef main():\n    read(torch.tensor(rank * (str(device) != 'cpu')))"
    assert "Tensor 0 that rank 1 reads" in runner.check(Program(source), "lazy")


def test_a_seed_always_gives_the_same_program():
    assert generate(7) == generate(7) != generate(17)
