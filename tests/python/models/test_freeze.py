"""A frozen linear layer: what it holds, and what it computes."""

import copy
import pickle

import pytest
import torch
from torch.nn import Linear, Sequential

import emulation
import octavo
from checks import assert_column_sums, assert_product, assert_same_bits, pattern
from emulation import real_values
from frozen import BLOCK, E4M3, GRANULARITIES, assert_same_state, frozen, frozen_names
from samples import FLOAT_DTYPES, each, uneven

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def layer_of(in_features=141, out_features=131, dtype=torch.bfloat16, device="cpu"):
    layer = Linear(in_features, out_features, dtype=dtype)
    layer.weight.data = uneven(out_features, in_features, dtype=dtype)
    return layer.to(device)


def input_cast(x, granularity):
    if granularity == BLOCK:
        return real_values(emulation.quantize(x, (1, 128)))
    return real_values(emulation.quantize(x, "row", power_of_two=True))


@each("granularity", GRANULARITIES)
def test_the_state_is_the_weight_as_quantize_casts_it(device, granularity):
    plain = layer_of(device=device)
    state, expected = (
        frozen(plain, granularity).state_dict(),
        emulation.quantize(plain.weight, granularity),
    )
    assert list(state) == ["weight", "bias", "weight_scale"]
    assert_same_bits(state["weight"], expected.data)
    assert_same_bits(state["weight_scale"], expected.scale)


# The GPU swaps the operands of the first three, and splits K.
@each(
    "tokens, in_features, out_features",
    [(1, 2048, 1024), (7, 1100, 521), (64, 2048, 256), (133, 141, 131)],
)
@each("dtype", [torch.float32, torch.bfloat16])
@each("granularity", GRANULARITIES)
def test_both_passes(device, granularity, dtype, tokens, in_features, out_features):
    plain = layer_of(in_features, out_features, dtype, device)
    layer, weight = frozen(plain, granularity), emulation.quantize(plain.weight, granularity)
    x = uneven(tokens, in_features, dtype=dtype).to(device).requires_grad_()
    gradient = torch.randn(tokens, out_features, dtype=dtype, device=device)
    y = layer(x)
    y.backward(gradient)
    assert y.dtype == x.grad.dtype == dtype
    assert_product(y, input_cast(x, granularity), real_values(weight).mT, plain.bias)
    with torch.no_grad():
        assert_same_bits(layer(x), y)

    codes, folded = real_values(weight), gradient
    if granularity != BLOCK:
        codes, folded = weight.data.float().double(), gradient.float() * weight.scale.reshape(-1)
    assert_product(x.grad, real_values(emulation.quantize(folded, (1, 128))), codes)
    assert_column_sums(layer.bias.grad, gradient)


def test_the_backward_pass_keeps_nothing_but_the_weight_itself(device):
    layer = frozen(layer_of(device=device))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.data_ptr()), lambda t: t
    ):
        layer(torch.randn(5, 141, device=device, requires_grad=True))
    assert saved == [layer.weight.data_ptr(), layer.weight_scale.data_ptr()]


@each("granularity", GRANULARITIES)
def test_it_takes_at_most_052_of_bf16(granularity):
    layer = frozen(Linear(576, 192, bias=False), granularity)
    held = sum(each.untyped_storage().nbytes() for each in layer.state_dict().values())
    assert held <= 0.52 * 2 * 576 * 192


@each("shape", [(141,), (0, 141), (2, 3, 141)])
def test_any_leading_dimensions(device, shape):
    layer, x = (
        frozen(layer_of(device=device)),
        torch.randn(shape, device=device, requires_grad=True),
    )
    layer(x).sum().backward()
    assert layer(x).shape == (*shape[:-1], 131)
    assert x.grad.isfinite().all()


def test_autocast_gives_the_output_its_dtype(device):
    with torch.autocast(device, torch.float16):
        assert (
            frozen(layer_of(device=device))(torch.randn(3, 141, device=device)).dtype
            == torch.float16
        )


@each("granularity", GRANULARITIES)
@each(
    "change", [*(lambda m, d=dtype: m.to(d) for dtype in FLOAT_DTYPES), Linear.half, Linear.double]
)
def test_a_change_of_dtype_leaves_codes_and_scales(granularity, change):
    before = frozen(layer_of(), granularity)
    after = change(Sequential(copy.deepcopy(before)))[0]
    assert_same_bits(after.weight, before.weight)
    assert_same_bits(after.weight_scale, before.weight_scale)
    assert after.bias.dtype == after.compute_dtype == change(Linear(1, 1)).bias.dtype


