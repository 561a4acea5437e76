"""The series of `quantize` that casts a gradient to both of its FP8 forms, from one read."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._ops.granularities import scale_shape
from octavo._ops.quantize import allocate
from octavo._tools.bench.cast_reference import E4M3, check_quantized
from octavo._tools.bench.casts import cast_series, cast_trial, count_sets, normal
from octavo._tools.bench.suite import Case, Contender, Shape, Trial
from octavo._tools.bench.timers import Outputs

_DTYPE = torch.bfloat16
_TILES = (1, 128)


def _row_scales(rows: int, largest: float, device: torch.device) -> Tensor:
    """Powers of two, as the `rowwise` recipe has them."""
    return largest * (1 << torch.randint(8, (rows, 1), device=device)).float() / 2**7


def _trial(shape: Shape, device: torch.device) -> Trial:
    tokens, features = shape
    weight_scale = _row_scales(features, 2.0**-8, device)
    # Under the floor of `quantize`, which a gradient's cast must not have.
    x_scale = _row_scales(tokens, 2.0**-50, device)

    def cast(gradient: Tensor) -> Outputs:
        outputs = *allocate(gradient, "row_tile", E4M3), *allocate(gradient.mT, "row_tile", E4M3)
        _core.cast_gradient(host, gradient, weight_scale, x_scale, *outputs)
        return outputs

    def check(gradient: Tensor, *outputs: Tensor) -> None:
        check_tiles = partial(check_quantized, granularity=_TILES)
        check_tiles(gradient * weight_scale.mT, *outputs[:2])
        check_tiles((gradient * x_scale).mT, *outputs[2:])

    sets = count_sets(shape, _DTYPE.itemsize, device)
    return cast_trial(sets, partial(normal, shape, _DTYPE, device), cast, check)


def _cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    scales = sum(shape) + sum(math.prod(scale_shape(form, _TILES)) for form in (shape, shape[::-1]))
    element_bytes = _DTYPE.itemsize + 2 * E4M3.itemsize
    moved_bytes = math.prod(shape) * element_bytes + scales * torch.float32.itemsize
    contender = Contender("octavo both forms", partial(_trial, shape, device))
    yield Case(shape, moved_bytes, [contender], _DTYPE)


SERIES = cast_series(
    name="gradient",
    axes=("rows", "columns"),
    gpu_shapes=[(16384, 4096)],
    cpu_shapes=[(512, 384)],
    cases=_cases,
)
