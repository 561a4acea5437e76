"""The plain format, with one multiplier for each row. The padded one has such rows as buckets."""

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.checks import FLOAT_DTYPES, check_dtype, check_tensor
from octavo._bridge.operator import operator
from octavo._bridge.strides import as_rows

WORD_BYTES = 4
# A float32 multiplier, then an int32 that is a tag in the padded format and zero in the plain one.
TRAILER_BYTES = 2 * WORD_BYTES
PAYLOAD_DTYPES = (torch.uint8,)


def row_bytes(columns: int) -> int:
    """The size of a row in the plain format, and of a bucket in the padded one."""
    return (columns + WORD_BYTES - 1) // WORD_BYTES * WORD_BYTES + TRAILER_BYTES


def check_rows(operation: str, name: str, tensor: Tensor, allowed: tuple[torch.dtype, ...]) -> None:
    check_tensor(operation, name, tensor, allowed)
    if tensor.ndim == 0:
        raise ValueError(
            f"octavo.{operation}: {name} has no dimensions, but must be [..., columns]; "
            "make it one row with .reshape(1)"
        )


def check_integer(operation: str, name: str, number: object) -> None:
    if isinstance(number, bool) or not isinstance(number, int | torch.SymInt):
        raise TypeError(f"octavo.{operation}: {name} is {number!r}, but must be an integer")


def as_aligned_rows(payload: Tensor) -> Tensor:
    """`payload` with dense rows that each start on a word. Copies only if they don't."""
    rows = as_rows(payload)
    *row_strides, column_stride = rows.stride()
    if column_stride == 1 and all(n % WORD_BYTES == 0 for n in (rows.data_ptr(), *row_strides)):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def _empty_payload(x: Tensor, backward: bool) -> Tensor:
    shape = list(x.shape)
    shape[-1] = row_bytes(shape[-1])
    return x.new_empty(size=shape, dtype=torch.uint8)


@operator("encode(Tensor x, bool backward) -> Tensor", _empty_payload)
def _encode(x: Tensor, backward: bool) -> Tensor:
    payload = _empty_payload(x, backward)
    _core.encode(host, as_rows(x), payload, backward)
    return payload


def _empty_values(payload: Tensor, backward: bool, dtype: torch.dtype) -> Tensor:
    *leading, width = payload.shape
    return payload.new_empty(size=(*leading, width - TRAILER_BYTES), dtype=dtype)


@operator("decode(Tensor payload, bool backward, ScalarType dtype) -> Tensor", _empty_values)
def _decode(payload: Tensor, backward: bool, dtype: torch.dtype) -> Tensor:
    out = _empty_values(payload, backward, dtype)
    _core.decode(host, as_aligned_rows(payload), out, backward)
    return out


def encode(x: Tensor, *, backward: bool = False) -> Tensor:
    """Packs each row of `x` into FP8 codes and their multiplier, without autograd.

    Args:
        x: Any view of [..., columns] in float32, float16 or bfloat16.
        backward: Takes the format for gradients, which has more range and less precision.

    Returns:
        uint8 of [..., A + 8], where A is `columns` rounded up to a multiple of 4.
    """
    check_rows("codec.encode", "x", x, FLOAT_DTYPES)
    return _encode(x, bool(backward))


def decode(
    payload: Tensor, *, backward: bool = False, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Unpacks what `encode` made.

    Args:
        payload: uint8 of [..., A + 8].
        backward: As it was for `encode`. A payload doesn't record it.
        dtype: float32, float16 or bfloat16.

    Returns:
        [..., A]. A payload doesn't record its width either, so up to 3 columns are padding.
    """
    check_rows("codec.decode", "payload", payload, PAYLOAD_DTYPES)
    check_dtype("codec.decode", "dtype", dtype, FLOAT_DTYPES)
    width = payload.shape[-1]
    if width < TRAILER_BYTES or width % WORD_BYTES != 0:
        raise ValueError(
            f"octavo.codec.decode: payload has rows of {width} bytes, but they must be a multiple "
            f"of {WORD_BYTES} and at least {TRAILER_BYTES}; give it the shape that encode returned"
        )
    return _decode(payload, bool(backward), dtype)
