"""Checkpoints go both ways between Octavo and the implementations that others use."""

import itertools

import pytest
import torch
from packaging.version import Version

import emulation
import octavo
from checkpoints import WIDE
from checks import assert_same_bits
from decoders import converted, decoder, token_ids
from frozen import BLOCK, E4M3, assert_near, dequantized_twin, frozen, frozen_names
from mixtures import mixture
from samples import each

transformers = pytest.importorskip("transformers")
# A fault of 5.17 is gone in 5.27. The releases between may have it or not.
IS_OLDER = Version(transformers.__version__) < Version("5.27")

MODELS = {"llama": lambda: decoder(**WIDE), "mixtral": lambda: mixture(**WIDE)}


def skip_unless_readable(name):
    if name == "mixtral" and Version(transformers.__version__) < Version("5.17"):
        pytest.skip("transformers 5.4 can't read FP8 experts, and 5.17 can")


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
    skip_unless_readable(name)
    plain = MODELS[name]()
    octavo.save(frozen(plain, BLOCK), tmp_path, format="fp8")
    theirs = read_by_transformers(tmp_path, transformers.FineGrainedFP8Config(dequantize=True))
    assert_same_weights(theirs, dequantized_twin(plain, BLOCK))


# In this format, transformers has no experts by blocks.
@each("name, granularity", [*itertools.product(MODELS, ["tensor", "row"]), ("llama", BLOCK)])
def test_transformers_reads_our_compressed_tensors(tmp_path, name, granularity):
    pytest.importorskip("compressed_tensors")
    skip_unless_readable(name)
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


@each("recipe", ["rowwise", "tensorwise"])
@torch.no_grad()
def test_transformers_runs_a_mixture_that_was_trained_in_fp8(tmp_path, recipe):
    pytest.importorskip("compressed_tensors")
    skip_unless_readable("mixtral")
    plain = mixture(**WIDE, num_experts_per_tok=4)
    octavo.save(converted(plain, recipe), tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_near(theirs(token_ids()).logits, plain(token_ids()).logits, 14)


def test_transformers_generates_with_an_encoder_and_a_decoder(tmp_path):
    pytest.importorskip("compressed_tensors")
    sizes = {"vocab_size": 50, "d_model": 32, "d_ff": 48, "d_kv": 16, "num_layers": 1}
    plain = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    octavo.save(plain, tmp_path)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    options = {"max_new_tokens": 1, "decoder_start_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    actual, exact = (each.generate(token_ids(), **options).logits[0] for each in (theirs, plain))
    assert_near(actual, exact, 14)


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
