"""Code that almost is a known block gives the plain code's values."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import emulation
import octavo
from samples import each

WIDTH, HEAD = 32, 16


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return 2 * x

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


def scaled_through_a_view(x, _):
    x[..., :4].mul_(-3)
    return x


def assigned_to(x, _):
    x[:, 0] = 1
    return x


def read_twice(x, block):
    block.extra.append(x)
    return x


def read_without_gradient(x, block):
    with torch.no_grad():
        block.extra.append(x * 1)
    return x


def branched(x, block):
    return -x if block.calls > 1 else x


#: Each takes a value in the middle of a block, and the block.
DETOURS = {
    "none": lambda x, _: x,
    "scale": lambda x, _: x * 1.5,
    "shift": lambda x, _: x + 0.5,
    "clamp": lambda x, _: x.clamp(-0.5, 0.5),
    "flip": lambda x, _: x.flip(-1),
    "earlier token": lambda x, _: torch.cat([x[:, :1], x[:, :-1]], 1),
    "detach": lambda x, _: x.detach() + 0 * x,
    "dropout": lambda x, _: functional.dropout(x, 0.5),
    "in place": lambda x, _: x.mul_(-2),
    "in place by option": lambda x, _: functional.hardtanh(x, inplace=True),
    "in place through a view": scaled_through_a_view,
    "assignment": assigned_to,
    "second reader": read_twice,
    "reader without gradient": read_without_gradient,
    "later branch": branched,
    "custom function": lambda x, _: Doubled.apply(x),
    "checkpoint": lambda x, _: checkpoint(torch.sin, x, use_reentrant=False),
    "value": lambda x, _: x if x.abs().max().item() > 0 else None,
}
PLACES = ("norm", "q", "heads", "rotated", "attended", "branch", "sum", "gate", "up", "product")


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.formula = nn.Parameter(torch.randn(WIDTH)), formula

    def forward(self, x):
        if self.formula == "epsilon outside":
            return x / (x.square().mean(-1, keepdim=True).sqrt() + 0.5) * self.weight
        if self.formula == "over tokens":
            return x * torch.rsqrt(x.square().mean(-2, keepdim=True) + 0.5) * self.weight
        if self.formula == "unbiased":
            centered = x - x.mean(-1, keepdim=True)
            return centered / (x.var(-1, keepdim=True) + 0.5).sqrt() * self.weight
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 0.5)
        return y * (2 + self.weight) if self.formula == "offset" else y * self.weight


NORMS = ("usual", "epsilon outside", "over tokens", "unbiased", "offset")
GATES = {
    "usual": lambda gate, up: functional.silu(gate) * up,
    "spelled out": lambda gate, up: up * gate * torch.sigmoid(gate),
    "quick": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * up,
    "sum": lambda gate, up: functional.silu(gate) + up,
    "offset": lambda gate, up: functional.silu(gate) * (up + 1),
    "twice": lambda gate, up: functional.silu(gate) * functional.silu(up),
}
ROTATIONS = {
    "usual": lambda a, b: (-b, a),
    "backwards": lambda a, b: (b, -a),
    "no sign": lambda a, b: (b, a),
    "no swap": lambda a, b: (-a, b),
}


class Block(nn.Module):
    def __init__(self, detours, norm="usual", gate="usual", rotation="usual"):
        super().__init__()
        self.detours, self.gate, self.rotation, self.calls = detours, gate, rotation, 0
        self.first, self.second = Norm(norm), Norm(norm)
        self.q, self.k, self.v, self.o, self.w1, self.w2, self.w3 = (
            nn.Linear(WIDTH, WIDTH) for _ in range(7)
        )

    def at(self, place, x):
        return DETOURS[self.detours.get(place, "none")](x, self)

    def rotate(self, x, cos, sin):
        return x * cos + torch.cat(ROTATIONS[self.rotation](*x.chunk(2, -1)), -1) * sin

    def forward(self, x, cos, sin):
        self.calls, self.extra = self.calls + 1, []
        h = self.at("norm", self.first(x))
        q, k, v = self.at("q", self.q(h)), self.k(h), self.v(h)
        q, k, v = (each.view(2, 7, -1, HEAD).transpose(1, 2) for each in (q, k, v))
        q, k = self.rotate(self.at("heads", q), cos, sin), self.rotate(k, cos, sin)
        y = functional.scaled_dot_product_attention(self.at("rotated", q), k, v)
        y = self.at("attended", y.transpose(1, 2).reshape(x.shape).clone())
        x = self.at("sum", x + self.at("branch", self.o(y)))
        h = self.second(x)
        product = GATES[self.gate](self.at("gate", self.w1(h)), self.at("up", self.w3(h)))
        return x + self.w2(self.at("product", product)), *self.extra


def results(block, device):
    """Of a second call, with the gradients of all its outputs."""
    torch.manual_seed(1)
    x = torch.randn(2, 7, WIDTH, device=device, requires_grad=True)
    cos, sin = torch.randn(2, 7, HEAD, device=device)
    block(x, cos, sin)
    ys = block(x, cos, sin)
    sum((y * torch.randn(y.shape, device=device)).sum() for y in ys).backward()
    gradients = [each.grad for each in (x, block.first.weight, block.q.weight, block.w1.weight)]
    return [y.detach() for y in ys] + gradients, [y.requires_grad for y in ys]


def assert_right(plain, device):
    """In float32 a fused block casts the same values as unfused layers do, but for the last bit."""
    unfused = octavo.convert(copy.deepcopy(plain), force=True, fuse=False)
    expected, expected_flags = results(unfused, device)
    found, flags = results(octavo.convert(plain, force=True), device)
    assert flags == expected_flags
    for ours, theirs in zip(found, expected, strict=True):
        assert (type(ours), ours.dtype, ours.shape) == (torch.Tensor, theirs.dtype, theirs.shape)
        assert torch.equal(ours, theirs) or emulation.signal_to_noise(ours, theirs.double()) > 22


@each("detour", DETOURS)
def test_a_detour_at_each_place(device, detour):
    for place in PLACES:
        assert_right(Block({place: detour}).to(device), device)


@settings(max_examples=60)
@given(
    detours=st.dictionaries(st.sampled_from(PLACES), st.sampled_from([*DETOURS]), max_size=4),
    norm=st.sampled_from(NORMS),
    gate=st.sampled_from([*GATES]),
    rotation=st.sampled_from([*ROTATIONS]),
)
def test_any_mix_of_detours_and_formulas(device, detours, norm, gate, rotation):
    torch.manual_seed(0)
    assert_right(Block(detours, norm, gate, rotation).to(device), device)


@each(
    ("options", "layer", "fusion", "is_fused"),
    [
        ({}, "q", "rotary", True),
        ({}, "q", "norm", True),
        ({"gate": "spelled out"}, "w2", "silu", True),
        *(({"norm": norm}, "q", "norm", False) for norm in NORMS[1:]),
        *(({"gate": gate}, "w2", "silu", False) for gate in [*GATES][2:]),
        *(({"rotation": each}, "q", "rotary", False) for each in [*ROTATIONS][1:]),
    ],
)
def test_only_the_known_formula_is_fused(options, layer, fusion, is_fused):
    block = octavo.convert(Block({}, **options), force=True)
    rows = octavo.report(block, (torch.randn(2, 7, WIDTH), *torch.randn(2, 7, HEAD)))
    assert (fusion in next(row.fusions for row in rows if row.name == layer)) == is_fused


def test_a_compiled_function_inside_a_block_gets_ordinary_tensors(monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager", fullgraph=True)
    monkeypatch.setitem(DETOURS, "compiled", lambda x, _: compiled(x))
    assert_right(Block({"rotated": "compiled", "gate": "compiled"}), "cpu")


def test_a_long_chain_of_layers_is_computed_as_it_goes():
    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            for _ in range(600):
                x = self.layer(x)
            return x

    plain, x = Loop(), torch.randn(3, WIDTH)
    unfused = octavo.convert(copy.deepcopy(plain), force=True, fuse=False)
    assert torch.equal(octavo.convert(plain, force=True)(x), unfused(x))


def test_an_error_in_a_block_leaves_the_next_call_right():
    block = octavo.convert(Block({}), force=True)
    with pytest.raises(RuntimeError, match="size"):
        block(torch.randn(2, 7, WIDTH), *torch.randn(2, 5, HEAD))
    assert_right(octavo.revert(block), "cpu")
