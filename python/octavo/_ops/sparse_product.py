"""The product of a sparse and a dense operand, in either order."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.operator import operator
from octavo._bridge.strides import as_stack
from octavo._ops import granularities
from octavo._ops.quantized import Quantized
from octavo._ops.sparse_matrix import PARTS_SCHEMA, Sparse, in_core


class _Arguments(NamedTuple):
    data: Tensor
    metadata: Tensor
    scale: Tensor
    columns: int
    dense: Tensor
    dense_scale: Tensor
    granularity: str
    is_transposed: bool  # the dense operand comes first, and the sparse one is a weight of [N, K]
    bias: Tensor | None
    out_dtype: torch.dtype
    fast_accumulation: bool


def _out_shape(given: _Arguments) -> tuple[int, ...]:
    if given.is_transposed:
        return *given.dense.shape[:-1], given.data.shape[-2]
    return *given.data.shape[:-1], given.dense.shape[-1]


def _multiply_adds(given: _Arguments) -> int:
    return math.prod(_out_shape(given)) * given.columns


def _allocate(given: _Arguments) -> Tensor:
    return given.data.new_empty(size=_out_shape(given), dtype=given.out_dtype)


def _pieces(given: _Arguments, out: Tensor) -> list[tuple[Tensor, ...]]:
    """The dense operand's codes and scales, and the output, for each call of the core."""
    stacks = as_stack(given.dense), as_stack(given.dense_scale), as_stack(out)
    if not given.is_transposed or given.data.dim() == given.dense.dim():
        return [stacks]
    # With one weight the core takes one matrix, so a batch is flattened, unless scaled by blocks.
    if given.granularity in ("tensor", "row"):
        return [tuple(stack.flatten(0, 1) if stack.dim() else stack for stack in stacks)]
    return list(zip(*stacks, strict=True))


@operator(
    f"sparse_matmul({PARTS_SCHEMA}, Tensor dense, Tensor dense_scale, str granularity, "
    "bool is_transposed, Tensor? bias, ScalarType out_dtype, bool fast_accumulation) -> Tensor",
    lambda *arguments: _allocate(_Arguments(*arguments)),
    operation="matmul",
    multiply_adds=lambda *arguments: _multiply_adds(_Arguments(*arguments)),
)
def _matmul(*arguments: Any) -> Tensor:
    given = _Arguments(*arguments)
    out = _allocate(given)
    sparse = in_core(given.data, given.metadata, given.scale, given.columns)
    for codes, scale, result in _pieces(given, out):
        dense = codes, scale, granularities.IN_CORE[given.granularity]
        _core.matmul_sparse(
            host, sparse, dense, given.is_transposed, given.bias, result, given.fast_accumulation
        )
    return out


def check_pairing(a: Quantized | Sparse, b: Quantized | Sparse) -> None:
    if isinstance(a, Sparse) and isinstance(b, Sparse):
        raise TypeError(
            "octavo.matmul: a and b are both Sparse, but only one may be; make the other with "
            "octavo.quantize"
        )
    if isinstance(a, Sparse) and a._is_transposed:
        raise ValueError(
            "octavo.matmul: a is a transposed Sparse, but must be sparse along K, its last axis; "
            "transpose first, as in sparsify(x.mT)"
        )
    if isinstance(b, Sparse) and not b._is_transposed:
        raise ValueError(
            "octavo.matmul: b is sparse along N, but must be sparse along K; a weight of [N, K] "
            "goes in as sparsify(weight).mT"
        )


def multiply(
    sparse: Sparse, dense: Quantized, bias: Tensor | None, out_dtype: torch.dtype, is_fast: bool
) -> Tensor:
    """`sparse @ dense`, or `dense @ sparse` if `sparse` is transposed."""
    other = dense.data, dense.scale, granularities.name_of("matmul", dense.granularity)
    return _matmul(*sparse._parts(), *other, sparse._is_transposed, bias, out_dtype, is_fast)
