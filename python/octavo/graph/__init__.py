"""FP8 written as plain tensor operations, and the rewriter that finds the products in it."""

from octavo.graph._delayed_scaling import DelayedScaling
from octavo.graph._fake_quantize import fake_quantize, fake_quantize_gradient
from octavo.graph._function import rewrite

__all__ = ["DelayedScaling", "fake_quantize", "fake_quantize_gradient", "rewrite"]
