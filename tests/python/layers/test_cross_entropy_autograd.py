"""linear_cross_entropy among the rest of PyTorch: what it saves, autocast, compiling, graphs."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import octavo
from blocks import assert_close, only, saved_by
from checks import assert_same_bits
from heads import exact_head, head_tensors, plain_loss, run_head
from passes import OperatorLog, assert_same_results
from samples import each

REDUCTIONS = ["mean", "none"]
GIB = 2**30


def loss_of(tensors, reduction="mean"):
    return octavo.linear_cross_entropy(**tensors, reduction=reduction)


@each("trained", [("x",), ("weight",), ("bias",), ("x", "weight", "bias")])
def test_a_reduced_loss_saves_only_the_gradients_that_are_needed(device, trained):
    tensors = head_tensors(50, 24, 140, device=device)
    inputs, others = saved_by(loss_of, only(tensors, *trained))
    assert not inputs
    assert [each.shape for each in others] == [*(tensors[name].shape for name in trained), ()]
    results, whole = run_head(only(tensors, *trained)), run_head(tensors)
    assert_same_results(results, {name: whole[name] for name in ("loss", *trained)})


def test_the_tokens_losses_save_only_their_arguments(device):
    tensors = head_tensors(50, 24, 140, device=device)
    assert saved_by(loss_of, tensors, "none") == (set(tensors), [])


def test_without_gradients_only_the_loss_is_computed(device):
    tensors = head_tensors(50, 24, 140, device=device)
    with torch.no_grad(), OperatorLog() as log:
        loss = loss_of(tensors)
    ((_, *of_sum, _),) = log.outputs[torch.ops.octavo.linear_cross_entropy_forward.default]
    assert of_sum == [None] * 3
    assert_same_bits(loss, run_head(tensors)["loss"])


@each("reduction", REDUCTIONS)
def test_a_retained_graph_gives_the_same_gradients_again(device, reduction):
    tensors = head_tensors(50, 24, 140, device=device)
    loss, leaves = loss_of(tensors, reduction).sum() * 3, [tensors["x"], tensors["weight"]]
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    assert_same_results(dict(enumerate(second)), dict(enumerate(first)))


@each("dtype", [torch.bfloat16, torch.float16])
def test_autocast_decides_the_logits_dtype(device, dtype):
    narrow = head_tensors(50, 24, 140, dtype, device)
    wide = {
        name: t if name == "target" else t.detach().float().requires_grad_()
        for name, t in narrow.items()
    }
    results = run_head(wide, torch.autocast(device, dtype)(octavo.linear_cross_entropy))
    assert {result.dtype for result in results.values()} == {torch.float32}
    assert_same_bits(results["loss"], run_head(narrow)["loss"])
    assert_close(results, exact_head(wide), 27)


def test_a_tied_weight_gets_both_its_gradients(device):
    tensors = head_tensors(50, 24, 140, device=device)
    tokens = torch.randint(140, (50,))

    def tied(function, x, weight, **others):
        return function(x + weight[tokens], weight, **others)

    wide = {name: t.cpu() if name == "target" else t.cpu().double() for name, t in tensors.items()}
    results = run_head(tensors, partial(tied, octavo.linear_cross_entropy))
    assert_close(results, run_head(wide, partial(tied, plain_loss)), 27)


@each("reduction", REDUCTIONS)
@each("is_reentrant", [False, True])
def test_it_can_be_checkpointed(device, is_reentrant, reduction):
    tensors = head_tensors(50, 24, 140, device=device)
    arguments = [tensors[name] for name in ("x", "weight", "target", "bias")]
    function = partial(octavo.linear_cross_entropy, reduction=reduction)
    (wanted,) = torch.autograd.grad(function(*arguments).sum(), tensors["weight"])
    checkpoint(function, *arguments, use_reentrant=is_reentrant).sum().backward()
    assert_same_bits(tensors["weight"].grad, wanted)


@each("reduction", REDUCTIONS)
def test_it_compiles_once_for_any_count_of_tokens(device, reduction):
    function = partial(octavo.linear_cross_entropy, reduction=reduction, softcap=4.0)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, tokens in enumerate((16, 17, 33, 250)):
        tensors = head_tensors(tokens, 24, 140, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = run_head(tensors, compiled)
        assert_same_results(results, run_head(tensors, function))
    # Here dW is summed in float32, which takes another graph.
    tensors = head_tensors(4000, 24, 140, device=device)
    assert_same_results(run_head(tensors, compiled), run_head(tensors, function))


def test_compiled_it_finds_no_gradient_that_isnt_needed():
    tensors = only(head_tensors(50, 24, 140), "x")
    torch.compiler.reset()
    compiled = torch.compile(loss_of, fullgraph=True, backend="eager")
    _, saved = saved_by(compiled, tensors)
    assert [each.shape for each in saved] == [(50, 24), ()]


@each("trained, products", [(("x", "weight"), 3), (("x",), 2), (("weight",), 2)])
def test_its_products_are_counted(trained, products):
    with FlopCounterMode(display=False) as counter:
        loss_of(only(head_tensors(50, 24, 140), *trained)).backward()
    assert counter.get_total_flops() == products * 2 * 50 * 24 * 140


@pytest.mark.gpu
@each("reduction", REDUCTIONS)
def test_a_captured_step_follows_new_data_and_weights(reduction):
    tensors = head_tensors(4000, 24, 1003, device="cuda")

    def step():
        loss = loss_of(tensors, reduction)
        dx, dw = torch.autograd.grad(loss.sum(), [tensors["x"], tensors["weight"]])
        return {"loss": loss.detach(), "x": dx, "weight": dw}

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for name, fresh in head_tensors(4000, 24, 1003, device="cuda").items():
        tensors[name].data.copy_(fresh)
    graph.replay()
    assert_same_results(captured, step())


@pytest.mark.gpu
@each("tokens", [8192, 81920])
def test_a_large_head_needs_at_most_three_gib_beyond_its_gradients(tokens):
    options = {"device": "cuda", "dtype": torch.bfloat16}
    x = torch.randn(tokens, 4096, **options).requires_grad_()
    weight = torch.randn(128256, 4096, **options).div_(64).requires_grad_()
    target = torch.randint(128256, (tokens,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    octavo.linear_cross_entropy(x, weight, target, reduction="sum").backward()
    assert torch.cuda.max_memory_allocated() - before - x.nbytes - weight.nbytes <= 3 * GIB

    last = x[-256:].detach().requires_grad_()
    plain_loss(last, weight.detach(), target[-256:], reduction="sum").backward()
    assert_close({"x": x.grad[-256:]}, {"x": last.grad}, 27)
