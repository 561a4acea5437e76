"""The scaled FP8 product."""

from typing import cast, overload

import torch
from torch import Tensor

from octavo._bridge.checks import FLOAT_DTYPES, FP8_DTYPES, check_bias, check_dtype, wrong_type
from octavo._ops import dense_product, granularities, sparse_product
from octavo._ops.quantize import quantize, scale_tensor
from octavo._ops.quantized import Quantized
from octavo._ops.sparse_matrix import Sparse


def _check_operands(a: Quantized | Sparse, b: Quantized | Sparse) -> None:
    for name, operand in (("a", a), ("b", b)):
        if not isinstance(operand, (Quantized, Sparse)):
            wanted = "a Quantized or a Sparse; octavo.quantize makes one"
            raise wrong_type("matmul", name, operand, wanted)
    sparse_product.check_pairing(a, b)
    # The core checks this too, but never sees meta and fake tensors.
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"octavo.matmul: a is {list(a.shape)} and b is {list(b.shape)}, "
            "but a's columns must match b's rows; a weight of [N, K] goes in as weight.mT"
        )
    if len(b.shape) > 2 and b.shape[:-2] != a.shape[:-2]:
        raise ValueError(
            f"octavo.matmul: a is {list(a.shape)} and b is {list(b.shape)}, "
            "but b must be one matrix or have the leading dimensions of a"
        )


def _checked_out_scale(
    like: Tensor, out_dtype: torch.dtype, out_scale: Tensor | float | None
) -> Tensor | None:
    check_dtype("matmul", "out_dtype", out_dtype, FLOAT_DTYPES + FP8_DTYPES)
    if out_scale is None:
        if out_dtype in FP8_DTYPES:
            raise ValueError(
                f"octavo.matmul: out_dtype is {out_dtype}, which needs an out_scale; to find one "
                "from the result, pass that to octavo.quantize"
            )
        return None
    if out_dtype not in FP8_DTYPES:
        raise ValueError(
            f"octavo.matmul: an out_scale is given, but out_dtype is {out_dtype}; only an FP8 "
            "result has a scale"
        )
    if isinstance(out_scale, Tensor) and out_scale.dim() > 0:
        raise ValueError(
            f"octavo.matmul: out_scale has the shape {list(out_scale.shape)}, but must be a number "
            "or a tensor without dimensions"
        )
    return scale_tensor("matmul", like, "tensor", out_scale, "out_scale")


@overload
def matmul(
    a: Quantized | Sparse,
    b: Quantized | Sparse,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    out_scale: None = None,
    fast_accumulation: bool = False,
) -> Tensor: ...


@overload
def matmul(
    a: Quantized | Sparse,
    b: Quantized | Sparse,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype,
    out_scale: Tensor | float,
    fast_accumulation: bool = False,
) -> Quantized: ...


def matmul(
    a: Quantized | Sparse,
    b: Quantized | Sparse,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    out_scale: Tensor | float | None = None,
    fast_accumulation: bool = False,
) -> Tensor | Quantized:
    """`a @ b + bias`, without autograd. `matmul(qx, qw.mT)` copies neither operand.

    One operand may be 2:4 sparse: `a` as `sparsify(x)`, or `b` as `sparsify(weight).mT`. With the
    latter, `a` can't be scaled by (1, 128).

    Args:
        a: [..., M, K], scaled by "tensor", "row", (1, 128) or (128, 128).
        b: [K, N], or with the leading dimensions of `a`; scaled by "tensor", "column" or
            (128, 128). At most one operand is e5m2.
        bias: [N], added in float32.
        out_dtype: bfloat16, float16 or float32; or, with `out_scale`, e4m3 or e5m2.
        out_scale: One float32 value. The result is then a `Quantized` with that scale, as
            `quantize(result, "tensor", scale=out_scale)` would make it of a float32 result.
        fast_accumulation: Lets the tensor cores keep the whole sum, in about 14 bits. That can be
            off by several percent at K = 4096 when the products share a sign.
    """
    _check_operands(a, b)
    check_bias("matmul", bias, b.shape[-1])
    scale = _checked_out_scale(a.data, out_dtype, out_scale)
    is_fast = bool(fast_accumulation)
    if isinstance(a, Sparse) or isinstance(b, Sparse):
        sparse, dense = cast(
            "tuple[Sparse, Quantized]", (a, b) if isinstance(a, Sparse) else (b, a)
        )
        if scale is None:
            return sparse_product.multiply(sparse, dense, bias, out_dtype, is_fast)
        result = sparse_product.multiply(sparse, dense, bias, torch.float32, is_fast)
        return quantize(result, "tensor", dtype=out_dtype, scale=scale)
    first = a.scale, granularities.name_of("matmul", a.granularity)
    second = b.scale, granularities.name_of("matmul", b.granularity)
    arguments = dense_product.Arguments(
        a.data, b.data, out_dtype, *first, *second, bias, is_fast, out_scale=scale
    )
    (out,) = dense_product.multiply(*arguments)
    # A copy, because callers go on to update their scale in place.
    return out if scale is None else Quantized(out, scale.detach().clone(), "tensor")
