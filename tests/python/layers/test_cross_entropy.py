"""linear_cross_entropy beside float64: its options, sizes, layouts and values."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import emulation
import octavo
from blocks import assert_close
from checks import assert_equal, assert_same_bits, pattern
from heads import IGNORED, assert_right_head, exact_head, head_tensors, loss_of_logits, run_head
from passes import assert_same_results
from samples import FLOAT_DTYPES, NOT_FINITE, each
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")

REDUCTIONS = ["mean", "sum", "none"]
OPTIONS = [
    {},
    {"label_smoothing": 0.1},
    {"label_smoothing": 1.0},
    {"logit_scale": 0.25},
    {"logit_scale": -1.5},
    {"softcap": 3.0},
    {"softcap": 1e6},
    {"softcap": 5.0, "logit_scale": 2.0, "label_smoothing": 0.2},
]
# With 16 features these make three chunks, of which the first two share a span.
MANY_TOKENS = 7000


def spoiled(tensors, name, index, value):
    changed = tensors[name].detach().clone()
    changed[index] = value
    return tensors | {name: changed.requires_grad_(tensors[name].requires_grad)}


@each("options", OPTIONS)
@each("reduction", REDUCTIONS)
def test_each_option_gives_what_pytorch_does(device, reduction, options):
    assert_right_head(head_tensors((3, 47), 72, 259, device=device), reduction=reduction, **options)


@each("sizes", [(1, 40, 300), (17, 131, 144), (129, 1, 136), (40, 24, 7), (33, 16, 50257)])
@each("dtype", FLOAT_DTYPES)
def test_any_sizes_and_dtypes(device, dtype, sizes):
    # The few sums of a tiny product scatter around their expected noise.
    assert_right_head(head_tensors(*sizes, dtype, device), decibels=25, reduction="sum")


@each("dtype", FLOAT_DTYPES)
@each("reduction", REDUCTIONS)
def test_many_tokens_go_in_chunks(device, reduction, dtype):
    assert_right_head(head_tensors(MANY_TOKENS, 16, 139, dtype, device), reduction=reduction)


@each("options", [{}, {"softcap": 6.0, "label_smoothing": 0.125, "logit_scale": 0.75}])
@each("tokens, vocabulary", [(150, 20011), (MANY_TOKENS, 139)])
def test_on_exact_logits_the_loss_is_float32s_and_the_products_are_rowwises(
    device, tokens, vocabulary, options
):
    """Small integers give logits that 16 bits hold, so nothing but the FP8 casts rounds."""
    x, weight = (torch.randint(-2, 3, (rows, 16)).float() / 2 for rows in (tokens, vocabulary))
    target = torch.randint(vocabulary, (tokens,))
    logits = (x @ weight.T).double().requires_grad_()
    wanted = loss_of_logits(logits, target, reduction="none", **options)
    (gradient,) = torch.autograd.grad(wanted.sum(), logits)

    leaves = [tensor.to(device).requires_grad_() for tensor in (x, weight)]
    losses = octavo.linear_cross_entropy(*leaves, target.to(device), reduction="none", **options)
    torch.testing.assert_close(losses.cpu().double(), wanted, rtol=2e-6, atol=1e-5)
    dx, dw = torch.autograd.grad(losses.sum(), leaves)
    # A probability that differs in its last bit may round to another code.
    rounded = gradient.bfloat16()
    of_x, of_weight = emulation.input_gradient_operands, emulation.weight_gradient_operands
    emulated = {
        "x": torch.matmul(*of_x(rounded, weight, "rowwise")),
        "weight": torch.matmul(*of_weight(rounded, x, "rowwise")),
    }
    assert_close({"x": dx, "weight": dw}, emulated, 50)


@each("reduction", REDUCTIONS)
@each("view", VIEWS)
def test_any_layout_gives_the_same_bits(device, view, reduction):
    tensors = head_tensors(37, 48, 139, device=device)
    moved = {name: view(tensors[name].detach()).requires_grad_() for name in ("x", "weight")}
    moved["bias"] = view(tensors["bias"].detach()[None])[0].requires_grad_()
    moved["target"] = tensors["target"].int().repeat_interleave(2)[::2]
    assert_same_results(
        run_head(moved, reduction=reduction), run_head(tensors, reduction=reduction)
    )


def test_shifted_tokens_need_no_copy_by_the_caller(device):
    tensors = head_tensors((3, 20), 24, 100, device=device)
    shifted = {
        "x": tensors["x"].detach()[:, :-1].requires_grad_(),
        "target": tensors["target"][:, 1:],
    }
    assert_right_head(tensors | shifted)


@each("reduction", REDUCTIONS)
@each("tokens", [0, 9])
def test_no_tokens_that_count_give_pytorchs_loss_and_zero_gradients(device, tokens, reduction):
    tensors = head_tensors(tokens, 24, 40, device=device)
    tensors["target"].fill_(IGNORED)
    results, exact = (
        run_head(tensors, reduction=reduction),
        exact_head(tensors, reduction=reduction),
    )
    assert_same_bits(results.pop("loss"), exact["loss"].float())
    for name, gradient in results.items():
        assert_equal(gradient, torch.zeros_like(tensors[name]), name)


def test_ignore_index_may_be_a_class(device):
    tensors = head_tensors(60, 24, 5, device=device)
    tensors["target"].clamp_(min=0)
    assert_right_head(tensors, decibels=25, ignore_index=2)


@each("wrong", [-1, 40, 2**32 + 1, -(2**63)])
def test_a_class_out_of_range_is_an_error_or_nan(device, wrong):
    tensors = spoiled(head_tensors(9, 24, 40, device=device), "target", 5, wrong)
    if device == "cpu":
        message = f"linear_cross_entropy: target has {wrong} for token 5, … from 0 to 39"
        with pytest.raises(ValueError, match=pattern(message)):
            run_head(tensors)
        return
    assert all(result.isnan().any() for result in run_head(tensors).values())
    losses = run_head(tensors, reduction="none")["loss"]
    assert losses.isnan().tolist() == [token == 5 for token in range(9)]


@each("value", NOT_FINITE)
@each("column", [4, 7])
def test_a_token_that_isnt_finite_shows_and_spoils_no_other(device, column, value):
    tensors = head_tensors(20, 24, 140, device=device)
    clean = run_head(tensors, reduction="none")
    results = run_head(spoiled(tensors, "x", (5, column), value), reduction="none")
    others = torch.arange(20) != 5
    for name in ("loss", "x"):
        assert not results[name][5].isfinite().any()
        assert_same_bits(results[name][others], clean[name][others], name)
    assert not results["weight"].isfinite().all()


def test_a_bias_may_mask_classes(device):
    tensors = spoiled(head_tensors(40, 24, 4200, device=device), "bias", slice(4100), -torch.inf)
    tensors["target"] = torch.randint(4100, 4200, (40,), device=device)
    results = run_head(tensors)
    assert_close(results, exact_head(tensors), 27)
    assert_equal(results["weight"][:4100], torch.zeros_like(results["weight"][:4100]))


def test_a_large_common_logit_costs_no_accuracy(device):
    x, weight = torch.ones(3, 8, device=device), torch.full((1000, 8), 2.0**12, device=device)
    loss = octavo.linear_cross_entropy(x, weight, torch.arange(3, device=device))
    assert loss.item() == pytest.approx(torch.tensor(1000.0).log().item(), rel=1e-6)


def test_a_logit_beyond_float16_gives_nan_unless_it_is_capped(device):
    x, weight = torch.ones(1, 8, device=device), torch.eye(8, device=device) * 1e5
    weight[1:], target = 0, torch.tensor([3], device=device)
    assert octavo.linear_cross_entropy(x, weight, target).isnan()
    assert octavo.linear_cross_entropy(x, weight, target, softcap=30).item() == pytest.approx(30)


@each("reduction", REDUCTIONS)
@each("size", [1e-16, 1e10])
def test_the_size_of_the_incoming_gradient_doesnt_matter(device, size, reduction):
    tensors = head_tensors(50, 24, 140, device=device)
    results = run_head(
        tensors, lambda **given: octavo.linear_cross_entropy(**given) * size, reduction=reduction
    )
    unscaled = {name: result.double() / size for name, result in results.items()}
    assert_close(unscaled, exact_head(tensors, reduction=reduction), 27)


@each("reduction", REDUCTIONS)
def test_float16_gradients_follow_a_loss_scale_and_show_its_overflow(device, reduction):
    tensors = head_tensors(50, 24, 140, torch.float16, device)
    tensors["x"] = (tensors["x"].detach() * 2.0**10).requires_grad_()
    tensors["weight"] = (tensors["weight"].detach() * 2.0**-10).requires_grad_()

    def scaled(scale):
        function = lambda **given: octavo.linear_cross_entropy(**given) * scale  # noqa: E731
        return run_head(tensors, function, reduction=reduction)

    unscaled = {name: result.double() / 2 for name, result in scaled(2).items()}
    assert_close(unscaled, exact_head(tensors, reduction=reduction), 26)
    assert scaled(2.0**20)["weight"].isinf().any()


def test_a_massive_token_costs_the_others_none_of_their_share(device):
    tensors = head_tensors(MANY_TOKENS, 16, 139, device=device)
    del tensors["bias"]
    # Only the last feature is massive, and no logit reads it.
    tensors = spoiled(tensors, "weight", (slice(None), -1), 0.0)
    tensors = spoiled(tensors, "x", (slice(5, None, 100), -1), 1e7)
    ordinary = tensors | {"target": tensors["target"].clone()}
    ordinary["target"][5::100] = IGNORED
    results, exact = run_head(tensors, reduction="sum"), exact_head(tensors, reduction="sum")
    assert emulation.signal_to_noise(results["weight"][:, -1].cpu(), exact["weight"][:, -1]) > 26
    of_others = exact_head(ordinary, reduction="sum")["weight"][:, :-1]
    assert emulation.signal_to_noise(results["weight"][:, :-1].cpu(), of_others) > 26


@hypothesis.given(
    sizes=st.tuples(st.integers(30, 300), st.integers(8, 150), st.integers(30, 600)),
    dtypes=st.tuples(*[st.sampled_from([torch.float32, torch.bfloat16])] * 3),
    options=st.sampled_from(OPTIONS),
    reduction=st.sampled_from(REDUCTIONS),
    trained=st.sets(st.sampled_from(["x", "weight", "bias"]), min_size=1),
)
def test_any_mixture_of_arguments(device, sizes, dtypes, options, reduction, trained):
    torch.manual_seed(0)
    tensors = head_tensors(*sizes, torch.float32, device)
    for name, dtype in zip(("x", "weight", "bias"), dtypes, strict=True):
        tensors[name] = tensors[name].detach().to(dtype).requires_grad_(name in trained)
    assert_right_head(tensors, decibels=26, reduction=reduction, **options)


@each(
    "change, error, message",
    [
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"target": torch.zeros(9)}, TypeError, "target is torch.float32"),
        ({"target": torch.zeros(8).long()}, ValueError, "x is [9, 24] and target is [8]"),
        ({"weight": torch.zeros(40, 25)}, ValueError, "x is [9, 24] and weight is [40, 25]"),
        ({"weight": torch.zeros(0, 24), "bias": None}, ValueError, "weight has 0 rows"),
        ({"bias": torch.zeros(41)}, ValueError, "bias has the shape [41]"),
        ({"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
        ({"ignore_index": None}, TypeError, "ignore_index is a NoneType"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5, but must be from 0 to 1"),
        ({"logit_scale": torch.nan}, ValueError, "logit_scale is nan, but must be finite"),
        ({"logit_scale": torch.ones(())}, TypeError, "logit_scale is a Tensor"),
        ({"softcap": 0}, ValueError, "softcap is 0, but must be positive"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    with pytest.raises(error, match=pattern(f"linear_cross_entropy: {message}")):
        octavo.linear_cross_entropy(**head_tensors(9, 24, 40) | change)
