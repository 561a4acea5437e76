"""The scaled FP8 product."""

from typing import cast

import torch
from torch import Tensor

from octavo import _core, _granularity, _host
from octavo._checks import FLOAT_DTYPES, check_bias, check_dtype
from octavo._layout import as_stack
from octavo._operator import operator
from octavo._quantized import Quantized
from octavo.sparse import Sparse, _product


def _outputs(a: Tensor, b: Tensor, out_dtype: torch.dtype, *_: object) -> Tensor:
    return a.new_empty(size=(*a.shape[:-1], b.shape[-1]), dtype=out_dtype)


@operator(
    "matmul(Tensor a, Tensor b, ScalarType out_dtype, Tensor a_scale, str a_granularity, "
    "Tensor b_scale, str b_granularity, Tensor? bias, bool fast_accumulation) -> Tensor",
    _outputs,
)
def _matmul(
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype,
    a_scale: Tensor,
    a_granularity: str,
    b_scale: Tensor,
    b_granularity: str,
    bias: Tensor | None,
    fast_accumulation: bool,
) -> Tensor:
    out = _outputs(a, b, out_dtype)
    _core.matmul(
        _host,
        as_stack(a),
        as_stack(a_scale),
        _granularity.IN_CORE[a_granularity],
        as_stack(b),
        as_stack(b_scale),
        _granularity.IN_CORE[b_granularity],
        bias,
        out,
        fast_accumulation,
    )
    return out


def matmul(
    a: Quantized | Sparse,
    b: Quantized | Sparse,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accumulation: bool = False,
) -> Tensor:
    """`a @ b + bias`, without autograd. `matmul(qx, qw.mT)` copies neither operand.

    One operand may be 2:4 sparse: `a` as `sparsify(x)`, or `b` as `sparsify(weight).mT`. With the
    latter, `a` can't be scaled by (1, 128).

    Args:
        a: [..., M, K], scaled by "tensor", "row", (1, 128) or (128, 128).
        b: [K, N], or with the leading dimensions of `a`; scaled by "tensor", "column" or
            (128, 128). At most one operand is e5m2.
        bias: [N], added in float32.
        out_dtype: bfloat16, float16 or float32.
        fast_accumulation: Lets the tensor cores keep the whole sum, in about 14 bits. That can be
            off by several percent at K = 4096 when the products share a sign.
    """
    for name, operand in (("a", a), ("b", b)):
        if not isinstance(operand, (Quantized, Sparse)):
            raise TypeError(
                f"octavo.matmul: {name} is a {type(operand).__name__}, but must be a Quantized or "
                "a Sparse; octavo.quantize makes one"
            )
    _product.check_pairing(a, b)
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
    check_bias("matmul", bias, b.shape[-1])
    check_dtype("matmul", "out_dtype", out_dtype, FLOAT_DTYPES)
    if isinstance(a, Sparse):
        return _product.multiply(a, cast("Quantized", b), bias, out_dtype, bool(fast_accumulation))
    if isinstance(b, Sparse):
        return _product.multiply(b, a, bias, out_dtype, bool(fast_accumulation))
    return _matmul(
        a.data,
        b.data,
        out_dtype,
        a.scale,
        _granularity.name_of("matmul", a.granularity),
        b.scale,
        _granularity.name_of("matmul", b.granularity),
        bias,
        bool(fast_accumulation),
    )
