"""Every difference between the supported releases of torch that our Python sees.

csrc/torch/compat.h has those that C++ sees. `_xla` needs none, since torch_xla has one release.
"""

from typing import Any

import torch.distributed as dist

# The functions that torch.distributed has gained since 2.9, as far as this release has them.
NEWER_COLLECTIVES = [
    name
    for name in (
        "all_gather_single",
        "gather_into_tensor",
        "gather_single",
        "reduce_scatter_single",
    )
    if hasattr(dist, name)
]


def awaits_reconfiguring(options: Any) -> bool:
    """Later releases can make a group that gets its members only when it is reconfigured."""
    return getattr(options, "enable_reconfigure", False)


def real_object(traced: Any) -> Any:
    """Later releases of Dynamo trace a process group as a fake object, which holds the real one."""
    return getattr(traced, "real_obj", traced)
