"""A head with its loss, both passes: `linear_cross_entropy` beside three bare bf16 products."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import octavo
from octavo._tools.bench.reference import check_whole
from octavo._tools.bench.suite import (
    Case,
    Contender,
    Decibels,
    Series,
    Shape,
    Trial,
    WrongResultError,
)
from octavo._tools.bench.timers import Call, Outputs, WallClock

_BF16_FLOOR_DB = 35
_FP8_FLOOR_DB = 22
_LOSS_TOLERANCE = 5e-4
# As a trained model's logits have. Smaller ones would make every probability alike.
_LOGIT_DEVIATION = 2.0
_REFERENCE_ROWS = 2048
_CHECKED_CLASSES = 1024
# PyTorch's loss takes 12 bytes for each.
_MAX_PLAIN_LOGITS = 2**32

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def _operands(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    tokens, width, vocabulary = shape
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    return normal(tokens, width), normal(vocabulary, width).mul_(_LOGIT_DEVIATION * width**-0.5)


def _some_classes(weight: Tensor) -> slice:
    return slice(None, None, max(1, len(weight) // _CHECKED_CLASSES))


@torch.no_grad()
def _float32_passes(x: Tensor, weight: Tensor, target: Tensor) -> Outputs:
    """The loss, dX of the last tokens, and dW of some classes."""
    weight, classes = weight.float(), _some_classes(weight)
    loss, weight_gradient = weight.new_zeros(()), torch.zeros_like(weight[classes])
    for rows, targets in zip(x.split(_REFERENCE_ROWS), target.split(_REFERENCE_ROWS), strict=True):
        log_probabilities = (rows.float() @ weight.T).log_softmax(1)
        loss += functional.nll_loss(log_probabilities, targets, reduction="sum")
        gradient = log_probabilities.exp_()
        gradient[torch.arange(len(rows)), targets] -= 1
        weight_gradient += gradient[:, classes].T @ rows.float()
    return loss / len(x), gradient @ weight / len(x), weight_gradient / len(x)


def _bytes_beyond(call: Call, device: torch.device) -> int | None:
    """The most that a call allocates, less what it returns."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    outputs = call()
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    del outputs
    return peak


def _plain_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def _fused_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return octavo.linear_cross_entropy(x, weight, target)


def _loss_trial(shape: Shape, device: torch.device, loss_of: Loss, floor_db: float) -> Trial:
    x, weight = (each.requires_grad_() for each in _operands(shape, device))
    target = torch.randint(len(weight), (len(x),), device=device)

    def step() -> Outputs:
        loss = loss_of(x, weight, target)
        return loss.detach(), *torch.autograd.grad(loss, (x, weight))

    def check(outputs: Outputs) -> Decibels:
        loss, x_gradient, weight_gradient = _float32_passes(x, weight, target)
        if not abs(outputs[0] - loss) <= _LOSS_TOLERANCE * loss:
            raise WrongResultError(f"the loss is {outputs[0]:.5f}, but should be {loss:.5f}")
        return {
            "dX": check_whole("dX", outputs[1][-len(x_gradient) :], x_gradient, floor_db),
            "dW": check_whole("dW", outputs[2][_some_classes(weight)], weight_gradient, floor_db),
        }

    return Trial([step], check, peak_bytes=_bytes_beyond(step, device))


def _products_trial(shape: Shape, device: torch.device) -> Trial:
    """The logits stand in for their own gradient. No loss can take less than these in bf16."""
    x, weight = _operands(shape, device)

    def step() -> Outputs:
        logits = x @ weight.T
        return logits @ weight, logits.T @ x

    def check(outputs: Outputs) -> Decibels:
        rows, classes = slice(-_CHECKED_CLASSES, None), _some_classes(weight)
        of_rows, of_classes = x[rows] @ weight.T, x @ weight[classes].T
        return {
            "dX": check_whole(
                "dX", outputs[0][rows], of_rows.float() @ weight.float(), _BF16_FLOOR_DB
            ),
            "dW": check_whole(
                "dW", outputs[1][classes], of_classes.T.float() @ x.float(), _BF16_FLOOR_DB
            ),
        }

    return Trial([step], check, peak_bytes=_bytes_beyond(step, device))


def _cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    tokens, width, vocabulary = shape
    with_loss = partial(partial, _loss_trial, shape, device)
    contenders = [
        Contender("octavo", with_loss(_fused_loss, _FP8_FLOOR_DB)),
        Contender("bf16 products", partial(_products_trial, shape, device), peer=True),
    ]
    if tokens * vocabulary <= _MAX_PLAIN_LOGITS:
        contenders.append(
            Contender("bf16 eager", with_loss(_plain_loss, _BF16_FLOOR_DB), peer=True)
        )
    yield Case(shape, 3 * 2 * tokens * width * vocabulary, contenders)


SERIES = Series(
    axes=("tokens", "width", "vocabulary"),
    gpu_shapes=[(8192, 4096, 128256), (81920, 4096, 128256)],
    cpu_shapes=[(128, 64, 512)],
    cases=_cases,
    gpu_timer=WallClock,
    comparisons=[("octavo", "bf16 products"), ("octavo", "bf16 eager")],
    name="head",
)