def test_a_move_keeps_the_rows_aligned(device):
    before = frozen(layer_of())
    after = copy.deepcopy(before).to(device, torch.float16)
    assert after.weight.device.type == after.weight_scale.device.type == device
    assert after.weight.stride() == (144, 1)
    assert_same_bits(after.weight, before.weight)


@each("assign", [False, True])
def test_a_frozen_skeleton_takes_a_frozen_state(assign):
    source, target = frozen(layer_of(), BLOCK), frozen(layer_of(device="meta"), BLOCK)
    if not assign:
        target.to_empty(device="cpu")
    target.load_state_dict(source.state_dict(), assign=assign)
    x = torch.randn(3, 141)
    assert_same_bits(target(x), source(x))


def test_a_float_weight_is_not_loaded_as_codes():
    layer = frozen(layer_of())
    with pytest.raises(
        TypeError, match=pattern("freeze: weight is torch.bfloat16 in the state_dict")
    ):
        layer.load_state_dict(layer_of().state_dict(), strict=False)


def test_it_can_be_pickled():
    layer, x = frozen(layer_of()), torch.randn(3, 141)
    again = pickle.loads(pickle.dumps(copy.deepcopy(layer).to("meta"))).to_empty(device="cpu")
    again.load_state_dict(layer.state_dict())
    assert_same_bits(again(x), layer(x))
    assert repr(again) == "Linear(in_features=141, out_features=131, bias=True, frozen='row')"


def test_it_compiles_whole_with_the_same_bits(device):
    layer = frozen(layer_of(device=device))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (16, 33):
        x = torch.randn(tokens, 141, device=device, requires_grad=True)
        ours, eager = compiled(x), layer(x)
        assert_same_bits(ours, eager)
        assert_same_bits(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, eager)))
    with torch.no_grad():
        assert_same_bits(compiled(x), eager)


def test_shared_weights_stay_shared():
    model = Sequential(Linear(16, 16), Linear(16, 16))
    model[1].weight = model[0].weight
    octavo.freeze(model)
    assert model[1].weight is model[0].weight
    assert model[1].weight.dtype == E4M3


def test_converted_and_parametrized_layers_freeze_to_their_values():
    normed = torch.nn.utils.parametrizations.weight_norm(Linear(16, 16))
    model = Sequential(octavo.nn.Linear(16, 16), octavo.convert(normed, force=True))
    expected = [emulation.quantize(layer.weight, power_of_two=True) for layer in model]
    for layer, cast in zip(octavo.freeze(model), expected, strict=True):
        assert list(layer.state_dict()) in (
            ["weight", "bias", "weight_scale"],
            ["bias", "weight", "weight_scale"],
        )
        assert_same_bits(layer.weight, cast.data)


def test_the_filter_narrows_the_choice_and_a_second_call_adds_to_it():
    model = Sequential(Linear(16, 16), Linear(16, 16))
    octavo.freeze(model, filter=lambda _, name: name == "1")
    assert frozen_names(model) == ["1"]
    codes = model[1].weight
    assert frozen_names(octavo.freeze(model)) == ["0", "1"]
    assert model[1].weight is codes


class ReadsItsChild(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = Linear(16, 16), Linear(16, 16)

    def forward(self, x):
        return self.called(x.to(self.called.weight.device)) @ self.read.weight.float()


def test_a_weight_that_its_parent_reads_is_left():
    with pytest.warns(UserWarning, match="read has its weight read by its parent"):
        assert frozen_names(octavo.freeze(ReadsItsChild())) == ["called"]


def test_pytorchs_encoder_calls_its_frozen_layers():
    plain = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(2, 5, 16)
    with torch.no_grad():
        torch.testing.assert_close(frozen(plain)(x), plain(x), rtol=0, atol=0.1)


def test_convert_and_advise_leave_it_and_revert_refuses_it():
    model = frozen(Sequential(layer_of()))
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="1 frozen"):
        octavo.convert(model, force=True)
    assert [row.reason for row in octavo.advise(model)] == ["frozen"]
    with pytest.raises(ValueError, match=pattern("revert: 0 is frozen…octavo.unfreeze")):
        octavo.revert(model)
    assert_same_state(model, before)


def test_errors_leave_the_model_as_it_was():
    model = Sequential(Linear(16, 16), frozen(Linear(16, 16)))
    with pytest.raises(ValueError, match=pattern("freeze: granularity is 'column', but must be")):
        octavo.freeze(model, "column")
    with pytest.raises(ValueError, match=pattern("freeze: 1 is frozen by 'row'")):
        octavo.freeze(model, BLOCK)
    assert frozen_names(model) == ["1"]
    with pytest.raises(RuntimeError, match=pattern("freeze: weight requires a gradient…unfreeze")):
        model.requires_grad_()(torch.randn(3, 16))
