"""FP8 checkpoints that are written here in plain PyTorch, and ways to change them."""

import json

import pytest
import torch

import emulation
from frozen import BLOCK

safetensors = pytest.importorskip("safetensors.torch")

WEIGHT = "model.layers.0.mlp.up_proj.weight"
# By blocks, only layers of whole blocks are written in FP8.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}


def compressed(strategy, is_dynamic=True, **more):
    inputs = _FP8 | {"strategy": "token" if is_dynamic else "tensor", "dynamic": is_dynamic}
    group = {"targets": ["Linear"], "weights": _FP8 | {"strategy": strategy, **more}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group | {"input_activations": inputs}},
        "ignore": ["lm_head"],
    }


def fp8(block, scheme="dynamic"):
    return {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": scheme}


# The settings, the weights' granularity, and the names of their scales and of their inputs'.
KINDS = {
    "channel": (compressed("channel"), "row", "weight_scale", None),
    "static": (compressed("tensor", False), "tensor", "weight_scale", "input_scale"),
    "block": (compressed("block", block_structure=[128, 128]), BLOCK, "weight_scale", None),
    "preset": (
        compressed("") | {"config_groups": {"FP8_DYNAMIC": ["Linear"]}},
        "row",
        "weight_scale",
        None,
    ),
    "deepseek": (fp8([128, 128]), BLOCK, "weight_scale_inv", None),
    "short names": (fp8([128, 128]), BLOCK, "scale", None),
    "fp8 of transformers": (fp8(None, "static"), "tensor", "weight_scale_inv", "activation_scale"),
    "fp8 of vllm": (fp8(None, "static"), "tensor", "weight_scale", "input_scale"),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        "row",
        "weight_scale",
        None,
    ),
}


def is_quantized(name):
    return name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


def read_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {
        name: each.clone() for file in files for name, each in safetensors.load_file(file).items()
    }


def fp8_layers(folder):
    """The last names of the layers whose weights are stored in FP8."""
    tensors = read_tensors(folder).items()
    return {name.split(".")[-2] for name, each in tensors if each.dtype == torch.float8_e4m3fn}


def write_tensors(folder, tensors, shards=1):
    """Tensors go to the shards in turn, so a weight and its scale lie apart."""
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    if shards == 1:
        return safetensors.save_file(tensors, folder / "model.safetensors")
    files = {name: f"part-{i % shards}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        safetensors.save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    return (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_tensors(folder, change):
    tensors = read_tensors(folder)
    change(tensors)
    write_tensors(folder, tensors)


def write_checkpoint(model, folder, kind="channel", shards=1, chooses=is_quantized):
    """Returns the cast of each weight, by its name in the files."""
    settings, granularity, scale_name, input_name = KINDS[kind]
    model.save_pretrained(folder)
    tensors, casts = read_tensors(folder), {}
    for name in filter(chooses, list(tensors)):
        casts[name] = cast = emulation.quantize(tensors[name], granularity)
        stem = name.removesuffix("weight")
        tensors[name], tensors[stem + scale_name] = cast.data, cast.scale
        if input_name:
            tensors[stem + input_name] = torch.rand(1) / 50 + 0.02
    write_tensors(folder, tensors, shards)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))
    return casts


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
