"""What grouped_linear and the block of experts refuse, and how they say so."""

import pytest
import torch

from checks import pattern
from expert_passes import block, block_tensors
from octavo import grouped_linear
from samples import each

X, W, OFFSETS = torch.ones(4, 6), torch.ones(2, 5, 6), torch.tensor([1, 4])
BLOCK = block_tensors(3, 16, 8)


def grouped(**changes):
    return lambda: grouped_linear(**{"x": X, "weight": W, "offsets": OFFSETS} | changes)


def experts(recipe="rowwise", activation="silu", **changes):
    return lambda: block(BLOCK | changes, recipe, activation)


def second_derivative(y, x):
    torch.autograd.grad(y.sum(), x, create_graph=True)


TYPE_ERRORS = {
    "grouped_linear: x is torch.float64": grouped(x=X.double()),
    "grouped_linear: weight is a list, but must be a tensor": grouped(weight=list(W)),
    "grouped_linear: offsets is a list, but must be a tensor": grouped(offsets=[1, 4]),
    "grouped_linear: offsets is torch.float32, …int32 or torch.int64": grouped(offsets=X[0, :2]),
    "grouped_linear: bias is torch.int64": grouped(bias=OFFSETS),
    "experts: indices is torch.bfloat16, …int32": experts(indices=BLOCK["weights"]),
    "experts: weights is torch.int64": experts(weights=BLOCK["indices"]),
    "experts: down is a NoneType, but must be a tensor": experts(down=None),
}

VALUE_ERRORS = {
    "grouped_linear: recipe is 'tensorwise', …'blockwise' or 'backward'": grouped(
        recipe="tensorwise"
    ),
    "grouped_linear: x is [4, 6] and weight is [2, 6, 5], …weight.mT": grouped(weight=W.mT),
    "grouped_linear: x is [4, 6] and weight is [5, 6], …[groups, ": grouped(weight=W[0]),
    "grouped_linear: x is [1, 4, 6] …[rows, in_features]": grouped(x=X[None]),
    "grouped_linear: offsets has the shape [3], …[2]…no leading 0": grouped(
        offsets=torch.tensor([0, 1, 4])
    ),
    "grouped_linear: bias has the shape [5], but must be [2, 5]": grouped(bias=W[0, :, 0]),
    "grouped_linear: there are 0 experts, …1 to 4096": grouped(weight=W[:0], offsets=OFFSETS[:0]),
    "grouped_linear: there are 4097 experts, …1 to 4096; divide": grouped(
        weight=W[:1].expand(4097, 5, 6), offsets=OFFSETS[:1].expand(4097)
    ),
    "grouped_linear: offsets[1] is 2, but must be from 3 to 4": grouped(
        offsets=torch.tensor([3, 2])
    ),
    "grouped_linear: offsets[0] is -1, ": grouped(offsets=torch.tensor([-1, 2])),
    "grouped_linear: offsets[1] is 5, ": grouped(offsets=torch.tensor([1, 5])),
    "grouped_linear: offsets[1] is 4294967298, ": grouped(offsets=torch.tensor([1, 2**32 + 2])),
    "grouped_linear: …cpu and meta; move them": grouped(offsets=OFFSETS.to("meta")),
    "experts: recipe is 'tensorwise', …'blockwise' or 'backward'": experts("tensorwise"),
    "experts: activation is 'tanh', …'gelu_tanh'": experts(activation="tanh"),
    "experts: x is [3, 16], indices is [2, 2] and weights is [3, 2]": experts(
        indices=BLOCK["indices"][:2]
    ),
    "experts: …weights is [3, 1], …[tokens, experts_per_token]": experts(
        weights=BLOCK["weights"][:, :1]
    ),
    "experts: gate_up is [4, 16, 16] and down is [4, 8, 16], …": experts(down=BLOCK["down"].mT),
    "experts: gate_up is [4, 8, 16] …2 * hidden_features": experts(gate_up=BLOCK["down"].mT),
    "experts: x has 8 features, but the experts take 16": experts(x=BLOCK["x"][:, :8]),
    "experts: there are 4097 experts, …1 to 4096": experts(
        **{name: BLOCK[name][:1].expand(4097, -1, -1) for name in ("gate_up", "down")}
    ),
    "experts: …cpu and meta; move them": experts(indices=BLOCK["indices"].to("meta")),
}

LEAF = X.clone().requires_grad_()
RUNTIME_ERRORS = {
    "grouped_linear: …create_graph=True": lambda: second_derivative(grouped(x=LEAF)(), LEAF),
    "grouped_linear: …torch.func": lambda: torch.func.grad(lambda x: grouped(x=x)().sum())(X),
    "experts: …create_graph=True": lambda: second_derivative(experts()()[0], BLOCK["x"]),
}

KINDS = {TypeError: TYPE_ERRORS, ValueError: VALUE_ERRORS, RuntimeError: RUNTIME_ERRORS}


@each("kind, message", [(kind, message) for kind, cases in KINDS.items() for message in cases])
def test_errors(kind, message):
    with pytest.raises(kind, match=pattern(message)):
        KINDS[kind][message]()


@pytest.mark.gpu
def test_offsets_and_indices_left_on_the_host():
    with pytest.raises(ValueError, match=pattern("grouped_linear: …cpu…move them to one device")):
        grouped(x=X.cuda(), weight=W.cuda())()
    with pytest.raises(ValueError, match=pattern("experts: …cpu…move them to one device")):
        experts(**{name: t.cuda() for name, t in BLOCK.items() if name != "indices"})()
