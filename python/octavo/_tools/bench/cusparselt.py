"""cuSPARSELt in FP8, through PyTorch's private operators. It has no scales."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from octavo import quantize
from octavo._layers.plain_sparsity import prune
from octavo._tools.bench.casts import normal

_SIZE_MULTIPLE = 32


def check_usable(device: torch.device, *sizes: int) -> None:
    if device.type != "cuda":
        raise ValueError("cuSPARSELt runs only on a GPU")
    if any(size % _SIZE_MULTIPLE for size in sizes):
        raise ValueError(f"cuSPARSELt needs sizes that {_SIZE_MULTIPLE} divides")


def pruned_codes(rows: int, columns: int, device: torch.device) -> Tensor:
    """The codes that `sparsify` would keep of normal data, among zeros."""
    return quantize(prune(normal((rows, columns), torch.bfloat16, device))).data


def dense_codes(rows: int, columns: int, device: torch.device) -> Tensor:
    """Codes in column-major order, which cuSPARSELt requires of a second operand in FP8."""
    return quantize(normal((columns, rows), torch.bfloat16, device)).data.mT


def multiply(compressed: Tensor, b: Tensor, **algorithm: int) -> Tensor:
    product: Callable[..., Tensor] = torch._cslt_sparse_mm
    return product(compressed, b, out_dtype=torch.bfloat16, **algorithm)


def fastest_multiply(compressed: Tensor, b: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """The product, with the algorithm that cuSPARSELt's own search finds for these operands."""
    search = import_module("torch._C._cusparselt").mm_search
    alg_id, split_k, split_k_mode, _ = search(compressed, b, None, None, torch.bfloat16, False)
    fastest = partial(multiply, alg_id=alg_id, split_k=split_k, split_k_mode=split_k_mode)
    try:
        fastest(compressed, b)
    except RuntimeError:
        # The search can return a split-K mode that the product doesn't accept.
        return partial(multiply, alg_id=alg_id)
    return fastest
