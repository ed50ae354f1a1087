import os

import pytest
import torch_xla

from harness import Workers

os.environ["MASTER_ADDR"] = "127.0.0.1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def workers():
    """`workers(size, hosts=None, **env)` gives ranks that tests share, so leave them usable."""
    pools = {}

    def get(size, hosts=None, **env):
        key = (size, hosts, *sorted(env.items()))
        if key in pools and pools[key].broken:
            pools.pop(key).close()
        if key not in pools:
            pools[key] = Workers(size, hosts, env)
            # Autograd counts devices once, and finds no XLA device before XLA has started.
            pools[key].run(torch_xla.device)
        return pools[key]

    yield get
    for pool in pools.values():
        pool.close()
