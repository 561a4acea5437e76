"""Files that release d66b164 stored still open, and mean what they meant.

Each is compared with what that release computed from it, and with a reading in plain PyTorch.
"""

import json
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.nn.functional import linear, silu
from torch.testing import assert_close

import octavo
import wire_reference
from frozen import E4M3, assert_near
from samples import each
from stored_models import FAMILIES, FORMATS, GRANULARITIES, LAYERS, ROW_DIM

STORED = Path(__file__).parent / "stored"
# Weights are read exactly. Outputs also depend on how inputs are rounded, which no file records.
FLOOR_DB = 18


def stored(name):
    return torch.load(STORED / f"{name}.pt", weights_only=True)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def real_values(codes, scale):
    """An axis with 129 or 130 codes and two scales has blocks. Any other has equal shares."""
    scale = torch.atleast_2d(scale)
    for axis in (-2, -1):
        size, scales = codes.shape[axis], scale.shape[axis]
        share = 128 if size > 128 and scales == 2 else size // scales
        scale = scale.repeat_interleave(share, axis).narrow(axis, 0, size)
    return codes.float() * scale


def dequantized(tensors):
    """The tensors, with each FP8 weight in float32 and without its scale."""
    plain = dict(tensors)
    for name, codes in tensors.items():
        if codes.dtype == E4M3:
            (scale_name,) = {f"{name}_scale", f"{name}_scale_inv"} & tensors.keys()
            plain[name] = real_values(codes, plain.pop(scale_name))
    return plain


def plain_linear(x, *, weight, bias):
    return linear(x, weight, bias)


def plain_experts(x, indices, weights, *, gate_up_proj, down_proj):
    gate, up = torch.einsum("ti,tkoi->tko", x, gate_up_proj[indices]).chunk(2, -1)
    return torch.einsum("tk,tki,tkoi->to", weights, silu(gate) * up, down_proj[indices])


@each("granularity", GRANULARITIES)
@each("kind, plain", [("linear", plain_linear), ("experts", plain_experts)])
def test_the_state_dict_of_a_frozen_layer(kind, plain, granularity):
    case = stored("frozen")[kind, granularity]
    layer = octavo.freeze(LAYERS[kind](), GRANULARITIES[granularity])
    layer.load_state_dict(case["state"])
    weights = dequantized(case["state"])
    assert_equal(dequantized(layer.state_dict()), weights)
    y = layer(*case["arguments"])
    assert_near(y, case["y"], FLOOR_DB)
    assert_near(y, plain(*case["arguments"], **weights), FLOOR_DB)


@each("format", FORMATS)
@each("family", FAMILIES)
def test_a_checkpoint(tmp_path, family, format):
    transformers = pytest.importorskip("transformers")
    safetensors = pytest.importorskip("safetensors.torch")
    folder, case = STORED / f"{family}-{format}", stored("logits")[family, format]
    config = json.loads((folder / "config.json").read_text())
    assert config.pop("quantization_config")["quant_method"] == format
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = dequantized(safetensors.load_file(folder / "model.safetensors"))
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)

    model = octavo.load(folder)
    assert_equal(dequantized(model.state_dict()), plain.state_dict())
    logits = model(case["tokens"]).logits
    assert_near(logits, case["logits"], FLOOR_DB)
    assert_near(logits, plain(case["tokens"]).logits, FLOOR_DB)


def test_the_state_dict_of_delayed_scaling():
    case = stored("delayed_scaling")
    layer = octavo.graph.DelayedScaling(history=4).eval()
    layer.load_state_dict(case["state"])
    assert_equal(layer.state_dict(), case["state"])
    y, scale = layer(case["x"]), case["state"]["amax_history"].max() / 448
    assert_equal(y, case["y"])
    assert_close(y, (case["x"] / scale).to(E4M3).float() * scale)


@each("granularity", GRANULARITIES)
def test_a_pickled_quantized(granularity):
    case = stored("quantized")[granularity]
    quantized = case["quantized"]
    assert isinstance(quantized, octavo.Quantized)
    assert quantized.granularity == GRANULARITIES[granularity]
    assert_equal(quantized.dequantize(), case["values"])
    assert_equal(real_values(quantized.data, quantized.scale), case["values"])


@each("backward", [False, True])
def test_the_payloads_of_the_codec(backward):
    case = stored("payloads")[backward]
    plain, padded = case["plain"], case["padded"]
    assert_equal(octavo.codec.decode(plain, backward=backward), case["plain values"])
    assert_equal(wire_reference.decode(plain, backward), case["plain values"])
    values = octavo.codec.decode_padded(padded, ROW_DIM, backward=backward)
    assert_equal(values, case["padded values"])
    assert_equal(wire_reference.decode_padded(padded, ROW_DIM, backward), values)


@pytest.mark.filterwarnings("ignore:octavo.convert")
@each("page", ["reference", "migrating", "sparse"])
def test_the_examples_of_the_manual_run_unchanged(page, monkeypatch):
    sections = (STORED / "examples.md").read_text(encoding="utf-8").split("\n## ")
    (section,) = (text for text in sections if text.startswith(page))
    blocks = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert blocks
    module = types.ModuleType("stored_examples")
    # The compiler looks up a function's globals by their module's name.
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("\n".join(blocks), vars(module))
