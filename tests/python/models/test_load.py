"""`load` on checkpoints that were written without Octavo."""

import json
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import emulation
import octavo
from checkpoints import KINDS, WEIGHT, edit_json, edit_tensors, read_tensors, write_checkpoint
from checks import assert_product, assert_same_bits
from decoders import ALL_FUSED, decoder, fusions_of, step, token_ids
from emulation import real_values
from frozen import assert_near, assert_same_state, dequantized_twin, frozen, frozen_names
from mixtures import experts_of, mixture, routing, run_experts
from samples import each


@each("shards", [1, 3])
@each("kind", list(KINDS))
def test_every_kind(device, tmp_path, kind, shards):
    plain = decoder("qwen2", intermediate_size=200)
    casts = write_checkpoint(plain, tmp_path, kind, shards)
    model = octavo.load(tmp_path, device=device)
    assert isinstance(model, type(plain))
    assert not model.training
    state = model.state_dict()
    for name, tensor in plain.state_dict().items():
        assert_same_bits(state[name], casts[name].data if name in casts else tensor)
    for name, cast in casts.items():
        assert_same_bits(state[f"{name}_scale"], cast.scale)
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {device}
    assert fusions_of(model) == ([] if KINDS[kind][3] else ALL_FUSED)
    assert_near(step(model)["logits"], step(dequantized_twin(plain, KINDS[kind][1]))["logits"], 20)


def test_a_static_input_scale_is_used_as_it_is(device, tmp_path):
    cast = write_checkpoint(decoder(), tmp_path, "static")[WEIGHT]
    scale = read_tensors(tmp_path)[WEIGHT.replace("weight", "input_scale")]
    layer = octavo.load(tmp_path, device=device).model.layers[0].mlp.up_proj
    x = torch.randn(9, 64, device=device) * 20
    saturated = real_values(emulation.quantize(x, "tensor", scale=scale[0].to(device)))
    assert_product(layer(x), saturated, real_values(cast).mT.to(device))


def test_the_bound_on_the_amax_holds_alone_and_in_a_fusion(device, tmp_path):
    cast = write_checkpoint(decoder(), tmp_path, "fbgemm")[WEIGHT]
    edit_json(
        tmp_path / "config.json",
        lambda c: c["quantization_config"].update(activation_scale_ub=0.25),
    )
    unfused, fused = (octavo.load(tmp_path, device=device, fuse=fuse) for fuse in (False, True))
    x = torch.randn(9, 64, device=device)
    capped = real_values(emulation.quantize(x, amax_limit=0.25))
    assert_product(unfused.model.layers[0].mlp.up_proj(x), capped, real_values(cast).mT.to(device))
    assert_near(step(fused)["logits"], step(unfused)["logits"], 35)


@each("kind", ["channel", "deepseek", "static"])
@each("family", ["mixtral", "qwen2_moe", "deepseek_v3"])
def test_experts_that_are_stored_one_by_one(device, tmp_path, family, kind):
    plain, granularity = mixture(family), KINDS[kind][1]
    write_checkpoint(plain, tmp_path, kind, shards=2)
    experts = experts_of(octavo.load(tmp_path, device=device))
    for name, tensor in experts_of(frozen(plain, granularity)).state_dict().items():
        assert_same_bits(getattr(experts, name), tensor)
    arguments = routing(device)
    exact = run_experts(experts_of(dequantized_twin(plain, granularity)).to(device), arguments)
    for name, result in run_experts(experts, arguments).items():
        assert_near(result, exact[name], 22)


def test_each_expert_has_its_own_static_scales(tmp_path):
    write_checkpoint(mixture(), tmp_path, "static")
    name = "model.layers.0.block_sparse_moe.experts.2.w3.input_scale"
    edit_tensors(tmp_path, lambda tensors: tensors[name].fill_(1e-12))
    x, _, weights = routing()
    experts = experts_of(octavo.load(tmp_path))
    sizes = [experts(x, torch.full((50, 1), each), weights[:, :1]).abs().max() for each in range(4)]
    assert [bool(size < 1e-6) for size in sizes] == [False, False, True, False]


