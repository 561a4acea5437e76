"""The series of `sparse` that times the product, alone and with the cast of its first operand."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from octavo import Quantized, matmul, quantize
from octavo._layers.plain_sparsity import prune
from octavo._tools.bench import cusparselt
from octavo._tools.bench.cast_reference import real_values
from octavo._tools.bench.reference import check_product
from octavo._tools.bench.suite import Case, Contender, Decibels, Series, Shape, Trial
from octavo._tools.bench.suites.gemm import FAST_FLOOR_DB, FLOOR_DB, draw_operands
from octavo._tools.bench.timers import Call, GraphReplay, Outputs, input_sets
from octavo.sparse import Sparse, sparsify

Cast = Callable[[Tensor], Quantized | Sparse]

_CUSPARSELT = "cusparselt"
# A contender's cast of the first operand, whether that is timed, and fast accumulation.
_OURS: dict[str, tuple[Cast, bool, bool]] = {
    "octavo sparse fast": (sparsify, False, True),
    "octavo sparse promoted": (sparsify, False, False),
    "octavo dense fast": (quantize, False, True),
    "octavo dense promoted": (quantize, False, False),
    "octavo sparsify and multiply": (sparsify, True, False),
    "octavo quantize and multiply": (quantize, True, False),
}


def _octavo_trial(
    cast: Cast, times_cast: bool, fast: bool, shape: Shape, device: torch.device
) -> Trial:
    def call(x: Tensor, b: Quantized) -> Call:
        if times_cast:
            return lambda: (matmul(cast(x), b, fast_accumulation=fast),)
        a = cast(x)
        return lambda: (matmul(a, b, fast_accumulation=fast),)

    sets = [(x, quantize(weight).mT) for x, weight in draw_operands(shape, device, 1)]
    x, b = sets[0]

    def check(outputs: Outputs) -> Decibels:
        # A row's largest value always stays, so pruning doesn't change its scale.
        a = quantize(prune(x) if cast is sparsify else x)
        floor_db = FAST_FLOOR_DB if fast else FLOOR_DB
        return {"C": check_product("C", outputs[0], real_values(a), real_values(b), floor_db)}

    return Trial([call(*operands) for operands in sets], check)


def _cusparselt_trial(shape: Shape, device: torch.device) -> Trial:
    cusparselt.check_usable(device, *shape)
    m, n, k = shape
    codes = [cusparselt.pruned_codes(m, k, device) for _ in range(input_sets((m + n) * k, device))]
    sets = [(torch._cslt_compress(a), cusparselt.dense_codes(k, n, device)) for a in codes]
    multiply = cusparselt.fastest_multiply(*sets[0])

    def call(compressed: Tensor, b: Tensor) -> Call:
        return lambda: (multiply(compressed, b),)

    def check(outputs: Outputs) -> Decibels:
        return {"C": check_product("C", outputs[0], codes[0].float(), sets[0][1], FAST_FLOOR_DB)}

    return Trial([call(*operands) for operands in sets], check)


def _cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    contenders = [
        Contender(name, partial(_octavo_trial, *settings, shape, device))
        for name, settings in _OURS.items()
    ]
    contenders.append(Contender(_CUSPARSELT, partial(_cusparselt_trial, shape, device), peer=True))
    yield Case(shape, 2 * math.prod(shape), contenders)


SERIES = Series(
    name="product",
    axes=("M", "N", "K"),
    gpu_shapes=[(8192, 8192, 8192), (16384, 4096, 16384)],
    cpu_shapes=[(64, 128, 512)],
    cases=_cases,
    comparisons=[
        ("octavo sparse fast", _CUSPARSELT),
        ("octavo sparse fast", "octavo dense fast"),
        ("octavo sparse promoted", "octavo dense promoted"),
        ("octavo sparsify and multiply", "octavo quantize and multiply"),
    ],
    gpu_timer=GraphReplay,
)
