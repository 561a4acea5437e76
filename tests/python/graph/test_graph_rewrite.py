"""`graph.rewrite` as a callable: autograd, other inputs than the examples, and the report."""

import inspect
import re

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from checks import assert_equal, pattern
from emulation import E4M3
from graphs import (
    K,
    M,
    N,
    assert_same_passes,
    both_passes,
    codes,
    count_products,
    fake_linear,
    integers,
    layer_inputs,
    scales,
)
from octavo import graph
from octavo._tools.delayed_linear import use_delayed_linears


def product(a, b):
    return (a.float() * 2) @ b.float()


def near_miss(a, b):
    return (a.float() + 1) @ b.float()


def saved_by(function, inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*inputs)
    return saved


def test_both_passes_run_in_fp8_and_only_codes_are_saved(device):
    inputs = layer_inputs(3, M, device=device)
    rewritten = graph.rewrite(fake_linear, inputs, strict=True)
    assert [row.backward for row in rewritten.report] == [False, True, True]
    assert count_products(both_passes, rewritten, inputs) == (3, 0)
    assert_same_passes(both_passes(rewritten, inputs), both_passes(fake_linear, inputs))
    matrices = [x for x in saved_by(rewritten, inputs) if x.dim() > 1]
    assert [x.dtype for x in matrices] == [E4M3, E4M3]


