"""Checks a matrix product, or a model's result, against float32."""

import math

import torch
from torch import Tensor

from octavo._tools.bench.suite import Decibels, WrongResultError

# Odd and under 64, so that the sample meets every tile of a kernel, each time in another row.
_ROW_STEP = 61
_LAST_ROWS = 128
# By chance, the RMS of n errors may be (1 + this / sqrt(n)) times its expectation.
_DEVIATIONS = 6
_ROW_ALLOWANCE_DB = 8
# A shorter sum may cancel by chance, and leave little but its noise.
_MIN_COMPARED_SIZE = 32


def _sample_rows(count: int, device: torch.device) -> Tensor:
    tail = max(count - _LAST_ROWS, 0)
    return torch.tensor([*range(0, tail, _ROW_STEP), *range(tail, count)], device=device)


def check_finite(name: str, result: Tensor) -> None:
    if not result.isfinite().all():
        raise WrongResultError(f"{name} is not finite")


def _check_form(name: str, result: Tensor, wanted: list[int]) -> None:
    if list(result.shape) != wanted:
        raise WrongResultError(f"{name} has the shape {list(result.shape)}, but must be {wanted}")
    check_finite(name, result)


def _decibels(error: Tensor, expected: Tensor) -> float:
    # An exact result gets the reference's own precision, as JSON has no infinity.
    return -20 * math.log10(max(float(error.norm() / expected.norm()), 2**-24))


def _too_noisy(name: str, decibels: float, floor_db: float) -> WrongResultError:
    return WrongResultError(
        f"{name} has {decibels:.1f} dB of signal to noise, but needs {floor_db:g}"
    )


@torch.no_grad()
def check_whole(name: str, result: Tensor, expected: Tensor, floor_db: float) -> float:
    """The signal to noise in dB of a result whose rows may differ widely in size."""
    _check_form(name, result, list(expected.shape))
    decibels = _decibels(result.float() - expected, expected)
    if not decibels >= floor_db:
        raise _too_noisy(name, decibels, floor_db)
    return decibels


@torch.no_grad()
def check_close(name: str, result: Tensor, expected: Tensor, floor_db: float) -> float:
    """The signal to noise in dB of a result that many operations led to.

    The whole is held to `floor_db`, and each row to a little less.
    """
    decibels = check_whole(name, result, expected, floor_db)
    error = result.float() - expected
    signal, noise = (rows.norm(dim=-1).flatten() for rows in (expected, error))
    allowed = signal.maximum(signal.mean()) * 10 ** ((_ROW_ALLOWANCE_DB - floor_db) / 20)
    if (outliers := ~(noise < allowed)).any():
        row = int(outliers.nonzero()[0])
        raise WrongResultError(
            f"row {row} of {name} is off by {noise[row]:.3g}, but has a norm of {signal[row]:.3g}"
        )
    return decibels


def check_if_long(
    size: int, name: str, result: Tensor, expected: Tensor, floor_db: float
) -> Decibels:
    """`check_close` by name. If `size` is too short for that, the result need only be finite."""
    if size < _MIN_COMPARED_SIZE:
        check_finite(name, result)
        return {}
    return {name: check_close(name, result, expected, floor_db)}


@torch.no_grad()
def check_product(name: str, result: Tensor, a: Tensor, b: Tensor, floor_db: float) -> float:
    """The signal to noise in dB of `result` as `a @ b`, for operands of random signs.

    Rounding gives each term of a sum an error of its own, so an element's noise is in proportion to
    the root of its terms' squares. `floor_db` limits that proportion. Both the whole and each
    element are held to it, by comparisons that a NaN fails.
    """
    _check_form(name, result, [a.shape[0], b.shape[1]])
    rows = _sample_rows(a.shape[0], a.device)
    result, a, b = result[rows].float(), a[rows].float(), b.float()
    expected = a @ b
    error = result - expected
    noise = (a.square() @ b.square()).sqrt() * 10 ** (-floor_db / 20)

    # Terms far below the typical one underflow, and so have no relative precision.
    outliers = ~(error.abs() < (1 + _DEVIATIONS) * noise.maximum(noise.mean()))
    if outliers.any():
        row, column = outliers.nonzero()[0].tolist()
        raise WrongResultError(
            f"{name}[{int(rows[row])}, {column}] is {result[row, column]:.6g}, "
            f"but should be {expected[row, column]:.6g}"
        )

    decibels = _decibels(error, expected)
    if not error.norm() < (1 + _DEVIATIONS / math.sqrt(error.numel())) * noise.norm():
        raise _too_noisy(name, decibels, floor_db)
    return decibels
