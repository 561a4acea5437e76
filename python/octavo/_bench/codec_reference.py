"""Checks every byte of FBGEMM's forward row format against plain PyTorch, for finite values."""

import torch
from torch import Tensor

from octavo._bench.cast_reference import E4M3, check_bits, check_form, divide, group_amax

# After its padded codes, a row has a float32 multiplier and four bytes of zeros.
TRAILER_BYTES = 8
_MULTIPLIER = slice(-8, -4)

_LARGEST = 0.9375
# The format has e4m3's bits, for numbers this many times smaller.
_CODE_UNIT = 256
_EPSILON = 1e-20
_MOST_ROWS_WITHOUT_FLOOR = 20


def padded_width(columns: int) -> int:
    return (columns + 3) // 4 * 4


def check_encoded(x: Tensor, payload: Tensor) -> None:
    row_count, columns = x.shape
    check_form("payload", payload, (row_count, padded_width(columns) + TRAILER_BYTES), torch.uint8)
    amax = group_amax(x, "row")
    if row_count > _MOST_ROWS_WITHOUT_FLOOR:
        amax = amax.clamp(min=_EPSILON)
    multiplier = divide(_LARGEST, amax + _EPSILON)

    def expected_payload(rows: slice) -> Tensor:
        numbers = (x[rows].float() * multiplier[rows]).clamp_(-_LARGEST, _LARGEST)
        expected = torch.zeros_like(payload[rows])
        expected[:, :columns] = numbers.mul_(_CODE_UNIT).to(E4M3).view(torch.uint8)
        expected[:, _MULTIPLIER].view(torch.float32).copy_(multiplier[rows])
        return expected

    check_bits("payload", payload, expected_payload)


def check_decoded(payload: Tensor, values: Tensor, *, dtype: torch.dtype) -> None:
    codes = payload[:, :-TRAILER_BYTES].view(E4M3)
    multiplier = payload[:, _MULTIPLIER].view(torch.float32)
    check_form("values", values, codes.shape, dtype)

    def expected_values(rows: slice) -> Tensor:
        return (codes[rows].float().div_(_CODE_UNIT) / multiplier[rows]).to(dtype)

    check_bits("values", values, expected_values)
