"""A run under torchrun: FSDP2 shards the model, and the ranks divide each batch among them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from octavo._tools.train.model import LanguageModel


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        dist.init_process_group("nccl", device_id=device)
    else:
        dist.init_process_group("gloo")
    yield
    # Skipped after an error, when it could wait for ranks that are stuck in a collective.
    dist.destroy_process_group()


def shard(model: LanguageModel, device: torch.device) -> None:
    # Imported here, because it takes a second that the other commands need not spend.
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)


def own_part(windows: Tensor) -> tuple[Tensor, float]:
    """This rank's windows, and the weight with which their loss counts in the mean over ranks."""
    ranks = dist.get_world_size()
    part = windows.tensor_split(ranks)[dist.get_rank()]
    return part, ranks * len(part) / len(windows)


def mean_over_ranks(values: Tensor) -> Tensor:
    dist.all_reduce(values)
    return values / dist.get_world_size()


def largest_over_ranks(value: int, device: torch.device) -> int:
    largest = torch.tensor(value, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return int(largest)
