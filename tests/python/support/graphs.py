"""FP8 written as plain tensor operations, and ways to see what a rewritten function does."""

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from checks import assert_equal
from emulation import E4M3, E5M2
from octavo import graph

M, K, N = 17, 40, 24  # 16 divides none
WIDE_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")


def integers(*shape, dtype=torch.float32):
    """With these and `scales`, products are exact on every device, and need no tolerance."""
    return torch.randint(-4, 5, shape).to(dtype)


def codes(*shape, dtype=E4M3):
    return integers(*shape).to(dtype)


def scales(*shape):
    return 2.0 ** torch.randint(-2, 3, shape)


def moved(tree, device):
    def move(tensor):
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, move, tree)


def count_products(function, *arguments):
    """How many run in FP8, and how many in a wider dtype."""
    function(*arguments)  # on a first call PyTorch watches each operator, which then counts twice
    with torch.autograd.profiler.profile() as profile:
        function(*arguments)
    names = [event.name for event in profile.function_events]
    return names.count("octavo::matmul"), sum(map(names.count, WIDE_PRODUCTS))


def check(function, inputs, device, compare=assert_equal):
    """Holds the rewritten function to the plain one on the CPU, and its report to what it runs."""
    there = moved(inputs, device)
    rewritten = graph.rewrite(function, there)
    actual, expected = rewritten(*there), function(*inputs)
    pairs = zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
    for ours, theirs in pairs:
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        compare(ours.float(), theirs.float())
    in_fp8, wide = count_products(rewritten, *there)
    assert in_fp8 == sum(row.rewritten for row in rewritten.report)
    assert wide == 0 or in_fp8 < len(rewritten.report)
    return rewritten.report


def fake_linear(x, weight, bias=None, scale=0.25):
    """All three of its products have FP8 operands."""
    y = functional.linear(graph.fake_quantize(x, scale), graph.fake_quantize(weight, scale), bias)
    return graph.fake_quantize_gradient(y, scale, E5M2)


def both_passes(function, inputs):
    """The result, and the gradient of each input that takes one."""
    y = function(*inputs)
    gradient = (torch.arange(y.numel(), device=y.device) % 5 - 2).to(y.dtype).view(y.shape)
    return y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], gradient)


def assert_same_passes(actual, expected):
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.dtype == theirs.dtype
        assert_equal(ours, theirs, f"result {place}")


def layer_inputs(*tokens, device="cpu"):
    """x, the weight and the bias."""
    tensors = integers(*tokens, K), integers(N, K), integers(N)
    return [tensor.to(device).requires_grad_() for tensor in tensors]
