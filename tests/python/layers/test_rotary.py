"""`rotate_heads`: the norms of q and k with their rotary embedding."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch

import octavo
from checks import assert_registered_well, assert_same_bits, pattern
from octavo._layers.fused import Norm
from octavo._layers.rotary import can_rotate, rotate_heads
from octavo._tools.bench.saved_memory import saved_bytes
from passes import OperatorLog
from rotary import (
    BF16,
    BOTH,
    FORMS,
    LAYER_NORM,
    Form,
    assert_matches_plain,
    both_passes,
    draw,
    draw_gradients,
    fused,
    moved,
)
from samples import each

pytestmark = pytest.mark.usefixtures("poisoned_memory")

F16, F32 = torch.float16, torch.float32
WITH_AND_WITHOUT_NORMS = ["qwen3", "phi4"]


def assert_same_results(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same_bits(actual[name], expected[name], name)


@each("dtype", [BF16, F16, F32])
@each("name", FORMS)
def test_each_form(device, name, dtype):
    results = assert_matches_plain(FORMS[name], moved(draw(FORMS[name], dtype=dtype), device))
    assert results["rotated q"].is_contiguous()


@each("name", ["qwen3", "phi4", "olmo2", "layer norm by head", "more than a warp"])
def test_runs_of_several_tokens_whose_last_is_short(device, name):
    form = FORMS[name]
    # A GPU has eight times the CPU's room for teams.
    tokens = 3001 if device == "cuda" else 401
    assert_matches_plain(form, moved(draw(form, 3, tokens), device))


@each("batch, tokens", [(1, 1), (1, 33), (300, 1), (0, 5), (2, 0)])
@each("name", [*WITH_AND_WITHOUT_NORMS, "layer norm by head", "olmo2, grouped"])
def test_few_tokens_or_none(device, name, batch, tokens):
    assert_matches_plain(FORMS[name], moved(draw(FORMS[name], batch, tokens), device))


@each("heads", [(0, 2), (2, 0), (1, 1)])
def test_one_head_or_none(device, heads):
    form = replace(LAYER_NORM, heads=heads)
    assert_matches_plain(form, moved(draw(form), device))


def test_the_widest_norm_over_all_heads(device):
    form = replace(FORMS["olmo2"], heads=(64, 8))
    assert_matches_plain(form, moved(draw(form, 1, 3), device))


@each("result, tables, weights", [(BF16, F32, F32), (F32, F32, BF16), (F16, BF16, F16)])
@each("name", [*WITH_AND_WITHOUT_NORMS, "ragged pairs"])
def test_mixed_dtypes(device, name, result, tables, weights):
    form = FORMS[name]
    dtypes = {"q": BF16, "k": BF16, "cos": tables, "sin": tables}
    tensors = {
        key: tensor.to(device, dtypes.get(key, weights))
        for key, tensor in draw(form, dtype=F32).items()
    }
    assert_matches_plain(form, tensors, dtype=result)


def head_major(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def among_other_heads(x):
    return torch.cat([x, x, x], 2).narrow(2, x.shape[2], x.shape[2])


def interleaved_with_others(x):
    return torch.cat([x, x, x], -1).narrow(-1, x.shape[-1], x.shape[-1])


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def every_other_feature(x):
    return torch.stack([x, x], -1)[..., 1]


@each(
    "lay_out",
    [head_major, among_other_heads, interleaved_with_others, misaligned, every_other_feature],
)
@each("name", WITH_AND_WITHOUT_NORMS)
def test_strides_of_inputs_and_gradients(device, name, lay_out):
    tensors = moved(draw(FORMS[name]), device)
    gradients = [lay_out(gradient) for gradient in draw_gradients(tensors)]
    assert_matches_plain(FORMS[name], tensors | {x: lay_out(tensors[x]) for x in "qk"}, gradients)


@each("name", WITH_AND_WITHOUT_NORMS)
def test_the_expanded_gradient_of_a_sum(device, name):
    tensors = moved(draw(FORMS[name]), device)
    one = torch.ones((), dtype=BF16, device=device)
    assert_matches_plain(FORMS[name], tensors, [one.expand_as(tensors[x]) for x in "qk"])


def one_batch(table):
    return table[:1]


def expanded(table):
    return table[:1].expand_as(table)


def column_major(table):
    return table.mT.contiguous().mT


@each("lay_out", [one_batch, expanded, column_major, misaligned, every_other_feature])
@each("name", ["llama", "torchtitan", "nanogpt"])
def test_strides_of_tables(device, name, lay_out):
    tensors = moved(draw(FORMS[name]), device)
    assert_matches_plain(FORMS[name], tensors | {t: lay_out(tensors[t]) for t in ("cos", "sin")})


@each("lay_out", [misaligned, every_other_feature])
@each("name", ["layer norm", "layer norm by head", "olmo2"])
def test_strides_of_parameters(device, name, lay_out):
    tensors = moved(draw(FORMS[name]), device)
    parameters = {key: lay_out(tensor) for key, tensor in tensors.items() if " " in key}
    assert_matches_plain(FORMS[name], tensors | parameters)


def test_pairs_are_a_product_of_complex_numbers(device):
    x = torch.randn(2, 7, 3, 32, device=device)
    table = torch.polar(torch.ones(1, 7, 16), torch.randn(1, 7, 16)).to(device)
    (y,) = rotate_heads([x], table.real, table.imag, pairs=True, half_tables=True)
    product = torch.view_as_complex(x.unflatten(-1, (16, 2))) * table[:, :, None]
    torch.testing.assert_close(y, torch.view_as_real(product).flatten(-2))


@each("norm", [None, Norm(None, 1e-5)])
@each("heads_first", [False, True])
@each("shape", [(2, 7, 3), (1, 1, 2), (2, 0, 2)])
def test_joined_heads_and_transposed_results_are_as_their_views(device, norm, heads_first, shape):
    batch, tokens, heads = shape
    whole = torch.randn(batch, tokens, 2 * heads * 32, device=device, requires_grad=True)
    x, tables = whole[..., heads * 32 :], torch.randn(2, 1, tokens, 32, device=device)
    (found,) = rotate_heads([x], *tables, norms=[norm], head_size=32, heads_first=heads_first)
    (expected,) = rotate_heads([x.unflatten(-1, (heads, 32))], *tables, norms=[norm])
    expected = expected.transpose(1, 2) if heads_first else expected
    gradient = torch.randn(expected.shape, device=device)
    assert_same_bits(found.detach(), expected.detach())
    assert_same_bits(*(torch.autograd.grad(y, x, gradient)[0] for y in (found, expected)))


def test_each_subset_of_gradients(device):
    tensors = moved(draw(LAYER_NORM), device)
    gradients = draw_gradients(tensors)
    names = [name for name in tensors if name[0] in "qk"]
    for count in range(1, len(names) + 1):
        for trained in itertools.combinations(names, count):
            assert_matches_plain(LAYER_NORM, tensors, gradients, trained)


@each("unused", [0, 1])
@each("name", [*WITH_AND_WITHOUT_NORMS, "norm of k alone"])
def test_a_result_that_is_not_used(device, name, unused):
    tensors = moved(draw(FORMS[name]), device)
    gradients = draw_gradients(tensors)
    gradients[unused] = None
    assert "qk"[unused] not in assert_matches_plain(FORMS[name], tensors, gradients)


def test_an_epsilon_of_zero_leaves_the_weights_gradient_finite(device):
    form = replace(FORMS["qwen3"], epsilon=0.0)
    assert_matches_plain(form, moved(draw(form), device))


@each("value", [torch.nan, torch.inf])
@each("name", ["qwen3", "olmo2"])
def test_what_is_not_finite_stays_under_its_norm(device, name, value):
    form = FORMS[name]
    tensors = moved(draw(form), device)
    passes = partial(both_passes, partial(fused, form), tensors, draw_gradients(tensors))
    clean = passes()
    tensors["q"][1, 3, 2, 5] = value
    spoiled = passes()
    for result in ("rotated q", "q"):
        assert not spoiled[result][1, 3, 2].isfinite().all()
        reached = (1, 3) if form.over_all_heads else (1, 3, 2)
        spoiled[result][reached] = clean[result][reached]
    assert not spoiled.pop("q weight").isfinite().all()
    del clean["q weight"]
    assert_same_results(spoiled, clean)


def test_without_a_norm_a_nan_reaches_only_its_partner(device):
    tensors = moved(draw(FORMS["phi4"]), device)
    tensors["q"][1, 3, 2, [5, 100]] = torch.nan
    q, k = fused(FORMS["phi4"], tensors)
    assert q.isnan().nonzero().tolist() == [[1, 3, 2, feature] for feature in (5, 53, 100)]
    assert_same_bits(k[..., 96:], tensors["k"][..., 96:])


@each("name", ["layer norm", "olmo2"])
def test_a_call_repeats_its_bits_with_any_number_of_threads(device, name):
    tensors = moved(draw(FORMS[name], 3, 301, F32), device)
    passes = partial(both_passes, partial(fused, FORMS[name]), tensors, draw_gradients(tensors))
    first, threads = passes(), torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert_same_results(passes(), first)
    finally:
        torch.set_num_threads(threads)


@each("name, kept", [("phi4", ["cos", "sin"]), ("qwen3", None)])
def test_only_a_norm_saves_the_inputs(name, kept):
    tensors = draw(FORMS[name])
    for x in "qk":
        tensors[x].requires_grad_()
    expected = sum(tensors[key].nbytes for key in kept or tensors)
    assert saved_bytes(partial(fused, FORMS[name], tensors), []) == expected


@each("name", [*WITH_AND_WITHOUT_NORMS, "q alone"])
def test_compiles_once_for_any_number_of_tokens(device, name):
    torch.compiler.reset()
    form = FORMS[name]

    def eager(tensors):
        return fused(form, tensors)

    compiled = torch.compile(eager, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens, stance in ((7, "default"), (33, "fail_on_recompile")):
        tensors = moved(draw(form, 5, tokens), device)
        gradients = draw_gradients(tensors)
        with torch.compiler.set_stance(stance):
            actual = both_passes(compiled, tensors, gradients)
        assert_same_results(actual, both_passes(eager, tensors, gradients))


@each("name", ["phi4", "layer norm"])
def test_the_operators_are_registered_well_and_hold_no_product(name):
    tensors = draw(FORMS[name])
    with OperatorLog() as log:
        both_passes(partial(fused, FORMS[name]), tensors, draw_gradients(tensors))
    calls = [(operator, given) for operator, given in log.calls if operator.namespace == "octavo"]
    assert len(calls) == 2
    for operator, given in calls:
        assert operator not in octavo.FORWARD_OPS
        assert_registered_well(operator, *(x.detach() if torch.is_tensor(x) else x for x in given))


def test_on_the_meta_device():
    tensors = moved(draw(LAYER_NORM), "meta")
    results = both_passes(partial(fused, LAYER_NORM), tensors, draw_gradients(tensors))
    assert results["rotated k"].shape == tensors["k"].shape
    assert results["k bias"].is_meta


def test_can_rotate_says_what_is_taken():
    assert all(can_rotate(size, 6, 1000, False) for size in range(8, 1025, 8))
    assert can_rotate(128, 128, 64, True)
    assert not can_rotate(128, 128, 65, True)
    for size, rotary_size in [(0, 0), (1032, 0), (64, 66), (64, 31)]:
        assert not can_rotate(size, rotary_size, 4, False)


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"q": ones(2, 7, 96)},
            ValueError,
            "x has 3 dimensions, but must be [batch, tokens, heads",
        ),
        (
            {"k": ones(2, 8, 2, 32)},
            ValueError,
            "k has the shape [2, 8, 2, 32], but must be [2, 7, 2",
        ),
        ({"k": ones(2, 7, 2, 32).double()}, TypeError, "k is torch.float64"),
        ({"sin": None}, TypeError, "sin is a NoneType, but must be a tensor"),
        ({"sin": ones(2, 7, 32).float()}, TypeError, "sin is float32, but must be bfloat16"),
        (
            {"cos": ones(2, 6, 32)},
            ValueError,
            "cos has the shape [2, 6, 32], but must be [2, 7, 32]",
        ),
        ({"cos": ones(2, 7, 32).requires_grad_()}, ValueError, "cos or sin requires a gradient"),
        (
            dict.fromkeys(["cos", "sin"], ones(1, 7, 34)),
            ValueError,
            "the tables rotate 34 of a head's 32",
        ),
        (
            {"q weight": ones(33)},
            ValueError,
            "the norm's weight has the shape [1, 33], but must be [3, 32]",
        ),
    ],
)
def test_errors(changes, error, message):
    form = Form(norms=BOTH)
    with pytest.raises(error, match=pattern(f"rotate_heads: {message}")):
        fused(form, draw(form) | changes)


def test_a_norm_over_too_many_heads_is_refused():
    with pytest.raises(ValueError, match=pattern("rotate_heads: the norm spans 65 heads…most 64")):
        rotate_heads(
            [ones(1, 1, 65, 128)], None, None, norms=[Norm(None, 1e-5)], over_all_heads=True
        )


def test_three_tensors_are_refused():
    with pytest.raises(ValueError, match=pattern("rotate_heads: it got 3 tensors")):
        rotate_heads([ones(1, 1, 1, 8)] * 3, None, None)
