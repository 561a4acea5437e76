"""`torch.compile(backend="octavo")`. Inductor is slow on a CPU, so few graphs here need kernels."""

import re
import warnings

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

from checks import assert_equal, assert_within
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
from octavo._ops import dense_product


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def product(a, b, scale):
    return (a.float() * scale) @ (b.float() * scale)


def test_training_compiles_once_and_the_kernel_gets_its_layouts(device, monkeypatch):
    strides, copies = [], []

    def note(host, a, a_scale, a_granularity, b, *others, matmul=dense_product._core.matmul):
        strides.extend([a.stride(), b.mT.stride()])
        matmul(host, a, a_scale, a_granularity, b, *others)

    def note_copy(host, source, out, copy=dense_product._core.copy_codes):
        copies.append(source.untyped_storage())
        copy(host, source, out)

    monkeypatch.setattr(dense_product._core, "matmul", note)
    monkeypatch.setattr(dense_product._core, "copy_codes", note_copy)
    compiled = torch.compile(
        fake_linear, backend="octavo", fullgraph=True, options={"strict": True}
    )
    for stance, counts in [("default", [17]), ("fail_on_recompile", [16, 33, 250])]:
        for tokens in counts:
            inputs = layer_inputs(tokens, device=device)
            torch._dynamo.mark_dynamic(inputs[0], 0)
            with torch.compiler.set_stance(stance):
                actual = both_passes(compiled, inputs)
            assert_same_passes(actual, both_passes(fake_linear, inputs))
    assert len(strides) == 4 * 3 * 2
    assert {(row % 16, column) for row, column in strides} == {(0, 1)}
    # The codes of x, of the weight and of the gradient are each stored once, and read both ways.
    assert len({storage.data_ptr() for storage in copies}) == 4 * 3


def test_inference_with_fused_and_unfused_operations(device):
    def function(a, b, bias):
        y = functional.gelu(torch.addmm(bias, a.float() * 0.25, b.float()))
        return functional.silu(y).clamp(max=3).masked_fill(y > 8.1, 0) + functional.gelu(bias)

    inputs = [x.to(device) for x in (codes(M, K), codes(K, N), integers(N))]
    compiled = torch.compile(function, backend="octavo", fullgraph=True)
    with torch.inference_mode():
        actual = compiled(*inputs)
        assert count_products(compiled, *inputs) == (1, 0)
    assert_within(actual, function(*inputs).double(), 1e-4)


def test_a_cast_and_its_amax_share_one_read(device):
    def function(x, weight):
        return fake_linear(x, weight), x.abs().max()

    x, weight = integers(1024, 512).to(device), integers(N, 512).to(device)
    x[1000, 500] = -12
    spy = Spy()
    compiled = torch.compile(function, backend="octavo", options={"joint_custom_pre_pass": spy})
    (y, amax), (code,) = run_and_get_code(compiled, x, weight)
    assert_equal(y, fake_linear(x, weight))
    assert amax == 12
    assert torch.ops.aten.amax.default in spy.targets
    if device == "cuda":
        assert len(re.findall(r"\.run\(.*\barg0_1\b", code)) == 1


def test_the_caches_serve_each_backend_its_own():
    inputs = codes(M, K), codes(K, N), scales()
    for turn, backend in enumerate(["octavo", "inductor"] * 2):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(product, backend=backend)
        assert_equal(compiled(*inputs), product(*inputs))
        assert count_products(compiled, *inputs) == ((1, 0) if backend == "octavo" else (0, 1))
        assert turn < 2 or counters["aot_autograd"]["autograd_cache_hit"] == 1


def near_miss(a, b):
    return a.float() @ b


def test_a_near_miss_warns_once_at_every_compilation_and_strict_refuses_it():
    inputs = codes(M, K), integers(K, N)
    for _ in range(2):  # the second would come from a cache
        torch.compiler.reset()
        compiled = torch.compile(near_miss, backend="octavo")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compiled(*inputs)
            assert_equal(compiled(*inputs), near_miss(*inputs))
        (message,) = [text for each in caught if "octavo" in (text := str(each.message))]
        assert "can't run a product with FP8 operands in FP8" in message
        assert "mm [17, 40] x [40, 24]  test_graph_backend.py" in message
    with pytest.raises(BackendCompilerFailed, match="can't run a product"):
        torch.compile(near_miss, backend="octavo", options={"strict": True})(*inputs)


class Spy(CustomGraphPass):
    def __init__(self):
        self.seen = []

    def __call__(self, graph):
        self.targets = [node.target for node in graph.nodes]
        is_rewritten = torch.ops.octavo.matmul.default in self.targets
        self.seen.append((is_rewritten, torch._inductor.config.coordinate_descent_tuning))

    def uuid(self):
        return None


def test_modes_options_and_the_users_own_pass_reach_inductor():
    inputs, spy = (codes(M, K), codes(K, N), scales()), Spy()
    with torch._inductor.config.patch(joint_custom_pre_pass=spy):
        torch.compile(product, backend="octavo", mode="max-autotune-no-cudagraphs")(*inputs)
    options = {"joint_custom_pre_pass": spy, "strict": True}
    torch.compile(product, backend="octavo", options=options)(*inputs)
    assert spy.seen == [(True, True), (True, False)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strict": "no"}, "strict is 'no', but must be True or False"),
        ({"stritc": True}, "Unexpected optimization option stritc"),
        ({"use_joint_graph_passes": False}, "use_joint_graph_passes is off"),
    ],
    ids=["strict", "unknown", "no_joint_passes"],
)
def test_bad_options(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(torch.neg, backend="octavo", options=options)(torch.ones(3))


@pytest.mark.gpu
def test_cuda_graphs():
    compiled = torch.compile(fake_linear, backend="octavo", mode="reduce-overhead")
    for _ in range(4):  # warming up, recording and replaying
        inputs = layer_inputs(M, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_passes(both_passes(compiled, inputs), both_passes(fake_linear, inputs))
