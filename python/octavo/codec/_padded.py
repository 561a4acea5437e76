"""The padded format: a row is cut into buckets, each with its own multiplier and a tag."""

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.checks import FLOAT_DTYPES, check_dtype
from octavo._bridge.operator import operator
from octavo._bridge.strides import as_rows
from octavo._bridge.torch_internals import assert_at_run_time
from octavo.codec._rows import (
    PAYLOAD_DTYPES,
    WORD_BYTES,
    as_aligned_rows,
    check_integer,
    check_rows,
    row_bytes,
)


def _empty_payload(x: Tensor, backward: bool, row_dim: int) -> Tensor:
    *leading, columns = x.shape
    buckets = (columns + row_dim - 1) // row_dim
    return x.new_empty(size=(*leading, buckets * row_bytes(row_dim)), dtype=torch.uint8)


@operator("encode_padded(Tensor x, bool backward, int row_dim) -> Tensor", _empty_payload)
def _encode_padded(x: Tensor, backward: bool, row_dim: int) -> Tensor:
    payload = _empty_payload(x, backward, row_dim)
    _core.encode_padded(host, as_rows(x), payload, backward, row_dim)
    return payload


def _zeros(
    payload: Tensor, backward: bool, row_dim: int, columns: int, dtype: torch.dtype
) -> Tensor:
    # The tags decide how much of a row is written, and the rest must not show old memory.
    return payload.new_zeros(size=(*payload.shape[:-1], columns), dtype=dtype)


@operator(
    "decode_padded(Tensor payload, bool backward, int row_dim, SymInt columns, ScalarType dtype) "
    "-> Tensor",
    _zeros,
)
def _decode_padded(
    payload: Tensor, backward: bool, row_dim: int, columns: int, dtype: torch.dtype
) -> Tensor:
    out = _zeros(payload, backward, row_dim, columns, dtype)
    _core.decode_padded(host, as_aligned_rows(payload), out, backward, row_dim)
    return out


def _check_row_dim(operation: str, row_dim: int) -> None:
    check_integer(operation, "row_dim", row_dim)
    if not 0 < row_dim < 2**31 or row_dim % WORD_BYTES != 0:
        raise ValueError(
            f"octavo.{operation}: row_dim is {row_dim}, but must be a positive multiple of "
            f"{WORD_BYTES} below 2^31"
        )


def _unused_codes(payload: Tensor, row_dim: int) -> int:
    """How many codes of the first row are padding, by its tags."""
    if payload.numel() == 0:
        return 0
    if payload.is_meta:
        raise ValueError(
            "octavo.codec.decode_padded: payload is on the meta device, where it has no tags to "
            "read; pass columns"
        )
    buckets = payload[(0,) * (payload.ndim - 1)].unflatten(0, (-1, row_bytes(row_dim)))
    # The copy aligns the tags.
    tags = buckets[:, -WORD_BYTES:].flatten().clone().view(torch.int32)
    unused, largest = torch.stack((tags.clamp(0, row_dim).sum(), tags.max().long())).tolist()
    if torch.compiler.is_compiling():
        assert_at_run_time(largest <= row_dim)
    elif largest > row_dim:
        raise ValueError(
            f"octavo.codec.decode_padded: payload has a bucket with {largest} unused codes, but "
            f"row_dim is {row_dim}; it is damaged, or was encoded with another row_dim"
        )
    return int(unused)


def encode_padded(x: Tensor, row_dim: int, *, backward: bool = False) -> Tensor:
    """Packs each row of `x` in buckets of `row_dim` values, without autograd.

    Payloads with the same `row_dim` and `backward` may be concatenated along the last dimension.

    Args:
        x: Any view of [..., columns] in float32, float16 or bfloat16.
        row_dim: How many values share a multiplier. A positive multiple of 4.
        backward: Takes the format for gradients, which has more range and less precision.

    Returns:
        uint8 of [..., ceil(columns / row_dim) * (row_dim + 8)].
    """
    check_rows("codec.encode_padded", "x", x, FLOAT_DTYPES)
    _check_row_dim("codec.encode_padded", row_dim)
    return _encode_padded(x, bool(backward), row_dim)


def decode_padded(
    payload: Tensor,
    row_dim: int,
    *,
    backward: bool = False,
    dtype: torch.dtype = torch.float32,
    columns: int | None = None,
) -> Tensor:
    """Unpacks what `encode_padded` made into [..., columns], without the padding.

    Args:
        payload: uint8 of [..., buckets * (row_dim + 8)].
        row_dim: As it was for `encode_padded`.
        backward: As it was for `encode_padded`. A payload doesn't record it.
        dtype: float32, float16 or bfloat16.
        columns: The width of the result. A row with more values is cut, and one with fewer ends
            in zeros. None reads the width from the first row's tags, which waits for the device.
    """
    check_rows("codec.decode_padded", "payload", payload, PAYLOAD_DTYPES)
    check_dtype("codec.decode_padded", "dtype", dtype, FLOAT_DTYPES)
    _check_row_dim("codec.decode_padded", row_dim)
    width, bucket_bytes = payload.shape[-1], row_bytes(row_dim)
    if width % bucket_bytes != 0:
        raise ValueError(
            f"octavo.codec.decode_padded: payload has rows of {width} bytes, but row_dim {row_dim} "
            f"needs a multiple of {bucket_bytes}; pass the row_dim that it was encoded with"
        )
    codes = width // bucket_bytes * row_dim
    if columns is None:
        columns = codes - _unused_codes(payload, row_dim)
    else:
        check_integer("codec.decode_padded", "columns", columns)
        if not 0 <= columns <= codes:
            raise ValueError(
                f"octavo.codec.decode_padded: columns is {columns}, but must be from 0 to {codes}, "
                "the number of codes in a row of payload; None reads it from the tags"
            )
    return _decode_padded(payload, bool(backward), row_dim, columns, dtype)
