"""The host never learns how tokens are routed, so a graph follows other routing."""

import pytest
import torch

from expert_passes import (
    RECIPES,
    TRAINED,
    block,
    block_tensors,
    grouped_inputs,
    grouped_layer,
    placed,
)
from passes import assert_same_results, run_function
from samples import each

pytestmark = pytest.mark.gpu

TOKENS = 2100


def choices(experts, skew, *shape):
    """Some are of an expert that doesn't exist."""
    return (torch.rand(TOKENS, *shape).pow(skew) * (experts + 1)).long()


def grouped_step(recipe, experts, skew=1):
    """A function that runs both passes, and the tensors that it reads."""
    inputs = grouped_inputs([0] * experts, 264, 136, rest=TOKENS).to("cuda")
    offsets = choices(experts, skew).bincount(minlength=experts)[:experts].cumsum(0).cuda()
    layer = grouped_layer(offsets, recipe)
    return lambda: run_function(layer, inputs)._asdict(), [*inputs, offsets]


def fused_step(recipe, experts, skew=1, widths=(264, 136)):
    tensors = block_tensors(TOKENS, *widths, experts) | {"indices": choices(experts, skew, 2)}
    tensors = placed(tensors, "cuda", trained=[])

    def step():
        leaves = placed(tensors, "cuda")
        (y,) = block(leaves, recipe)
        gradients = torch.autograd.grad(y, [leaves[name] for name in TRAINED], tensors["x"])
        return {"y": y.detach(), **dict(zip(TRAINED, gradients, strict=True))}

    return step, list(tensors.values())


def composed_step(recipe, experts, skew=1):
    return fused_step(recipe, experts, skew, widths=(131, 67))


STEPS = [grouped_step, fused_step, composed_step]


@each("make_step", STEPS)
@each("recipe", RECIPES)
def test_a_graph_replayed_with_other_routing(recipe, make_step):
    step, static = make_step(recipe, 8)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for skew in (30, 0.05, 1):
        uncaptured, fresh = make_step(recipe, 8, skew)
        for tensor, source in zip(static, fresh, strict=True):
            tensor.copy_(source)
        graph.replay()
        assert_same_results(results, uncaptured())


@each("make_step", STEPS)
@each("recipe", RECIPES)
def test_the_host_never_waits(recipe, make_step):
    step, _ = make_step(recipe, 8)
    expected = step()
    # PyTorch sees only its own waits. One in the core would fail the capture of a graph.
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_results(results, expected)


def launches(step):
    step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    on_gpu = torch.autograd.DeviceType.CUDA
    return [event.name for event in profile.events() if event.device_type == on_gpu]


@each("make_step", [grouped_step, fused_step])
@each("recipe", RECIPES)
def test_more_experts_take_no_more_launches(recipe, make_step):
    few, many = (launches(make_step(recipe, experts)[0]) for experts in (2, 256))
    assert len(few) == len(many) > 0, f"2 experts launch {few}, and 256 launch {many}"
