"""`routed` around experts in plain PyTorch, where only its own arithmetic can be wrong."""

import torch

from blocks import assert_close, both_passes
from expert_passes import assert_zero, placed
from octavo._layers.moe import routed
from passes import assert_same_results
from samples import each
from views import VIEWS

EXPERTS = 5


def choices(tokens, per_token, dtype=torch.float32):
    return {
        "x": torch.randn(tokens, 24, dtype=dtype),
        "weights": torch.rand(tokens, per_token, dtype=dtype),
        "indices": torch.randint(-1, EXPERTS + 1, (tokens, per_token)),
    }


def own_function(rows, experts):
    """A narrower row. That of an expert that doesn't exist is NaN, and so is its gradient."""
    factors = (experts + 1.0).masked_fill(experts >= EXPERTS, torch.nan).to(rows.dtype)
    return (rows[:, :7] * factors[:, None]).sin()


def by_routing(tensors):
    def experts(rows, offsets):
        numbers = torch.arange(len(rows), device=rows.device)
        return own_function(rows, (numbers[:, None] >= offsets).sum(1))

    return (routed(tensors["x"], tensors["indices"], tensors["weights"], EXPERTS, experts),)


def by_masks(tensors):
    x, y = tensors["x"], 0
    for expert in range(EXPERTS):
        weights = (tensors["weights"] * (tensors["indices"] == expert)).sum(1, keepdim=True)
        y = y + weights * own_function(x, torch.full((len(x),), expert))
    return (y,)


@each("tokens, per_token", [(0, 2), (3, 0), (1, 1), (200, 4)])
def test_both_passes(device, tokens, per_token):
    tensors = choices(tokens, per_token)
    wide = tensors | {name: tensors[name].double() for name in ("x", "weights")}
    expected = both_passes(by_masks, placed(wide, "cpu"))
    absent = (tensors["indices"] < 0) | (tensors["indices"] >= EXPERTS)
    tensors["weights"][absent] = torch.nan
    results = both_passes(by_routing, placed(tensors, device))
    assert_close(results, expected, decibels=90)
    assert_zero(results["weights"].cpu()[absent])


def test_rows_are_sorted_by_expert_and_then_by_token(device):
    seen = []
    x = torch.arange(3.0, device=device)[:, None]
    indices = torch.tensor([[2, 0], [9, 2], [0, 0]], device=device)
    routed(x, indices, x.expand(3, 2), 4, lambda *given: seen.extend(given) or given[0])
    assert [tensor.flatten().tolist() for tensor in seen] == [[0, 2, 2, 0, 1, 1], [3, 3, 5, 5]]


def test_it_repeats_its_bits(device):
    tensors = placed(choices(3000, 8, torch.bfloat16), device)
    first = both_passes(by_routing, tensors)
    for _ in range(10):
        assert_same_results(both_passes(by_routing, tensors), first)


@each("view", VIEWS)
@each("per_token", [1, 9])
def test_views_give_the_same_bits(device, per_token, view):
    tensors = placed(choices(70, per_token), device)
    gradient = torch.randn(70, 7, device=device)

    def results(place):
        leaves = {name: place(tensors[name].detach()).requires_grad_() for name in ("x", "weights")}
        (y,) = by_routing(leaves | {"indices": place(tensors["indices"])})
        gradients = torch.autograd.grad(y, list(leaves.values()), place(gradient))
        return {"y": y} | dict(zip(leaves, gradients, strict=True))

    assert_same_results(results(view), results(torch.clone))
