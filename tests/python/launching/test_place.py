"""The record of a process's place, as launchers and groups change it."""

import os

import pytest

from xla_coll import _runtime
from xla_coll._launch import places
from xla_coll._launch.places import Place


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    state = {"_place": None, "_variables_seen": None, "_is_renumbered": False, "_listeners": []}
    for name, value in state.items():
        monkeypatch.setattr(_runtime, name, value)


def launch(hosts, rank):
    os.environ.update(places.as_variables(places.among(hosts, rank)))
    _runtime.select_from_launcher()


def test_a_place_survives_the_launchers_variables():
    launch("abab", 3)
    assert _runtime.place() == Place(3, 4, local_rank=1, local_size=2, host=1, host_count=2)


def test_a_group_fills_in_only_what_the_launcher_left_open():
    os.environ.update(SLURM_PROCID="2", SLURM_LOCALID="0")
    _runtime.select(2, 3)
    assert _runtime.place() == Place(2, 3, local_rank=0)
    _runtime.locate("aba")
    _runtime.select(2, 3)  # as the next group does
    assert _runtime.place() == Place(2, 3, local_rank=0, local_size=2, host=0, host_count=2)


def test_new_numbers_outdate_the_launcher_until_its_variables_change():
    launch("aab", 1)
    _runtime.select(0, 2)
    _runtime.select_from_launcher()
    assert _runtime.place() == Place(0, 2)
    _runtime.select(1, 3)
    assert _runtime.place() == Place(1, 3)
    launch("ab", 1)
    assert _runtime.place() == Place(1, 2, local_rank=0, local_size=1, host=1, host_count=2)
