"""Work for a rank whose peer is about to be lost."""

import pytest
import torch
import torch.distributed as dist


def reduce_until_failure(group=None):
    tensor = torch.zeros(4 * 2**20)
    with pytest.raises(dist.DistBackendError) as caught:
        while True:
            dist.all_reduce(tensor, group=group)
    return str(caught.value)
