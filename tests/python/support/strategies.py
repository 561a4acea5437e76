"""Hypothesis strategies for shapes, layouts and values.

Hypothesis draws a few numbers that describe a tensor, and a seeded generator makes its elements.
So a failure shrinks quickly, and each device gets the same values.
"""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import Tensor

from samples import FLOAT_DTYPES, FP8_DTYPES, NOT_FINITE, scale_shape

float_dtypes = st.sampled_from(FLOAT_DTYPES)
fp8_dtypes = st.sampled_from(FP8_DTYPES)
seeds = st.integers(0, 2**16)
leading_shapes = st.lists(st.sampled_from([2, 1, 3, 2, 1, 0]), max_size=2).map(tuple)
# From float32's least normal number to its largest.
scales = st.floats(2.0**-126, torch.finfo(torch.float32).max, width=32) | st.floats(
    2.0**-12, 4, width=32
)

# Powers of two within which a product of two scales fits float32, as the recipes need.
OPERAND_EXPONENTS = (-45, 30)
# Around a sparse group, a vector of codes, a tile and two.
_EDGES = [1, 17, 129, 128, 16, 127, 3, 4, 5, 15, 64, 255, 256, 257, 0]


def lengths(least=0, most=300):
    edges = [edge for edge in _EDGES if least <= edge <= most]
    return st.sampled_from(edges) | st.integers(max(least, 1), most)


@st.composite
def matrix_shapes(draw, most=300):
    return (*draw(leading_shapes), draw(lengths(most=most)), draw(lengths(most=most)))


@dataclass(frozen=True)
class Layout:
    order: list[int]
    """The axes, from the one with the smallest stride."""
    step: int
    """The smallest stride."""
    padding: int
    """Elements between two runs of an axis; -1 for as many as align them."""
    offset: int

    def holding(self, values, device):
        """A view of memory that is otherwise NaN. An axis that repeats a value keeps stride 0."""
        repeats = [
            n > 1 and step == 0 for n, step in zip(values.shape, values.stride(), strict=True)
        ]
        distinct = values[tuple(slice(1 if each else None) for each in repeats)].detach()
        strides, span = [0] * values.dim(), self.step
        for axis in self.order:
            strides[axis] = span
            span *= max(distinct.shape[axis], 1)
            span += self.padding if self.padding >= 0 else -span % 16
        memory = torch.full(((self.offset + span) * values.itemsize,), 0xFF, dtype=torch.uint8)
        memory = memory.view(values.dtype)
        memory.as_strided(distinct.shape, strides, self.offset).copy_(distinct)
        return (
            memory.to(device).as_strided(distinct.shape, strides, self.offset).expand(values.shape)
        )


def layouts(rank):
    return st.builds(
        Layout,
        st.permutations(range(rank)[::-1]),
        st.sampled_from([1, 1, 1, 2, 3]),
        st.sampled_from([0, -1, 1, 8]),
        st.sampled_from([0, 16, 1, 3]),
    )


@dataclass(frozen=True)
class Drawn:
    values: Tensor
    """On the CPU, for the reference."""
    layout: Layout

    def on(self, device):
        return self.layout.holding(self.values, device)


def laid_out(values):
    return layouts(values.dim()).map(lambda layout: Drawn(values, layout))


def _generator(draw):
    return torch.Generator().manual_seed(draw(seeds))


def _any_bits(shape, dtype, generator):
    codes = torch.randint(256, (math.prod(shape) * dtype.itemsize,), generator=generator)
    return codes.byte().view(dtype).view(shape)


def _sprinkle(values, numbers, generator):
    if values.numel():
        for number in numbers:
            values.view(-1)[torch.randint(values.numel(), (), generator=generator)] = number


@st.composite
def tensors(draw, shape, dtype=None, exponents=None, finite=False):
    """Sizes lie between those powers of two, or else anywhere in the dtype's range."""
    dtype, generator = dtype or draw(float_dtypes), _generator(draw)
    info, whole = torch.finfo(dtype), shape
    repeated = draw(st.sampled_from([None] * 4 * (len(shape) or 1) + list(range(len(shape)))))
    shape = [min(n, 1) if axis == repeated else n for axis, n in enumerate(shape)]

    least, most = (math.frexp(n)[1] - 1 for n in (info.smallest_normal * info.eps, info.max))
    rare = [0.0, -0.0, 2.0**least, info.smallest_normal]
    if exponents is None:
        rare += [info.max, -info.max, 448, 57344, 1e-12]
    else:
        least, most = max(least, exponents[0]), min(most, exponents[1])
    exponent = draw(st.sampled_from([0, least, most]) | st.integers(least, most))

    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    kind = draw(st.sampled_from(["uneven", "normal", "ties", "positive", "zero rows", "any bits"]))
    if kind == "uneven":
        values *= torch.randn((*shape[:-1], 1)[: len(shape)], generator=generator).mul(2).exp2()
    elif kind == "ties":
        values = values.mul(8).round() / 8
    elif kind == "positive":
        values = values.abs()
    elif kind == "zero rows":
        values *= torch.randint(2, (*shape[:-1], 1)[: len(shape)], generator=generator)
    values = (values * 2.0**exponent).clamp(-info.max, info.max).to(dtype)
    if kind == "any bits" and exponents is None:
        values = _any_bits(shape, dtype, generator).nan_to_num()

    _sprinkle(values, draw(st.lists(st.sampled_from(rare), max_size=3)), generator)
    if not finite and draw(st.sampled_from([False, False, False, True])):
        _sprinkle(values, [draw(st.sampled_from(NOT_FINITE))], generator)
    return draw(laid_out(values.expand(whole)))


def operands(shape, dtype=None, finite=False):
    return tensors(shape, dtype, OPERAND_EXPONENTS, finite)


@st.composite
def scale_tensors(draw, shape, exponents=(-126, 127)):
    """Positive normal numbers, of which some are powers of two."""
    generator = _generator(draw)
    centre = draw(st.integers(-12, 2) | st.integers(*exponents))
    powers = centre + 2 * torch.randn(shape, generator=generator, dtype=torch.float64)
    powers = powers.round() if draw(st.booleans()) else powers
    return draw(laid_out(powers.clamp(*exponents).exp2().float()))


@st.composite
def casts(draw, shape, granularity, dtype, exponents=(-126, 127)):
    """The codes and the scales of a `Quantized`. At most one code isn't finite."""
    generator = _generator(draw)
    codes = _any_bits(shape, dtype, generator).float().nan_to_num(0, 0, 0)
    if draw(st.sampled_from([False, False, False, True])):
        rare = NOT_FINITE if dtype == torch.float8_e5m2 else [math.nan]
        _sprinkle(codes, [draw(st.sampled_from(rare))], generator)
    scale = draw(scale_tensors(scale_shape(shape, granularity), exponents))
    return draw(laid_out(codes.to(dtype))), scale
