"""FBGEMM's FP8 row format in plain PyTorch, for the CPU.

It shares no step with the kernels: a code is found by searching the list of all numbers that the
format has, and not by a conversion to a standard FP8 type.
"""

import functools
from typing import NamedTuple

import torch
from torch.nn.functional import pad

EPSILON = 1e-20
MAX_ROWS_WITHOUT_FLOOR = 20
NAN_MULTIPLIER = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
NAN_CODE = 0x7F
SIGN = 0x80


class Format(NamedTuple):
    mantissa_bits: int
    bias: int
    largest: float


FORWARD, BACKWARD = Format(3, 15, 0.9375), Format(2, 31, 0.875)


@functools.cache
def magnitudes(backward):
    """What the codes 0 to 0x7F stand for, in ascending order. None is NaN or infinite."""
    mantissa_bits, bias, _ = BACKWARD if backward else FORWARD

    def magnitude(code):
        exponent, mantissa = divmod(code, 2**mantissa_bits)
        return ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias)

    return torch.tensor([magnitude(code) for code in range(SIGN)])


def _nearest_codes(numbers, backward):
    known = magnitudes(backward)
    midpoints = (known[:-1] + known[1:]) / 2
    wanted = numbers.abs().contiguous()
    # The two searches differ only at a tie, which the even code wins.
    below, above = (torch.bucketize(wanted, midpoints, right=right) for right in (False, True))
    return (below.where(below % 2 == 0, above) + SIGN * numbers.signbit()).byte()


def _reinterpret(tensor, dtype):
    return tensor.clone(memory_format=torch.contiguous_format).view(dtype)


def _pack(x, tags, backward, floor):
    """Codes, multiplier and tag for each row of `x`, which is float32."""
    largest = (BACKWARD if backward else FORWARD).largest
    amax = x.abs().amax(-1, keepdim=True).clamp(min=floor)
    # A number divided by a tensor would be a product with the reciprocal.
    multiplier = torch.full_like(amax, largest) / (EPSILON + amax)
    codes = _nearest_codes((x * multiplier).clamp(-largest, largest), backward)
    finite = amax.isfinite()
    trailer = multiplier.where(finite, NAN_MULTIPLIER), tags.int().expand_as(amax)
    return [codes.where(finite, NAN_CODE), *(_reinterpret(word, torch.uint8) for word in trailer)]


def encode(x, backward=False):
    columns = x.shape[-1]
    padding = -columns % 4
    if x.numel() == 0:
        return torch.zeros(*x.shape[:-1], columns + padding + 8, dtype=torch.uint8)
    floor = EPSILON if x.numel() // columns > MAX_ROWS_WITHOUT_FLOOR else 0
    codes, *trailer = _pack(x.float(), torch.tensor(0), backward, floor)
    return torch.cat([pad(codes, (0, padding)), *trailer], -1)


def multipliers(payload):
    return _reinterpret(payload[..., -8:-4], torch.float32)


def decode(payload, backward=False, dtype=torch.float32):
    numbers = torch.cat([magnitudes(backward), -magnitudes(backward)])
    return (numbers[payload[..., :-8].long()] / multipliers(payload)).to(dtype)


def encode_padded(x, row_dim, backward=False):
    columns = x.shape[-1]
    unused = -columns % row_dim
    buckets = (columns + unused) // row_dim
    if x.numel() == 0:
        return torch.zeros(*x.shape[:-1], buckets * (row_dim + 8), dtype=torch.uint8)
    end = buckets - 1 if x.numel() == columns else columns // row_dim
    tags = torch.tensor([*(bucket - end for bucket in range(buckets - 1)), unused])
    values = pad(x.float(), (0, unused)).unflatten(-1, (buckets, row_dim))
    codes, *trailer = _pack(values, tags[:, None], backward, floor=0)
    codes[..., -1, row_dim - unused :] = 0
    return torch.cat([codes, *trailer], -1).flatten(-2)


def buckets_of(payload, row_dim):
    return payload.unflatten(-1, (-1, row_dim + 8))


def tags(payload, row_dim):
    return _reinterpret(buckets_of(payload, row_dim)[..., -4:], torch.int32).squeeze(-1)


def decode_padded(payload, row_dim, backward=False, dtype=torch.float32, columns=None):
    rows = payload.reshape(-1, payload.shape[-1])
    values = decode(buckets_of(rows, row_dim), backward, dtype)
    used = torch.arange(row_dim) < row_dim - tags(rows, row_dim).long()[..., None]
    kept = [row[mask] for row, mask in zip(values, used, strict=True)]
    columns = len(kept[0]) if columns is None else columns
    fitted = [pad(row, (0, columns))[:columns] for row in kept]
    return torch.stack(fitted).view(*payload.shape[:-1], columns)
