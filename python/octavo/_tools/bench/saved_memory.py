"""The memory that a forward pass leaves for the backward pass."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def saved_bytes(forward: Callable[[], object], parameters: Iterable[Tensor]) -> int:
    """The size of the distinct storages that autograd saves, but for those of `parameters`."""
    # Storages are kept alive until the end, so that no two share an address.
    storages: dict[int, torch.UntypedStorage] = {}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    for parameter in parameters:
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    total = sum(storage.nbytes() for storage in storages.values())
    storages.clear()
    return total
