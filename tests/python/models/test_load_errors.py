"""A damaged checkpoint gets an error that names the file and the tensor."""

import json
import math
import os
import shutil

import pytest
import torch

import octavo
from checkpoints import WEIGHT, compressed, edit_json, edit_tensors, fp8, write_checkpoint
from checks import pattern
from decoders import decoder
from mixtures import mixture
from octavo._models.checkpoint import config, json_file, shards
from samples import each

SCALE = f"{WEIGHT}_scale"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    for name, count in [("single", 1), ("sharded", 2)]:
        write_checkpoint(decoder(), root / name, shards=count)
    return root


@pytest.fixture
def single(originals, tmp_path):
    return shutil.copytree(originals / "single", tmp_path / "model")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "model")


def assert_refused(folder, message):
    with pytest.raises(ValueError, match=pattern(f"load: {folder}{message}")):
        octavo.load(folder)


def replacing(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name])})


DAMAGED_TENSORS = {
    f"{SCALE} has the shape [1, 96], but a weight of [96, 64] needs [96, 1] by 'row'": replacing(
        SCALE, lambda s: s.reshape(1, -1)
    ),
    f"{SCALE} has the shape [1], but": replacing(SCALE, lambda s: s[0]),
    f"{SCALE} has a value that is not finite": lambda tensors: tensors[SCALE][5].fill_(math.nan),
    f"{SCALE} has a value that is not": lambda tensors: tensors[SCALE][95].fill_(math.inf),
    f"{SCALE} has a value that is not positive": lambda tensors: tensors[SCALE][5].zero_(),
    f"{SCALE} has a value that is not positive, for": lambda tensors: tensors[SCALE][95].neg_(),
    f"{WEIGHT} has a NaN": lambda tensors: tensors[WEIGHT].view(torch.uint8)[3, 4].fill_(0x7F),
    f"{WEIGHT} has a NaN;": lambda tensors: tensors[WEIGHT].view(torch.uint8)[95, 63].fill_(0xFF),
    "…up_proj.pre_quant_scale is part of a quantization": lambda tensors: tensors.update(
        {WEIGHT.replace("weight", "pre_quant_scale"): torch.full((64,), 2.0)}
    ),
    f"{SCALE} is I32, but a scale must be a float": replacing(SCALE, torch.Tensor.int),
    f"{WEIGHT} is FP8, but there is no {SCALE}": lambda tensors: tensors.pop(SCALE),
    f"{WEIGHT} is BF16, but beside {SCALE}": replacing(WEIGHT, torch.Tensor.bfloat16),
    f"{WEIGHT} is F8_E5M2": replacing(WEIGHT, lambda w: w.to(torch.float8_e5m2)),
    f"{WEIGHT} has the shape [64, 96], but the config's model needs [96, 64]": replacing(
        WEIGHT, lambda w: w.reshape(64, 96)
    ),
    "model.norm.weight has the shape [1], but": replacing("model.norm.weight", lambda w: w[:1]),
    "model.norm.weight is torch.int64": replacing("model.norm.weight", torch.Tensor.long),
    "…has the same place in the model": lambda tensors: tensors.update(
        {"norm.weight": torch.ones(64)}
    ),
}


@each("message", list(DAMAGED_TENSORS))
def test_a_damaged_tensor(single, message):
    edit_tensors(single, DAMAGED_TENSORS[message])
    assert_refused(single, f"/model.safetensors: {message}")


def test_a_missing_tensor(single):
    edit_tensors(single, lambda tensors: tensors.pop("model.norm.weight"))
    assert_refused(single, "/model.safetensors has no model.norm.weight")


def test_a_missing_expert(tmp_path):
    write_checkpoint(mixture(), tmp_path)
    stem = "model.layers.0.block_sparse_moe.experts.1.w3"
    edit_tensors(
        tmp_path,
        lambda tensors: [tensors.pop(f"{stem}.{each}") for each in ("weight", "weight_scale")],
    )
    assert_refused(tmp_path, "/model.safetensors: …is one of 7 matrices…expert 1 lacks one")


@each(
    "value, message", [(None, "has static input scales"), (0.0, "has a value that is not positive")]
)
def test_a_bad_static_scale(tmp_path, value, message):
    write_checkpoint(decoder(), tmp_path, "static")
    name = WEIGHT.replace("weight", "input_scale")
    edit_tensors(
        tmp_path, lambda tensors: tensors.pop(name) if value is None else tensors[name].fill_(value)
    )
    assert_refused(tmp_path, f"/model.safetensors: model.layers.0.mlp.up_proj.…{message}")


def test_a_missing_shard(sharded):
    (sharded / "part-0.safetensors").unlink()
    assert_refused(sharded, "/part-0.safetensors is missing, and should hold lm_head.weight")


@each(
    "kept, message",
    [
        (-1, "is cut off, from the tensor model."),
        (20, "is not a whole…lm_head.weight"),
        (0, "is not a whole"),
    ],
)
def test_a_cut_file(sharded, kept, message):
    path = sharded / "part-0.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(sharded, f"/part-0.safetensors {message}")


