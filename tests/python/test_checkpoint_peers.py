"""Checkpoints go both ways between Octavo and the implementations that others use."""

import itertools

import pytest
import torch
from packaging.version import Version

import emulation
import octavo
from checks import assert_same_bits
from decoders import decoder, token_ids
from frozen import BLOCK, E4M3, assert_near, dequantized_twin, frozen, frozen_names
from mixtures import mixture
from samples import each

transformers = pytest.importorskip("transformers")
# Two faults of 5.17 are gone in 5.27. The releases between may have them or not.
IS_OLDER = Version(transformers.__version__) < Version("5.27")

# The peers take only whole blocks.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
MODELS = {"llama": lambda: decoder(**WIDE), "mixtral": lambda: mixture(**WIDE)}


def assert_same_weights(actual, expected):
    state = actual.state_dict()
    for name, tensor in expected.state_dict().items():
        assert_same_bits(state[name], tensor, name)


def read_by_transformers(folder, settings):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=settings
    )


@each("name", list(MODELS))
def test_transformers_reads_our_blocks(tmp_path, name):
    plain = MODELS[name]()
    octavo.save(frozen(plain, BLOCK), tmp_path, format="fp8")
    theirs = read_by_transformers(tmp_path, transformers.FineGrainedFP8Config(dequantize=True))
    assert_same_weights(theirs, dequantized_twin(plain, BLOCK))


# In this format, transformers has no experts by blocks.
@each("name, granularity", [*itertools.product(MODELS, ["tensor", "row"]), ("llama", BLOCK)])
def test_transformers_reads_our_compressed_tensors(tmp_path, name, granularity):
    pytest.importorskip("compressed_tensors")
    plain = MODELS[name]()
    octavo.save(frozen(plain, granularity), tmp_path)
    theirs = read_by_transformers(
        tmp_path, transformers.CompressedTensorsConfig(run_compressed=False)
    )
    expected = dequantized_twin(plain, granularity)
    if IS_OLDER and name == "mixtral":
        # It dequantizes experts to bf16, whatever it is asked for.
        for own, read in zip(expected.model.layers, theirs.model.layers, strict=True):
            own.mlp.experts.to(read.mlp.experts.down_proj.dtype)
    assert_same_weights(theirs, expected)


@torch.no_grad()
def test_transformers_runs_what_we_save_without_being_told_its_format(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = frozen(decoder())
    octavo.save(model, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_near(theirs(token_ids()).logits, model(token_ids()).logits, 20)


def test_transformers_fails_on_a_conv1d_rather_than_misread_it(tmp_path):
    with pytest.warns(UserWarning, match="only octavo.load reads the result"):
        octavo.save(decoder("gpt2", hidden_size=128), tmp_path, format="fp8")
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    with pytest.raises(RuntimeError, match=r"mismatched_sizes|shapes cannot be multiplied"):
        theirs = read_by_transformers(tmp_path, settings)
        if IS_OLDER:
            # It takes weights of the wrong shape, and fails only when it runs them.
            theirs(token_ids())


@each("width", [192, 320])
def test_blocks_that_transformers_would_misread_get_a_warning(tmp_path, width):
    with pytest.warns(UserWarning, match="some widths aren't multiples of 128"):
        octavo.save(decoder(**{**WIDE, "intermediate_size": width}), tmp_path, format="fp8")


def calibrate(layer, granularity):
    """What a calibration would find, in the parameters that the package has made for it."""
    layer.weight_scale.data.copy_(emulation.quantize(layer.weight, granularity).scale)
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.03)


@each("preset, granularity", [("FP8", "tensor"), ("FP8_DYNAMIC", "row"), ("FP8_BLOCK", BLOCK)])
def test_we_read_what_the_compressed_tensors_package_saves(tmp_path, preset, granularity):
    package = pytest.importorskip("compressed_tensors.quantization")
    compressors = pytest.importorskip("compressed_tensors.compressors")
    theirs = decoder(**WIDE)
    settings = package.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    package.apply_quantization_config(theirs, settings)
    layers = {name: each for name, each in theirs.named_modules() if hasattr(each, "weight_scale")}
    for layer in layers.values():
        calibrate(layer, granularity)
    compressor = compressors.ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    theirs.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(theirs)

    ours = octavo.load(tmp_path)
    assert frozen_names(ours) == list(layers)
    for name, layer in layers.items():
        own = ours.get_submodule(name)
        assert own.weight.dtype == E4M3
        assert_same_bits(
            octavo.Quantized(own.weight, own.weight_scale, granularity).dequantize(), layer.weight
        )
        assert hasattr(own, "input_scale") == (preset == "FP8")