def test_other_inputs_than_the_examples(device):
    rewritten = graph.rewrite(fake_linear, layer_inputs(M, device=device), strict=True)

    def assert_right(inputs):
        assert_same_passes(both_passes(rewritten, inputs), both_passes(fake_linear, inputs))

    assert_right(layer_inputs(16, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (17, 32, 250):
            assert_right(layer_inputs(tokens, device=device))
    x, weight, _ = layer_inputs(M, device=device)
    assert_right([x.detach().T.contiguous().T, weight])


def test_delayed_scaling_without_tokens_is_no_near_miss(device):
    model = torch.nn.Sequential(torch.nn.Linear(K, N)).to(device)
    use_delayed_linears(model)
    x = torch.empty(0, K, device=device, requires_grad=True)
    graph.rewrite(model, (x,), strict=True)(x).sum().backward()
    assert_equal(model[0].weight.grad, torch.zeros(N, K))


def test_sizes_that_are_computed_from_the_token_count(device):
    def function(x, weight, bias):
        y = fake_linear(x[:, 1:] * 1, weight, bias)
        return y.view(-1, N)[: y.shape[0] * y.shape[1] - 1]

    examples = layer_inputs(3, M, device=device)
    torch._dynamo.mark_dynamic(examples[0], [0, 1])
    rewritten = graph.rewrite(function, examples, strict=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in [(3, M), (2, 9), (5, 34)]:
            inputs = layer_inputs(*shape, device=device)
            assert_same_passes(both_passes(rewritten, inputs), both_passes(function, inputs))


def test_a_module_keeps_its_parameters_and_is_not_run_on_the_examples():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(integers(N, K))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, *, factor=1):
            self.calls += 1
            return fake_linear(x, self.weight) * (factor if self.training else -1)

    layer, x = Layer(), integers(M, K)
    rewritten = graph.rewrite(layer, (x,), strict=True)
    assert layer.calls == 0
    rewritten(x).sum().backward()
    assert layer.calls == 1
    assert_equal(layer.weight.grad, x.sum(0).expand(N, K))
    layer.weight.data += 1
    assert_equal(rewritten(x, factor=2), layer(x, factor=2))
    layer.eval()
    assert_equal(rewritten(x), layer(x))


def test_a_scale_that_the_function_updates_in_place(device):
    def function(x, weight, scale):
        y = graph.fake_quantize(x, scale) @ graph.fake_quantize(weight, scale / 2).T
        y = graph.fake_quantize_gradient(y, scale)
        scale.mul_(2**16)
        return y

    x, weight, _ = layer_inputs(M, device=device)
    ours, theirs = (torch.tensor(0.25, device=device) for _ in range(2))
    rewritten = graph.rewrite(function, (x, weight, ours), strict=True)
    actual = both_passes(rewritten, (x, weight, ours))
    assert_same_passes(actual, both_passes(function, (x, weight, theirs)))
    assert ours == 2**14


def test_results_share_memory_as_they_did():
    def function(a, b, bias):
        y = product(a, b)
        return y, y[1:].T, y.clone(), product(a, b), bias.clone() + y, bias.clone()

    inputs = codes(M, K), codes(K, N), integers(N)
    y, view, *others = graph.rewrite(function, inputs, strict=True)(*inputs)
    assert view.data_ptr() == y[1:].data_ptr()
    addresses = [x.untyped_storage().data_ptr() for x in (y, *others, *inputs)]
    assert len(set(addresses)) == len(addresses)


def test_a_checkpointed_block_is_not_recomputed_for_the_next():
    def block(x, up, down):
        return x + fake_linear(fake_linear(x, up), down)

    def function(x, *weights):
        for up, down in (weights[:2], weights[2:]):
            x = checkpoint(block, x, up, down, use_reentrant=False)
        return x

    inputs = [integers(*shape).requires_grad_() for shape in [(2, M, K), *[(N, K), (K, N)] * 2]]
    rewritten = graph.rewrite(function, inputs, strict=True)
    # A block's second product is needed only for the next block's input, which is saved.
    assert count_products(both_passes, rewritten, inputs) == (4 * 3 + 2, 0)
    assert_same_passes(both_passes(rewritten, inputs), both_passes(function, inputs))


def test_the_branches_of_a_condition():
    def function(a, b, flag):
        return torch.cond(flag, product, lambda a, b: -product(a, b), (a, b))

    inputs = codes(M, K), codes(K, N), torch.tensor(False)
    rewritten = graph.rewrite(function, inputs)
    assert [row.rewritten for row in rewritten.report] == [True, True]
    assert_equal(rewritten(*inputs), -product(*inputs[:2]))


class Block(torch.nn.Module):
    """Of a transformer. With a scale of 2^-5, the plain block multiplies the very same numbers."""

    def __init__(self, width=32):
        super().__init__()
        shapes = [(width, 3 * width), (width, width), (width, 2 * width), (2 * width, width)]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(*shape) for shape in shapes)

    def forward(self, x, rounds=True):
        def linear(layer, x):
            return fake_linear(x, layer.weight, layer.bias, 2.0**-5) if rounds else layer(x)

        def norm(x):
            return functional.layer_norm(x, x.shape[-1:])

        attend, project, up, down = self.layers
        q, k, v = linear(attend, norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT / 4).softmax(-1) @ v
        x = x + linear(project, mixed.transpose(1, 2).flatten(2))
        return x + linear(down, functional.gelu(linear(up, norm(x))))


def test_a_transformer_has_all_three_products_of_each_linear_layer_rewritten(device):
    block = Block().to(device)
    x = torch.randn(3, 11, 32, device=device, requires_grad=True)
    rewritten = graph.rewrite(block, (x,), strict=True)
    linear = [row for row in rewritten.report if row.operator != "bmm"]
    assert [row.rewritten for row in linear] == [True] * 4 * 3
    assert not any(row.has_fp8_operand for row in rewritten.report if row.operator == "bmm")
    assert [row.fusions for row in linear[:4]] == [("bias",), ("bias", "residual")] * 2

    def results(function, **options):
        return both_passes(lambda x, *_: function(x, **options), [x, *block.parameters()])

    all_three = results(rewritten), results(block), results(block, rounds=False)
    for ours, plain, unrounded in zip(*all_three, strict=True):
        # Tensor cores tip a few values into the next code, and each later cast spreads that. At
        # worst the two round independently, and are then sqrt(2) times FP8's own error apart.
        drift = 2 * (plain - unrounded).norm() if device == "cuda" else 0
        assert (ours - plain).norm() <= drift + 1e-5 * plain.norm()


def test_the_report_says_which_product_is_which():
    def function(a, b, weight, bias):
        hidden = torch.addmm(bias, a.float() * scales, b.float()).relu()
        return hidden @ weight

    scales = torch.ones(M, 1)
    inputs = codes(M, K), codes(K, N), integers(N, 5).requires_grad_(), integers(N)
    report = graph.rewrite(function, inputs, strict=True).report
    line = inspect.getsourcelines(function)[1] + 1
    assert [row.source for row in report] == [f"{__file__}:{line + more}" for more in (0, 1, 1)]
    assert [row.reason == "" for row in report] == [True, False, False]
    cells = [re.split("  +", text) for text in str(report).splitlines()]
    here = "test_graph_rewrite.py"
    assert cells == [
        ["pass", "product", "source", "rewritten"],
        ["forward", "addmm [17, 40] x [40, 24]", f"{here}:{line}", "yes, with bias, relu"],
        ["forward", "mm [17, 24] x [24, 5]", f"{here}:{line + 1}", f"no: {report[1].reason}"],
        ["backward", "mm [24, 17] x [17, 5]", f"{here}:{line + 1}", f"no: {report[2].reason}"],
        [""],
        ["Products rewritten: 1 of 3."],
    ]


def test_the_products_of_a_custom_backward_pass_are_reported_as_backward():
    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return product(x.to(E4M3), weight)

        @staticmethod
        def backward(ctx, gradient):
            return product(gradient.to(E4M3), ctx.saved_tensors[0].T), None

    inputs = integers(M, K).requires_grad_(), codes(K, N)
    rewritten = graph.rewrite(Layer.apply, inputs, strict=True)
    assert [row.backward for row in rewritten.report] == [False, True]
    assert_same_passes(both_passes(rewritten, inputs), both_passes(Layer.apply, inputs))


def test_a_function_without_products():
    rewritten = graph.rewrite(torch.neg, torch.ones(3))
    assert str(rewritten.report) == "No products."
    assert_equal(rewritten(torch.ones(3)), -torch.ones(3))


def test_rewriting_again_changes_nothing():
    inputs = codes(M, K), codes(K, N)
    once = graph.rewrite(product, inputs)
    twice = graph.rewrite(once, inputs)
    assert twice.report == once.report
    assert_equal(twice(*inputs), once(*inputs))


def test_strict_refuses_a_near_miss():
    message = "graph.rewrite can't run a product with FP8 operands in FP8"
    with pytest.raises(ValueError, match=pattern(message)) as error:
        graph.rewrite(near_miss, (codes(M, K), codes(K, N)), strict=True)
    assert "mm [17, 40] x [40, 24]" in str(error.value)


def test_a_near_miss_that_only_later_inputs_bring_is_not_silent():
    def function(a, b, scale):
        return (a.float() * scale) @ b.float()

    a, b, along_sum = codes(M, K), codes(K, N), scales(K)
    with pytest.warns(UserWarning, match="can't run a product"):
        result = graph.rewrite(function, (a, b, scales()))(a, b, along_sum)
    assert_equal(result, function(a, b, along_sum))
    with pytest.raises(ValueError, match="can't run a product"):
        graph.rewrite(function, (a, b, scales()), strict=True)(a, b, along_sum)


def test_a_size_that_depends_on_data_is_a_reason():
    def function(a, b, rows):
        return (a.float()[rows.nonzero()[:, 0]] * 2) @ b.float(), product(a, b)

    inputs = codes(M, K), codes(K, N), integers(M)
    rewritten = graph.rewrite(function, inputs)
    assert "depends on data" in rewritten.report[0].reason
    assert rewritten.report[1].rewritten
    assert_same_passes(rewritten(*inputs), function(*inputs))


def test_bad_arguments():
    with pytest.raises(TypeError, match=pattern("graph.rewrite: function is a str")):
        graph.rewrite("product", ())
    with pytest.raises(TypeError, match=pattern("graph.rewrite: example_inputs is a dict")):
        graph.rewrite(product, {"a": codes(M, K)})
    with pytest.raises(ValueError, match=pattern("graph.rewrite: function can't be traced as one")):
        graph.rewrite(lambda x: x if x.sum() > 0 else -x, (integers(M),))