@each("file", ["../other.safetensors", "/other.safetensors", "a/../../b", "..\\b", "", "a\0b", 7])
def test_an_index_that_points_outside(sharded, file):
    shutil.copy(sharded / "part-0.safetensors", sharded.parent / "other.safetensors")
    edit_json(sharded / INDEX, lambda index: index["weight_map"].update({WEIGHT: file}))
    assert_refused(sharded, f"/{INDEX}: it puts {WEIGHT} in {file!r}, which is no file inside")


def test_a_name_that_no_file_can_have(sharded):
    edit_json(sharded / INDEX, lambda index: index["weight_map"].update({WEIGHT: "x" * 300}))
    assert_refused(sharded, f"/xxx… is missing, and should hold {WEIGHT}")


def test_an_index_that_is_wrong_about_a_tensor(sharded):
    edit_json(
        sharded / INDEX,
        lambda index: index["weight_map"].update({"a\x1b[2J": "part-1.safetensors"}),
    )
    assert_refused(sharded, "/part-1.safetensors lacks a\\x1b[2J")


def with_weights(**changes):
    settings = compressed("channel")
    settings["config_groups"]["group_0"]["weights"] |= changes
    return settings


UNKNOWN_SCHEMES = {
    "it has no quantization_config to say how…is scaled, which is FP8": None,
    "quantization_config.quant_algo is 'nvfp4'": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
    },
    "quantization_config is 'fp8', but must be an object": "fp8",
    "quantization_config.quant_method is 'awq', but must be": {"quant_method": "awq"},
    "quantization_config.quant_method is ''": {},
    "quantization_config.weight_block_size is [64, 64]": fp8([64, 64]),
    "quantization_config.fmt is 'e5m2'": fp8(None) | {"fmt": "e5m2"},
    "quantization_config.activation_scale_ub is -1": {
        "quant_method": "fbgemm_fp8",
        "activation_scale_ub": -1,
    },
    "quantization_config.format is 'pack-quantized'": compressed("channel")
    | {"format": "pack-quantized"},
    "quantization_config has a transform_config": compressed("channel")
    | {"transform_config": {"a": 1}},
    "…group_0.weights.type is 'int'": with_weights(type="int"),
    "…group_0.weights.num_bits is 4": with_weights(num_bits=4),
    "…group_0.weights.symmetric is False": with_weights(symmetric=False),
    "…group_0.weights.strategy is 'group'": with_weights(strategy="group"),
    "…config_groups.W4A16 is a preset": compressed("") | {"config_groups": {"W4A16": ["Linear"]}},
}


@each("message", list(UNKNOWN_SCHEMES))
def test_an_unknown_scheme(single, message):
    edit_json(
        single / "config.json", lambda c: c.update(quantization_config=UNKNOWN_SCHEMES[message])
    )
    assert_refused(single, f"/config.json: {message}")


@each("name, most", [("config.json", config.MAX_BYTES), (INDEX, shards.MAX_INDEX_BYTES)])
def test_json_past_its_limits(sharded, name, most):
    text = (sharded / name).read_text()
    for depth in (json_file.MAX_DEPTH, 100_000):
        (sharded / name).write_text(f'{text[:-1]}, "deep": {"[" * depth}{"]" * depth}}}')
        assert_refused(sharded, f"/{name}: it is nested more than 64 deep")
    os.truncate(sharded / name, 16 * most)
    assert_refused(sharded, f"/{name}: it is larger than")
    (sharded / name).write_text(text[:-1])
    assert_refused(sharded, f"/{name}: it is not valid JSON")


def test_a_float_checkpoint(tmp_path):
    decoder().save_pretrained(tmp_path)
    assert_refused(tmp_path, "/config.json: it has no quantization_config, so this is no FP8")


def test_an_adapter_that_transformers_would_apply(single):
    (single / "adapter_config.json").write_text("{}")
    assert_refused(single, "/adapter_config.json belongs to an adapter")


def test_pickles_are_never_opened(single):
    (single / "model.safetensors").rename(single / "pytorch_model.bin")
    assert_refused(single, " has neither model.safetensors nor…pickled weights are never read")


def test_the_checkpoints_code_is_never_run(single):
    (single / "custom.py").write_text(f"open({str(single / 'ran')!r}, 'w')")
    fields = json.loads((single / "config.json").read_text())
    fields["auto_map"] = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "custom.Model")
    (single / "config.json").write_text(
        json.dumps(fields | {"attn_implementation": "someone/kernel"})
    )
    assert octavo.load(single).config._attn_implementation == "sdpa"
    own = {"model_type": "custom", "architectures": ["CustomForCausalLM"]}
    (single / "config.json").write_text(json.dumps(fields | own))
    assert_refused(single, "/config.json: …own code is never run")
    assert not (single / "ran").exists()


def test_bad_arguments(single):
    assert_refused(single / "nothing", " does not exist")
    assert_refused(single / "config.json", " is not a folder")
    with pytest.raises(TypeError, match=pattern("load: dtype is torch.float8_e4m3fn")):
        octavo.load(single, dtype=torch.float8_e4m3fn)
    with pytest.raises(TypeError, match=pattern("load: folder_or_hub_name is a NoneType")):
        octavo.load(None)
    with pytest.raises(ValueError, match=pattern("load: device is 'auto', but must be one device")):
        octavo.load(single, device="auto")
