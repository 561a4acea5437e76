"""Comparisons. A NaN that wasn't expected fails each, and a failure names its first element."""

import math
import re

import torch

import emulation

_SAME_SIZED_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

_FLOAT32_ROUNDING = 2.0**-24
_STEP_LENGTH = 128
# Tensor cores add 32 products and the running sum at a time. Each of those 33 terms, and then the
# result, is cut to 14 bits below the largest one's leading place.
_TENSOR_CORE_STEP_ERROR = _STEP_LENGTH // 32 * (33 + 1) * 2.0**-13
_NORM_WISE_ERROR = 2e-3
# Among fewer sums than this, all may have cancelled, which leaves no norm to compare with.
_MIN_SUMS_FOR_NORM = 16


def bits(tensor):
    return tensor.detach().view(_SAME_SIZED_INTEGER[tensor.element_size()])


def _assert_all(holds, actual, expected, name):
    if holds.all():
        return
    first = tuple(map(int, torch.unravel_index(holds.flatten().byte().argmin(), holds.shape)))
    raise AssertionError(
        f"{name}: {int((~holds).sum())} elements of {list(holds.shape)} are wrong; the first, at "
        f"{list(first)}, is {actual[first].item()!r} and should be {expected[first].item()!r}"
    )


def _beside(actual, expected, name):
    assert actual.shape == expected.shape, f"{name} is {actual.shape}, not {expected.shape}"
    return actual.detach().to(expected.device)


def assert_same_bits(actual, expected, name="the result"):
    """A NaN matches any NaN, except in FP8, where its code is fixed."""
    assert actual.dtype == expected.dtype, f"{name} is {actual.dtype}, not {expected.dtype}"
    actual = _beside(actual, expected, name)
    same = bits(actual) == bits(expected)
    if actual.element_size() > 1:
        same |= actual.isnan() & expected.isnan()
    _assert_all(same, actual, expected, name)


def assert_equal(actual, expected, name="the result"):
    """By value, so zeros of either sign match."""
    actual = _beside(actual, expected, name)
    _assert_all(actual == expected, actual, expected, name)


def assert_same_cast(actual, expected, name="the cast"):
    assert actual.granularity == expected.granularity, f"{name} is by {actual.granularity}"
    assert_same_bits(actual.scale, expected.scale, f"the scale of {name}")
    assert_same_bits(actual.data, expected.data, f"the data of {name}")


def assert_within(actual, exact, bound, name="the result"):
    actual = _beside(actual, exact, name).double()
    _assert_all((actual - exact).abs() <= bound, actual, exact, name)


def rounding_error(value, dtype):
    """The most that rounding to nearest changes `value` by, subnormal results included."""
    info = torch.finfo(dtype)
    return value.abs().clamp(min=info.smallest_normal) * (info.eps / 2)


def _exact_and_bound(actual, a, b, bias):
    exact, magnitudes = a @ b, a.abs() @ b.abs()
    if bias is not None:
        bias = bias.detach().to(exact)
        exact, magnitudes = exact + bias, magnitudes + bias.abs()

    step_error = _TENSOR_CORE_STEP_ERROR if actual.is_cuda else _STEP_LENGTH * _FLOAT32_ROUNDING
    # One for each step's addition to the total, and a few for the scales and the bias.
    roundings = math.ceil(a.shape[-1] / _STEP_LENGTH) + 6
    sum_error = magnitudes * (step_error + roundings * _FLOAT32_ROUNDING)
    return exact, sum_error + rounding_error(exact.abs() + sum_error, actual.dtype)


def assert_product(actual, a, b, bias=None, name="the product"):
    """Holds `actual` to `a @ b + bias`, given in float64, element by element and norm-wise.

    The first bound is a worst case, and catches a stray element. The second is the one that Octavo
    promises, and catches a small error that is everywhere.
    """
    exact, bound = _exact_and_bound(actual, a, b, bias)
    assert_within(actual, exact, bound, name)

    if exact.numel() >= _MIN_SUMS_FOR_NORM:
        error = (actual.detach().to(exact) - exact).norm()
        allowed = _NORM_WISE_ERROR * exact.norm() + rounding_error(exact, actual.dtype).norm()
        assert error <= allowed, f"{name} is off by {error / exact.norm():.2e} of its norm"


def assert_any_product(actual, a, b, bias=None, name="the product"):
    """The worst-case bound, which holds for any operands, with the rules for what isn't finite."""
    exact, bound = _exact_and_bound(actual, a, b, bias)
    # A subnormal product of two scales is off by up to 2^-150, which each product of codes repeats.
    bound += a.shape[-1] * 448 * 57344 * 2.0**-150
    largest = torch.finfo(actual.dtype).max
    actual = _beside(actual, exact, name).double()
    overflows = actual.isinf() & (exact * actual.sign() + bound > largest)
    is_right = ((actual - exact).abs() <= bound) | overflows
    _assert_all(is_right.where(exact.isfinite(), ~actual.isfinite()), actual, exact, name)


def assert_product_of(actual, a, b, bias=None):
    """`assert_product` for operands in FP8."""
    assert_product(actual, emulation.real_values(a), emulation.real_values(b), bias)


def assert_column_sums(actual, terms, name="the sums"):
    """Allows for float32 additions in any order, and one rounding to the dtype of `actual`."""
    terms = terms.double()
    exact = terms.sum(0)
    sum_error = len(terms) * _FLOAT32_ROUNDING * terms.abs().sum(0)
    bound = sum_error + rounding_error(exact.abs() + sum_error, actual.dtype)
    assert_within(actual, exact, bound, name)


def assert_registered_well(operator, *arguments, writes_every_element=True):
    checks = ["test_autograd_registration", "test_faketensor"]
    if writes_every_element:
        checks.append("test_aot_dispatch_dynamic")
    # The schema's check looks for changed inputs with allclose, which doesn't take FP8.
    if all(getattr(argument, "dtype", None) != emulation.E4M3 for argument in arguments):
        checks.append("test_schema")
    outcomes = torch.library.opcheck(operator, arguments, test_utils=checks, raise_exception=False)
    assert set(outcomes.values()) == {"SUCCESS"}, outcomes


def pattern(message):
    """Matches an error of Octavo's that starts so. In `message`, … stands for any text."""
    return "^" + ".*".join(map(re.escape, f"octavo.{message}".split("…")))
