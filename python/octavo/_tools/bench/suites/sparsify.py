"""The series of `sparse` that times `sparsify` alone, beside cuSPARSELt's compression."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo._bridge.strides import kept_shape, metadata_bytes
from octavo._tools.bench import cusparselt
from octavo._tools.bench.cast_reference import E4M3, check_sparsified
from octavo._tools.bench.casts import cast_series, cast_trial, count_sets, normal
from octavo._tools.bench.reference import check_product
from octavo._tools.bench.suite import Case, Contender, Shape, Trial
from octavo._tools.bench.suites.gemm import FAST_FLOOR_DB
from octavo._tools.bench.timers import Outputs
from octavo.sparse import Sparse, sparsify

_FINDING = "octavo finding scales"
_GIVEN = "octavo given scales"
_COMPRESS = "cusparselt compress"

_DTYPE = torch.bfloat16
_CHECKED_COLUMNS = 128


def _octavo_trial(shape: Shape, device: torch.device, scales_are_given: bool) -> Trial:
    # Normal data then reaches from e4m3's subnormals to its largest value.
    scale = torch.rand(shape[0], 1, device=device) / 100 + 0.01 if scales_are_given else None

    def cast(x: Tensor) -> Outputs:
        sparse = sparsify(x, scale=scale)
        return sparse.data, sparse.metadata, sparse.scale

    def check(x: Tensor, data: Tensor, metadata: Tensor, found: Tensor) -> None:
        check_sparsified(x, Sparse(data, metadata, found, x.shape), scale)

    draw = partial(normal, shape, _DTYPE, device)
    return cast_trial(count_sets(shape, _DTYPE.itemsize, device), draw, cast, check)


def _cusparselt_trial(shape: Shape, device: torch.device) -> Trial:
    cusparselt.check_usable(device, *shape)
    rows, columns = shape

    def check(codes: Tensor, compressed: Tensor) -> None:
        # Only a product can read its layout.
        b = cusparselt.dense_codes(columns, _CHECKED_COLUMNS, device)
        product = cusparselt.multiply(compressed, b)
        check_product("its product", product, codes.float(), b, FAST_FLOOR_DB)

    trial = cast_trial(
        count_sets(shape, E4M3.itemsize, device),
        partial(cusparselt.pruned_codes, rows, columns, device),
        lambda codes: (torch._cslt_compress(codes),),
        check,
    )
    return replace(trial, can_capture=False)


def _cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    codes, scales = math.prod(kept_shape(shape)), shape[0] * torch.float32.itemsize
    moved_bytes = math.prod(shape) * _DTYPE.itemsize + codes + metadata_bytes(shape) + scales
    contenders = [
        Contender(_FINDING, partial(_octavo_trial, shape, device, False)),
        Contender(_GIVEN, partial(_octavo_trial, shape, device, True)),
        Contender(_COMPRESS, partial(_cusparselt_trial, shape, device), peer=True),
    ]
    yield Case(shape, moved_bytes, contenders, _DTYPE)


SERIES = cast_series(
    name="sparsify",
    axes=("M", "K"),
    gpu_shapes=[(8192, 8192), (16384, 16384)],
    cpu_shapes=[(128, 512)],
    cases=_cases,
    comparisons=[(_FINDING, _COMPRESS), (_GIVEN, _COMPRESS)],
)
