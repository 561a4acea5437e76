"""The series of `graph` that times each epilogue in the product, and as a pass after it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from octavo import quantize
from octavo._ops import dense_product
from octavo._tools.bench.cast_reference import E4M3, LARGEST, real_values
from octavo._tools.bench.compiling import compile_beside_others
from octavo._tools.bench.reference import check_if_long
from octavo._tools.bench.suite import (
    Case,
    Contender,
    Decibels,
    Series,
    Shape,
    Trial,
    WrongResultError,
)
from octavo._tools.bench.suites.gemm import FLOOR_DB, draw_operands
from octavo._tools.bench.timers import SHORTEST_TURN_SECONDS, Call, GraphReplay, Outputs

FUSED, UNFUSED = "octavo fused", "unfused"

_EPILOGUES = {
    **{name: (name,) for name in ("bias", "residual", "relu", "gelu", "silu", "fp8", "amax")},
    # A layer's output on its way to the next layer, in inference.
    "combined": ("bias", "gelu", "fp8", "amax"),
}
_ACTIVATIONS = ("relu", "gelu", "silu")
# The product has a deviation of 1, so nothing saturates.
_OUT_SCALE = 16 / LARGEST
# Rounding to e4m3 leaves 31.5 dB, and at worst 24 in one element.
_FP8_FLOOR_DB = 23
_AMAX_TOLERANCE = 0.01


def _plain_epilogue(
    y: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    out_scale: Tensor | None,
    finds_amax: bool,
) -> Outputs:
    """The epilogue in plain PyTorch. Its arguments are named as the product's."""
    for addend in (bias, residual):
        y = y if addend is None else y + addend
    if activation is not None:
        y = getattr(functional, activation)(y)
    amax = (y.abs().max().float(),) if finds_amax else ()
    if out_scale is not None:
        y = (y.float() * (1 / out_scale)).clamp(-LARGEST, LARGEST).to(E4M3)
    return y, *amax


def _draw_epilogue(parts: tuple[str, ...], shape: Shape, device: torch.device) -> dict[str, Any]:
    rows, columns, _ = shape
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    return {
        "bias": normal(columns) if "bias" in parts else None,
        "residual": normal(rows, columns) if "residual" in parts else None,
        "activation": next((part for part in parts if part in _ACTIVATIONS), None),
        "out_scale": torch.tensor(_OUT_SCALE, device=device) if "fp8" in parts else None,
        "finds_amax": "amax" in parts,
    }


def trial(name: str, parts: tuple[str, ...], shape: Shape, device: torch.device) -> Trial:
    operands = [
        (quantize(a, "tensor"), quantize(b / math.sqrt(shape[2]), "tensor").mT)
        for a, b in draw_operands(shape, device, 1)
    ]
    epilogue = _draw_epilogue(parts, shape, device)
    compiles = name == UNFUSED and device.type == "cuda"
    unfused = compile_beside_others(_plain_epilogue) if compiles else _plain_epilogue

    def call_on(bare: dense_product.Arguments) -> Call:
        if name == UNFUSED:
            return lambda: unfused(dense_product.multiply(*bare)[0], **epilogue)
        fused = bare._replace(out_dtype=E4M3 if "fp8" in parts else bare.out_dtype, **epilogue)
        return lambda: tuple(dense_product.multiply(*fused))

    def check(outputs: Outputs) -> Decibels:
        a, b = map(real_values, operands[0])
        unrounded: dict[str, Any] = epilogue | {"out_scale": None}
        exact, *amax = _plain_epilogue(a @ b, **unrounded)
        if amax and not math.isclose(outputs[1].item(), amax[0].item(), rel_tol=_AMAX_TOLERANCE):
            raise WrongResultError(f"the amax is {outputs[1]:.6g}, but should be {amax[0]:.6g}")
        result = outputs[0].float() * _OUT_SCALE if "fp8" in parts else outputs[0]
        floor_db = _FP8_FLOOR_DB if "fp8" in parts else FLOOR_DB
        # In a short row an activation may leave nothing to compare with.
        return check_if_long(shape[1], "C", result, exact, floor_db)

    products = (
        dense_product.Arguments(
            a.data, b.data, torch.bfloat16, a.scale, "tensor", b.scale, "tensor"
        )
        for a, b in operands
    )
    return Trial(list(map(call_on, products)), check)


def _cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    for variant, parts in _EPILOGUES.items():
        contenders = [
            Contender(name, partial(trial, name, parts, shape, device), peer=name == UNFUSED)
            for name in (FUSED, UNFUSED)
        ]
        yield Case(shape, 2 * math.prod(shape), contenders, variant=variant)


SERIES = Series(
    name="epilogues",
    axes=("M", "N", "K"),
    gpu_shapes=[(16384, 14336, 4096)],
    cpu_shapes=[(64, 128, 256)],
    cases=_cases,
    comparisons=[(FUSED, UNFUSED)],
    gpu_timer=GraphReplay,
    gpu_turn_seconds=SHORTEST_TURN_SECONDS,
)
