"""Converting, freezing, saving and loading models of any widths, layouts, dtypes and values."""

import itertools
import math
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Linear, Sequential

import emulation
import octavo
from checkpoints import is_quantized, read_tensors
from checks import assert_same_bits
from decoders import decoder
from frozen import assert_same_state
from samples import RECIPES, each
from strategies import float_dtypes, lengths, tensors

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")

any_widths = st.sampled_from([4096, 14336, 0, 1, 2**24]) | st.integers(1, 20_000)


@given(
    widths=st.lists(any_widths, min_size=2, max_size=5),
    recipe=st.sampled_from(RECIPES),
    tokens=st.sampled_from([8192, 1, 2**31 - 1024]) | st.integers(1, 10**5),
    dtype=float_dtypes,
)
def test_convert_does_what_advise_says_and_revert_undoes_it(widths, recipe, tokens, dtype):
    model = Sequential(
        *(Linear(k, n, device="meta", dtype=dtype) for k, n in itertools.pairwise(widths))
    )
    identities = [(name, id(parameter)) for name, parameter in model.named_parameters()]
    advice = octavo.advise(model, recipe, tokens=tokens)
    assert all(0 < each.speedup < math.inf for each in (advice, *advice)), str(advice)
    assert all(row.speedup > 1 for row in advice if row.convert), str(advice)
    assert sum(row.work_share for row in advice) == pytest.approx(1)

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        octavo.convert(model, recipe, tokens=tokens)
    taken = [isinstance(layer, octavo.nn.Linear) for layer in model]
    assert taken == [row.convert for row in advice]
    assert len(warned) == (0 if any(taken) else 1)
    assert [(name, id(parameter)) for name, parameter in model.named_parameters()] == identities
    assert {type(layer) for layer in octavo.revert(model)} == {Linear}


@pytest.mark.filterwarnings("ignore:.*transformers")
@each("granularity", ["row", "tensor"])
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data(), width=lengths(1, 70), hidden=lengths(1), dtype=float_dtypes)
def test_a_checkpoint_holds_the_casts_and_loads_to_the_same_bits(
    device, granularity, data, width, hidden, dtype
):
    model = decoder(hidden_size=4 * width, intermediate_size=hidden).to(device, dtype)
    values = {}
    for name, parameter in model.named_parameters():
        drawn = data.draw(tensors(parameter.shape, dtype, finite=True))
        parameter.data, values[name] = drawn.on(device), drawn.values
    octavo.freeze(model, granularity)
    with tempfile.TemporaryDirectory() as folder:
        octavo.save(model, Path(folder, "fp8"))
        stored = read_tensors(Path(folder, "fp8"))
        assert_same_state(octavo.load(Path(folder, "fp8"), device=device), model)

    for name, expected in values.items():
        if not is_quantized(name):
            assert_same_bits(stored[name], expected, name)
            continue
        cast = emulation.quantize(expected, granularity)
        scale = stored[name + "_scale"]
        assert_same_bits(stored[name], cast.data, name)
        assert_same_bits(scale.flatten(), cast.scale.flatten(), f"the scale of {name}")
