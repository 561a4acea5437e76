"""A language model's head with its loss, whose logits are never stored whole."""

import math
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.autograd import may_need_gradient, output_dtype
from octavo._bridge.block import Block
from octavo._bridge.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_choice,
    check_tensor,
    wrong_type,
)
from octavo._bridge.fields import Flat
from octavo._bridge.replay import CoreCall
from octavo._bridge.strides import as_rows
from octavo._layers.weight import check_layer

_OPERATION = "linear_cross_entropy"
REDUCTIONS = ("mean", "sum", "none")
_FLOAT32 = torch.finfo(torch.float32)


class _Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    reduction: str
    dtype: torch.dtype
    # Which gradients may be asked for.
    trains_x: bool
    trains_weight: bool
    trains_bias: bool


class _Outputs(NamedTuple):
    y: Tensor
    # With a reduction: the gradients of the losses' sum, and what turns them into those of y.
    x_of_sum: Tensor | None = None
    weight_of_sum: Tensor | None = None
    bias_of_sum: Tensor | None = None
    factor: Tensor | None = None


class _Sizes(NamedTuple):
    rows: int


_LOGITS_READ = ("x", "weight", "bias", "target")


def _empty_of_sum(tensor: Tensor) -> Tensor:
    """A gradient that no loss scale has reached yet may lie outside the range of float16."""
    dtype = torch.bfloat16 if tensor.dtype is torch.float16 else tensor.dtype
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _core_head(given: _Inputs) -> Any:
    tensors = as_rows(given.x), given.weight, given.bias, given.target.contiguous()
    options = given.ignore_index, given.label_smoothing, given.logit_scale, given.softcap
    return *tensors, *options, given.dtype is torch.float16


class _CrossEntropy(Block[_Inputs, _Outputs]):
    inputs, outputs, weights = _Inputs, _Outputs, ("weight",)
    reads: ClassVar = {
        "x": ("x_of_sum", "factor", "weight"),
        "weight": ("weight_of_sum", "factor"),
        "bias": ("bias_of_sum", "factor"),
    }

    def kept(self, read: set[str], given: set[str]) -> set[str]:
        # With a reduction, the forward pass has already read the weight for dX.
        return read - {"weight"} if "factor" in given else set(_LOGITS_READ)

    def check(self, given: _Inputs) -> None:
        check_layer(_OPERATION, given.x.shape, given.weight, given.bias)
        if given.target.shape != given.x.shape[:-1]:
            raise ValueError(
                f"octavo.{_OPERATION}: x is {list(given.x.shape)} and target is "
                f"{list(given.target.shape)}, but target must be {list(given.x.shape[:-1])}: "
                "a class for each row of x"
            )

    def sizes(self, given: _Inputs) -> _Sizes:
        return _Sizes(math.prod(given.x.shape[:-1]))

    def allocate(self, given: _Inputs, sizes: _Sizes) -> _Outputs:
        x, weight, bias = given.x, given.weight, given.bias
        floats = partial(x.new_empty, dtype=torch.float32)
        if given.reduction == "none":
            return _Outputs(floats(x.shape[:-1]))
        weight_of_sum = None
        if given.trains_weight:
            is_one_span = sizes.rows <= _core.max_single_span(int(weight.shape[1]))
            weight_of_sum = _empty_of_sum(weight) if is_one_span else floats(weight.shape)
        return _Outputs(
            floats(()),
            _empty_of_sum(x) if given.trains_x else None,
            weight_of_sum,
            floats(bias.shape) if bias is not None and given.trains_bias else None,
            floats(()),
        )

    def forward(self, given: _Inputs, sizes: _Sizes, out: _Outputs) -> CoreCall:
        if out.factor is None:
            return partial(_core.token_losses, host, _core_head(given), out.y.view(-1))
        of_sum, is_mean = out[1:4], given.reduction == "mean"
        return partial(
            _core.reduced_loss, host, _core_head(given), is_mean, out.y, of_sum, out.factor
        )

    def backward(
        self, given: _Inputs, sizes: _Sizes, out: _Outputs, incoming: Flat, gradients: _Inputs
    ) -> CoreCall:
        wanted = gradients[:3]
        if out.factor is None:
            of_losses = incoming[0].contiguous().view(-1)
            return partial(_core.token_losses_backward, host, _core_head(given), of_losses, wanted)
        of_sum: Any = tuple(each if each is None else as_rows(each) for each in out[1:4])
        return partial(_core.reduced_loss_backward, host, of_sum, out.factor, incoming[0], wanted)


_CROSS_ENTROPY = _CrossEntropy(_OPERATION)


def _number(name: str, number: object, lowest: float, highest: float, wanted: str) -> float:
    if isinstance(number, bool) or not isinstance(number, (int, float)):
        raise wrong_type(_OPERATION, name, number, "a number")
    if not lowest <= number <= highest:
        raise ValueError(f"octavo.{_OPERATION}: {name} is {number}, but must be {wanted}")
    return float(number)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy` of the logits `F.linear(x, weight, bias)`, in float32.

    The logits are computed in 16 bits, a chunk of tokens at a time, and the gradients of `x` and
    `weight` in FP8. With a reduction, this call already computes those that may be needed.

    Args:
        x: [..., features], in float32, float16 or bfloat16.
        weight: [vocabulary, features], in any of those.
        target: [...], in int32 or int64. A class outside the vocabulary is an error on the CPU. On
            a GPU, where the host never reads them, it makes the loss and the gradients NaN.
        bias: [vocabulary].
        ignore_index: a target whose token has no loss, and doesn't count in the mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: from 0 to 1.
        logit_scale: multiplies the logits.
        softcap: then turns each logit into `softcap * tanh(logit / softcap)`.
    """
    check_tensor(_OPERATION, "x", x, FLOAT_DTYPES)
    check_tensor(_OPERATION, "weight", weight, FLOAT_DTYPES)
    check_tensor(_OPERATION, "target", target, INDEX_DTYPES)
    if bias is not None:
        check_tensor(_OPERATION, "bias", bias, FLOAT_DTYPES)
    check_choice(_OPERATION, "reduction", reduction, REDUCTIONS)
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int):
        raise wrong_type(_OPERATION, "ignore_index", ignore_index, "an int")
    if softcap is not None:
        softcap = _number("softcap", softcap, _FLOAT32.tiny, _FLOAT32.max, "positive and finite")
    given = _Inputs(
        x,
        weight,
        bias,
        target,
        ignore_index,
        _number("label_smoothing", label_smoothing, 0, 1, "from 0 to 1"),
        _number("logit_scale", logit_scale, _FLOAT32.min, _FLOAT32.max, "finite"),
        softcap,
        reduction,
        output_dtype(x),
        may_need_gradient(x),
        may_need_gradient(weight),
        bias is not None and may_need_gradient(bias),
    )
    loss: Tensor = _CROSS_ENTROPY(given)
    return loss
