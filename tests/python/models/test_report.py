"""`example=`, `report`, `disabled`, and what a fused model prints."""

import copy
import types

import pytest
import torch
from torch import nn

import emulation
import octavo
from decoders import converted, decoder, step, token_ids
from samples import each


class Modulated(nn.Module):
    """One layer gets every token, one gets a row for each sample, and one gets nothing."""

    def __init__(self, width):
        super().__init__()
        self.tokens, self.modulation, self.spare = (nn.Linear(width, width) for _ in range(3))
        self.norm, self.dropout = nn.BatchNorm1d(width), nn.Dropout(0.5)

    def forward(self, x, condition):
        return self.dropout(self.tokens(x)) * self.modulation(self.norm(condition))[:, None]


def fp8_names(model):
    return [name for name, each in model.named_modules() if isinstance(each, octavo.nn.Linear)]


@each("as_keywords", [False, True])
def test_an_example_gives_each_layer_its_rows(as_keywords):
    with torch.device("meta"):
        model, example = Modulated(4096), (torch.empty(2, 4096, 4096), torch.empty(2, 4096))
    if as_keywords:
        example = dict(zip(("x", "condition"), example, strict=True))
    reasons = [row.reason for row in octavo.advise(model, example=example)]
    assert "tokens=2," in reasons[1]
    assert reasons[2] == "never called by the example"
    assert fp8_names(octavo.convert(copy.deepcopy(model), example=example)) == ["tokens"]
    assert fp8_names(octavo.convert(model)) == ["tokens", "modulation", "spare"]


@each("call", ["convert", "report"])
@each("is_meta", [False, True])
def test_an_example_leaves_no_trace(device, call, is_meta):
    model = Modulated(32).to(device)
    example = tuple(torch.randn(shape, device=device) for shape in ((3, 5, 32), (3, 32)))
    example = tuple(each.to("meta") for each in example) if is_meta else example
    state = copy.deepcopy(model.state_dict())
    torch.manual_seed(5)
    if call == "convert":
        octavo.convert(model, force=True, example=example)
    else:
        octavo.report(octavo.convert(model, force=True), example)
    drawn = torch.rand(3, device=device)
    torch.manual_seed(5)
    assert torch.equal(drawn, torch.rand(3, device=device))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters())


@each("call", ["convert", "report"])
def test_an_example_keeps_its_kv_cache(call):
    model = converted(decoder())
    cache = model(token_ids(), use_cache=True).past_key_values
    keys = cache.layers[0].keys
    example = {"input_ids": token_ids()[:, :3], "past_key_values": cache, "use_cache": True}
    if call == "convert":
        octavo.convert(model, force=True, example=example)
    else:
        assert octavo.report(model, example)[0].tokens == 6
    assert cache.layers[0].keys is keys
    assert cache.get_seq_length() == token_ids().shape[1]


def test_a_model_of_transformers_takes_an_example_on_the_meta_device():
    ids = torch.empty(4, 9, dtype=torch.long, device="meta")
    for model in (decoder(), converted(decoder())):
        assert octavo.advise(model, example={"input_ids": ids}).tokens == 36


def test_a_wrong_example_is_refused():
    with pytest.raises(TypeError, match=r"octavo\.convert: example is a list, but must be a"):
        octavo.convert(Modulated(32), example=[1])


def test_a_report_tells_what_each_layer_did(device):
    model = converted(decoder("qwen3", device))
    report = octavo.report(model, token_ids(device))
    rows = {row.name.rpartition(".")[2]: row for row in report}
    assert set(rows["q_proj"].fusions) == {"norm", "shared input", "head norm", "rotary"}
    assert rows["o_proj"].fusions == ("residual",)
    assert set(rows["down_proj"].fusions) == {"norm", "silu", "residual"}
    head = rows.pop("lm_head")
    assert (head.fp8, head.reason, head.signal_to_noise) == (False, "in an output head", None)
    assert {(row.tokens, row.fp8, row.reason) for row in rows.values()} == {(38, True, "")}
    assert all(24 < row.signal_to_noise < 34 for row in rows.values())
    assert len(str(report).splitlines()) == 1 + len(report)


def test_a_reports_signal_to_noise_is_that_of_the_batch(device):
    layer, x = octavo.nn.Linear(64, 48, device=device), torch.randn(9, 64, device=device)
    exact = nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    (row,) = octavo.report(layer, x)
    assert row.signal_to_noise == pytest.approx(emulation.signal_to_noise(layer(x), exact), 1e-3)


def test_a_report_gives_the_reason_for_what_is_missing():
    model = converted(decoder())
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    assert "up_proj has a hook" in octavo.report(model, token_ids())[-2].reason
    unfused = octavo.report(converted(decoder(), fuse=False), token_ids())
    assert "without fusing" in unfused[0].reason
    example = torch.randn(3, 5, 32), torch.randn(3, 32)
    spare = octavo.report(octavo.convert(Modulated(32), force=True), example)[2]
    assert (spare.fp8, spare.tokens, spare.reason) == (False, 0, "never called by the example")


@each("family", ["gemma", "qwen3_moe"])
def test_disabled_gives_the_plain_bits_for_a_while(device, family):
    plain = decoder(family, device, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    model = converted(plain, "blockwise")
    before = step(model)["logits"]
    with pytest.raises(KeyError), octavo.disabled(model):
        assert torch.equal(step(model)["logits"], step(plain)["logits"])
        raise KeyError
    assert torch.equal(step(model)["logits"], before)
    assert not torch.equal(before, step(plain)["logits"])


def test_a_frozen_model_cant_be_disabled():
    frozen = octavo.freeze(decoder())
    with pytest.raises(ValueError, match=r"is frozen.*unfreeze"), octavo.disabled(frozen):
        pass


def test_printing_shows_what_is_fused():
    model = converted(decoder())
    assert "fused: q_proj + k_proj + v_proj" in str(model)
    assert "fused" not in str(octavo.revert(model))


def test_ligers_patch_is_named_with_what_to_turn_off():
    model = decoder()
    norm = model.model.layers[0].input_layernorm
    patch = types.FunctionType((lambda _, x: x).__code__, {"__name__": "liger_kernel.norm"})
    norm.forward = types.MethodType(patch, norm)
    with pytest.warns(UserWarning, match=r"input_layernorm.*Liger with rms_norm=False"):
        octavo.convert(model, force=True)


def test_advise_counts_weights_without_gradients_as_frozen():
    layer = nn.Linear(4096, 4096, device="meta")
    trained = octavo.advise(layer)[0]
    fixed = octavo.advise(layer.requires_grad_(False))[0]
    assert trained.saved_bytes > 0
    assert fixed.saved_bytes <= 0
    assert fixed.speedup != trained.speedup
    assert octavo.advise(octavo.freeze(layer))[0].speedup > fixed.speedup


def test_the_experts_of_qwen3_30b_are_taken_at_the_default_tokens():
    experts = octavo.revert(octavo.nn.GatedExperts(128, 2048, 768, device="meta"))
    block = nn.ModuleDict({"experts": experts})
    block.top_k = 8
    assert octavo.advise(block)[0].convert
