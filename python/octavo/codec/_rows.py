"""The plain format: one multiplier for each row."""

import torch
from torch import Tensor

from octavo import _core, _host
from octavo._checks import FLOAT_DTYPES, check_dtype
from octavo._layout import as_rows
from octavo._operator import operator
from octavo.codec._payload import (
    PAYLOAD_DTYPES,
    TRAILER_BYTES,
    WORD_BYTES,
    as_aligned_rows,
    check_rows,
    row_bytes,
)


def _empty_payload(x: Tensor, backward: bool) -> Tensor:
    shape = list(x.shape)
    shape[-1] = row_bytes(shape[-1])
    return x.new_empty(size=shape, dtype=torch.uint8)


@operator("encode(Tensor x, bool backward) -> Tensor", _empty_payload)
def _encode(x: Tensor, backward: bool) -> Tensor:
    payload = _empty_payload(x, backward)
    _core.encode(_host, as_rows(x), payload, backward)
    return payload


def _empty_values(payload: Tensor, backward: bool, dtype: torch.dtype) -> Tensor:
    *leading, width = payload.shape
    return payload.new_empty(size=(*leading, width - TRAILER_BYTES), dtype=dtype)


@operator("decode(Tensor payload, bool backward, ScalarType dtype) -> Tensor", _empty_values)
def _decode(payload: Tensor, backward: bool, dtype: torch.dtype) -> Tensor:
    out = _empty_values(payload, backward, dtype)
    _core.decode(_host, as_aligned_rows(payload), out, backward)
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
