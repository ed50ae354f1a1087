"""Hosts on one machine: network namespaces that are joined by a bridge, or by a delay line."""

import collections
import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import random
import select
import struct
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

INTERFACE = "wire"

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000
# A delay line handles each packet in Python, so they are as large as IP allows.
_DELAYED_MTU = 65000
_DESTINATION_HOST_BYTE = 19


def address(host: int) -> str:
    return f"10.0.0.{host + 1}"


def enter(namespace: str) -> None:
    with open(f"/run/netns/{namespace}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


def link_bytes() -> tuple[int, int]:
    """What this host has received and sent, with all headers."""
    counters = Path("/proc/self/net/dev").read_text().partition(f"{INTERFACE}:")[2].split()
    return int(counters[0]), int(counters[8])


@contextlib.contextmanager
def make_hosts(count: int, delay: float = 0, loss: float = 0) -> Iterator[list[str]]:
    """The hosts' namespaces. Needs root.

    A packet takes `delay` seconds from one to another, and the share `loss` never arrives.
    """
    switch, *names = (f"xla-coll-bench-{os.getpid()}-{index}" for index in range(count + 1))
    with contextlib.ExitStack() as cleanup:
        for name in (switch, *names):
            _ip(f"netns add {name}")
            cleanup.callback(_ip, f"netns delete {name}")
        if delay or loss:
            cleanup.enter_context(_delay_line(names, delay, loss))
        else:
            _bridge(switch, names)
        for host, name in enumerate(names):
            _ip(f"-n {name} address add {address(host)}/24 dev {INTERFACE}")
            _ip(f"-n {name} link set {INTERFACE} up")
            _ip(f"-n {name} link set lo up")
        yield names


def cut(namespace: str) -> None:
    _ip(f"-n {namespace} link set {INTERFACE} down")


def _bridge(switch: str, names: list[str]) -> None:
    _ip(f"-n {switch} link add name hub up type bridge")
    for host, name in enumerate(names):
        _ip(f"-n {switch} link add name port{host} type veth peer name {INTERFACE} netns {name}")
        _ip(f"-n {switch} link set port{host} master hub up")


@contextlib.contextmanager
def _delay_line(names: list[str], delay: float, loss: float) -> Iterator[None]:
    """Many kernels lack netem, so a process holds the packets back, between TUN devices."""
    fork = multiprocessing.get_context("fork")
    ready = fork.Event()

    def run() -> None:
        devices = [_open_tun(name) for name in names]
        ready.set()
        _forward(devices, delay, loss)

    process = fork.Process(target=run, daemon=True)
    process.start()
    try:
        if not ready.wait(10):
            raise OSError("cannot make TUN devices")
        for name in names:
            _ip(f"-n {name} link set {INTERFACE} mtu {_DELAYED_MTU} txqueuelen 30000")
        yield
    finally:
        process.kill()
        process.join()


def _open_tun(namespace: str) -> int:
    enter(namespace)
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(
        device, _TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), _IFF_TUN | _IFF_NO_PI)
    )
    return device


def _forward(devices: list[int], delay: float, loss: float) -> None:
    os.nice(-20)  # a wire does not wait for a core
    in_flight: collections.deque[tuple[float, bytes]] = collections.deque()
    chance = random.Random(0)
    while True:
        timeout = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for device in select.select(devices, [], [], timeout)[0]:
            packet = os.read(device, _DELAYED_MTU)
            if loss and chance.random() < loss:
                continue
            if packet[0] >> 4 == 4 and 0 < packet[_DESTINATION_HOST_BYTE] <= len(devices):
                in_flight.append((time.monotonic() + delay, packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            packet = in_flight.popleft()[1]
            with contextlib.suppress(OSError):  # the link is cut
                os.write(devices[packet[_DESTINATION_HOST_BYTE] - 1], packet)


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)
