"""What the rewriter makes of the FX graph itself."""

import math

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from checks import assert_within
from emulation import E4M3, E5M2
from graphs import K, M, N, codes, integers, scales
from octavo.graph import _lowering
from octavo.graph._rewriter import rewrite_products


def busy(a, b, scale, other):
    """Each operation of the IR, where no product takes it over."""
    x = (a.float() * scale).relu().clamp(-3, 5)[1::2].T.contiguous().T
    x = (x.bfloat16() / scale).float().masked_fill(x.isinf(), math.nan)
    y = x.to(E4M3).float() @ b.float()
    z = y.sin() + y
    z = functional.gelu(z) + functional.silu(z) + functional.gelu(z, approximate="tanh")
    stack = torch.bmm(z.expand(2, -1, -1), other.expand(2, -1, -1))
    return stack.flatten() / z.abs().max(), (z @ other).T.clone() + y[0, 0]


def traced():
    inputs = codes(M, K), codes(K, N), scales(), integers(N, 3)
    return make_fx(busy, tracing_mode="fake")(*inputs), inputs


def assert_right(module, inputs):
    """The values, and the fake ones that PyTorch's compiler goes by."""

    class Checked(torch.fx.Interpreter):
        def run_node(self, node):
            real, fake = super().run_node(node), node.meta.get("val")
            if isinstance(real, torch.Tensor):
                assert (real.dtype, real.shape) == (fake.dtype, fake.shape), node
                assert real.stride() == fake.stride(), node
            return real

    for ours, theirs in zip(Checked(module).run(*inputs), busy(*inputs), strict=True):
        assert ours.stride() == theirs.stride()
        assert_within(ours, theirs.double(), 1e-6 * theirs.abs().max())


def test_what_the_passes_leave_alone_stays_as_it_was():
    module, inputs = traced()
    before = list(module.graph.nodes)
    cast = next(node for node in before if node.kwargs.get("dtype") == E4M3)
    upstream = before[: before.index(cast) + 1]
    sine = next(node for node in before if node.target is torch.ops.aten.sin.default)
    assert [row.rewritten for row in rewrite_products(module.graph)] == [True, False, False]
    after = list(module.graph.nodes)
    assert [node for node in after if node in {*upstream, sine}] == [*upstream, sine]
    assert_right(module, inputs)


def test_each_operation_can_be_written_anew(monkeypatch):
    monkeypatch.setattr(_lowering.Lowering, "_matches", lambda *_: False)
    module, inputs = traced()
    before = set(module.graph.nodes)
    rewrite_products(module.graph)
    kept = [node.name for node in module.graph.nodes if node in before and node.args]
    assert kept == ["sin", "output"]
    assert_right(module, inputs)


def test_a_graph_without_an_fp8_product_is_not_touched():
    def function(a, b):
        return (a.to(E5M2).float() * 1).T.T @ b.to(E5M2).float()

    module = make_fx(function, tracing_mode="fake")(integers(M, K), integers(K, N))
    before = str(module.graph)
    assert [row.rewritten for row in rewrite_products(module.graph)] == [False]
    assert str(module.graph) == before


def test_each_product_gets_its_operands_on_its_own_device():
    def function(scale, *operands):
        return [(a.float() * scale * 0.5) @ a.float().T for a in operands]

    places = ["cuda:0", "cpu", "meta"]
    with FakeTensorMode():
        inputs = [torch.empty(M, K, dtype=E4M3, device=place) for place in places]
        module = make_fx(function)(torch.empty(()), *inputs)
    rows = rewrite_products(module.graph)
    assert [row.rewritten for row in rows] == [True, True, False]
    assert "runs on meta" in rows[2].reason
    products = module.graph.find_nodes(op="call_function", target=torch.ops.octavo.matmul.default)
    devices = [{str(each.meta["val"].device) for each in node.all_input_nodes} for node in products]
    assert devices == [{"cuda:0"}, {"cpu"}]
