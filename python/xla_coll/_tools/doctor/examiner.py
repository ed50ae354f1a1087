"""Runs cases on all ranks, and prints one verdict for each."""

from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

from ... import _devices
from .cases import Case, Ranks
from .verdict import Verdict

TIMEOUT = timedelta(minutes=5)  # an accelerator may compile for that long


class Examiner:
    def __init__(self) -> None:
        # A group of its own, which a failed case leaves usable.
        self._reports = dist.new_group(timeout=TIMEOUT)
        self.failures = 0

    def judge(self, subject: str, problem: str | None, fix: str) -> None:
        """Takes what went wrong on each rank, if anything did."""
        problems: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(problems, problem, self._reports)
        failed = [f"rank {rank}: {each}" for rank, each in enumerate(problems) if each]
        self.failures += bool(failed)
        if dist.get_rank() == 0:
            print(Verdict(subject, failed[0], fix) if failed else Verdict(subject), flush=True)

    def examine(self, subject: str, cases: Iterable[Case], ranks: Ranks, fix: str) -> None:
        problems = [_problem(case, ranks) for case in cases]
        self.judge(subject, next(filter(None, problems), None), fix)


def _problem(case: Case, ranks: Ranks) -> str | None:
    try:
        results, expected = case(ranks)
        _devices.sync(ranks.device)
        # The inputs are small integers, so the default tolerances forgive only a last rounding.
        torch.testing.assert_close([result.cpu() for result in results], list(expected))
    except Exception as error:  # whatever the device raises is this check's result
        return " ".join(str(error).split())[:300] or type(error).__name__
    return None