@each("dtype", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8])
def test_scales_of_other_dtypes(tmp_path, dtype):
    write_checkpoint(decoder(), tmp_path, "deepseek")
    scale = (
        torch.full((1, 1), 120, dtype=dtype)
        if dtype == torch.uint8
        else torch.full((1, 1), 2**-7).to(dtype)
    )
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{WEIGHT}_scale_inv": scale}))
    assert_same_bits(octavo.load(tmp_path).get_buffer(f"{WEIGHT}_scale"), torch.full((1, 1), 2**-7))


def test_the_dtype_is_the_checkpoints_unless_one_is_given(tmp_path):
    write_checkpoint(decoder().half(), tmp_path)
    assert octavo.load(tmp_path).dtype == torch.float16
    model = octavo.load(str(tmp_path), dtype=torch.bfloat16)
    assert model(token_ids()).logits.dtype == torch.bfloat16
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    edit_json(tmp_path / "config.json", lambda config: config.pop("dtype"))
    assert octavo.load(tmp_path).dtype == torch.float16


def test_tied_weights_and_generation_settings_come_back(tmp_path):
    plain = decoder(tie_word_embeddings=True)
    plain.generation_config.max_new_tokens = 3
    write_checkpoint(plain, tmp_path)
    model = octavo.load(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generate(token_ids(), min_new_tokens=3).shape == (2, 22)


def test_no_frozen_weight_is_ever_held_in_a_wider_dtype(tmp_path):
    write_checkpoint(decoder(intermediate_size=1000), tmp_path)
    wide = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not result.is_meta and result.itemsize > 1:
                wide.append(result.numel())
            return result

    with Watch():
        octavo.load(tmp_path)
    assert 0 < max(wide) < 1000 * 64


def test_the_model_does_not_depend_on_its_files(tmp_path):
    write_checkpoint(decoder(), tmp_path)
    model = octavo.load(tmp_path)
    before = step(model)["logits"]
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert_same_bits(step(model)["logits"], before)


def test_what_cannot_be_frozen_is_dequantized_with_a_warning(tmp_path):
    casts = write_checkpoint(
        decoder(), tmp_path, chooses=lambda name: name in (WEIGHT, "lm_head.weight")
    )
    edit_tensors(tmp_path, lambda tensors: tensors.update({"stray.weight": torch.ones(2)}))
    with pytest.warns(UserWarning, match="octavo.load") as caught:
        model = octavo.load(tmp_path)
    messages = " ".join(str(each.message) for each in caught)
    assert "'stray.weight' found no place" in messages
    assert "'lm_head.weight' had to be dequantized" in messages
    assert frozen_names(model) == [WEIGHT.removesuffix(".weight")]
    assert_same_bits(model.lm_head.weight, real_values(casts["lm_head.weight"]).float())


@each("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_other_programs_save_it(tmp_path, encoding):
    write_checkpoint(decoder(), tmp_path, shards=2)
    expected = octavo.load(tmp_path)
    for path in tmp_path.glob("*.json"):
        document = json.loads(path.read_text()) | {"a later key": {"é": [None]}}
        document.get("quantization_config", {})["a later key"] = 1
        path.write_text(
            json.dumps(document, indent="\t", ensure_ascii=False), encoding, newline="\r\n"
        )
    assert_same_state(octavo.load(tmp_path), expected)


def test_a_name_on_the_hub_fetches_only_what_is_needed_from_one_revision(tmp_path):
    write_checkpoint(decoder(), tmp_path / "abc123", shards=2)
    with mock.patch("huggingface_hub.snapshot_download", return_value=tmp_path / "abc123") as fetch:
        assert octavo.load("someone/a-model").name_or_path == "someone/a-model"
    first, *later = (call.kwargs["revision"] for call in fetch.call_args_list)
    assert (first, set(later)) == (None, {"abc123"})
    patterns = [each for call in fetch.call_args_list for each in call.kwargs["allow_patterns"]]
    assert fetch.call_count == 3
    assert {"part-0.safetensors", "part-1.safetensors"} < set(patterns)
    assert not any(each.startswith("*") for each in patterns)
