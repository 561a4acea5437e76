"""The series of `graph` that times each epilogue in the product, and as a pass after it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from octavo import _product, quantize
from octavo._bench.compiling import compile_beside_others
from octavo._bench.reference import check_close, check_finite
from octavo._bench.suite import (
    BRIEF_TURN_SECONDS,
    Case,
    Contender,
    Decibels,
    Series,
    Shape,
    Trial,
    WrongResultError,
)
from octavo._bench.suites.gemm import FLOOR_DB, draw_operands, real_values
from octavo._bench.timers import Call, GraphReplay, Outputs

FUSED, UNFUSED = "octavo fused", "unfused"

_EPILOGUES = {
    **{name: (name,) for name in ("bias", "residual", "relu", "gelu", "silu", "fp8", "amax")},
    # A layer's output on its way to the next layer, in inference.
    "combined": ("bias", "gelu", "fp8", "amax"),
}
_ACTIVATIONS = ("relu", "gelu", "silu")
_E4M3 = torch.float8_e4m3fn
_LARGEST_CODE = torch.finfo(_E4M3).max
# The product has a deviation of 1, so nothing saturates.
_OUT_SCALE = 16 / _LARGEST_CODE
# Rounding to e4m3 leaves 31.5 dB, and at worst 24 in one element.
_FP8_FLOOR_DB = 23
_AMAX_TOLERANCE = 0.01
# In a shorter row an activation may leave nothing to compare with.
_LEAST_COMPARED_COLUMNS = 32


def _finish(
    y: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    out_scale: Tensor | None,
    finds_amax: bool,
) -> Outputs:
    """In plain PyTorch, with the names of the product's own arguments."""
    for addend in (bias, residual):
        y = y if addend is None else y + addend
    if activation is not None:
        y = getattr(functional, activation)(y)
    amax = (y.abs().max().float(),) if finds_amax else ()
    if out_scale is not None:
        y = (y.float() * (1 / out_scale)).clamp(-_LARGEST_CODE, _LARGEST_CODE).to(_E4M3)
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
    finish = (
        compile_beside_others(_finish) if name == UNFUSED and device.type == "cuda" else _finish
    )

    def call_on(bare: _product.Arguments) -> Call:
        if name == UNFUSED:
            return lambda: finish(_product.multiply(*bare)[0], **epilogue)
        fused = bare._replace(out_dtype=_E4M3 if "fp8" in parts else bare.out_dtype, **epilogue)
        return lambda: tuple(_product.multiply(*fused))

    def check(outputs: Outputs) -> Decibels:
        a, b = map(real_values, operands[0])
        unrounded: dict[str, Any] = epilogue | {"out_scale": None}
        exact, *amax = _finish(a @ b, **unrounded)
        if amax and not math.isclose(outputs[1].item(), amax[0].item(), rel_tol=_AMAX_TOLERANCE):
            raise WrongResultError(f"the amax is {outputs[1]:.6g}, but should be {amax[0]:.6g}")
        result = outputs[0].float() * _OUT_SCALE if "fp8" in parts else outputs[0]
        if shape[1] < _LEAST_COMPARED_COLUMNS:
            check_finite("C", result)
            return {}
        return {"C": check_close("C", result, exact, _FP8_FLOOR_DB if "fp8" in parts else FLOOR_DB)}

    products = (
        _product.Arguments(a.data, b.data, torch.bfloat16, a.scale, "tensor", b.scale, "tensor")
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
    gpu_turn_seconds=BRIEF_TURN_SECONDS,
)
