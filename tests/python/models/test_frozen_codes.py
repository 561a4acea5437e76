"""Other code never takes a frozen weight's codes for its values."""

import copy
import io
import weakref

import pytest
import torch
from torch.nn import Linear, Parameter, Sequential, functional

import octavo
from checks import assert_same_bits, pattern
from decoders import converted, decoder, token_ids
from fresh_process import output_of
from frozen import E4M3, assert_near, frozen
from mixtures import experts_of, mixture
from samples import each

REFUSAL = pattern("freeze: …octavo.unfreeze")

USES = {
    "linear": lambda w, x: functional.linear(x, w),
    "to": lambda w, x: w.to(x.dtype),
    "to like": lambda w, x: w.to(x),
    "float": lambda w, x: w.float(),
    "data": lambda w, x: w.data.half(),
    "detach": lambda w, x: w.detach().clone().cpu().double(),
    "transpose": lambda w, x: x @ w.T,
    "slice": lambda w, x: w[1:3].reshape(-1).type_as(x),
    "index": lambda w, x: w[[0, 2]],
    "cat": lambda w, x: torch.cat([w, w]).float(),
    "parameter": lambda w, x: Parameter(w).float(),
    "copy from": lambda w, x: x.copy_(w),
    "as_tensor": lambda w, x: torch.as_tensor(w, dtype=x.dtype),
    "item": lambda w, x: w[0, 0].item(),
    "tolist": lambda w, x: w.tolist(),
    "numpy": lambda w, x: w.numpy(),
    "norm": lambda w, x: w.norm(),
    "octavo": lambda w, x: octavo.linear(x, w),
    "copy into": lambda w, x: w.copy_(x),
    "copy of a cast": lambda w, x: w.data.copy_(x.to(w.dtype)),
    "add into": lambda w, x: w.data.add_(x),
    "set item": lambda w, x: w.__setitem__(0, 1.0),
    "set data": lambda w, x: setattr(w, "data", x),
    "set data to a cast": lambda w, x: setattr(w, "data", x.to(w.dtype)),
    "init": lambda w, x: torch.nn.init.xavier_uniform_(w),
    "zeros": lambda w, x: torch.nn.init.zeros_(w),
}


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each("mode", [torch.enable_grad, torch.inference_mode])
@each("use", list(USES))
def test_a_use_of_the_weight_is_refused_and_changes_nothing(device, use, mode):
    layer, x = frozen(Linear(16, 16, device=device)), torch.randn(16, 16, device=device)
    before = layer(x)
    with mode(), pytest.raises(RuntimeError, match=REFUSAL):
        USES[use](layer.weight, x)
    assert_same_bits(layer(x), before)


def test_a_product_under_autocast_is_refused(device):
    layer = frozen(Linear(16, 16, device=device))
    with torch.autocast(device), pytest.raises(RuntimeError, match=REFUSAL):
        functional.linear(torch.ones(2, 16, device=device), layer.weight)


def test_codes_never_meet_another_layers_scales():
    layer, other = frozen(Linear(16, 16)), frozen(Linear(16, 16))
    for weight in other.weight, Parameter(torch.ones(16, 16)):
        with pytest.raises(RuntimeError, match=REFUSAL):
            layer.weight = weight
    with pytest.raises(RuntimeError, match=REFUSAL):
        layer.weight.copy_(other.weight)
    layer.load_state_dict(other.state_dict())
    assert_same_bits(layer(torch.eye(16)), other(torch.eye(16)))


@each(
    "again",
    [
        copy.deepcopy,
        pickled,
        lambda layer: layer.half().float(),
        lambda layer: layer.to("meta").to_empty(device="cpu"),
    ],
)
@each("assign", [False, True])
def test_the_guard_outlasts_copies_moves_and_loading(again, assign):
    source, x = frozen(Linear(20, 16)), torch.randn(3, 20)
    layer = again(frozen(Linear(20, 16)))
    layer.load_state_dict(state := source.state_dict(), assign=assign)
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    assert isinstance(layer.weight, Parameter)
    assert_same_bits(layer(x), source(x))
    with pytest.raises(RuntimeError, match=REFUSAL):
        layer.weight.float()


def test_it_is_frozen_moved_and_loaded_in_inference_mode():
    plain, x = Linear(20, 16), torch.randn(3, 20)
    with torch.inference_mode():
        layer = copy.deepcopy(frozen(plain)).float()
        layer.load_state_dict(frozen(plain).state_dict())
        y = layer(x)
    assert_same_bits(y, frozen(plain)(x))


def test_the_codes_can_be_read_on_purpose():
    layer = frozen(plain := Linear(16, 16))
    expected = octavo.quantize(plain.weight)
    assert torch.equal(layer.weight.view(torch.uint8), expected.data.view(torch.uint8))
    values = octavo.Quantized(layer.weight, layer.weight_scale, "row").dequantize()
    assert_same_bits(values, expected.dequantize())


def test_a_tied_weight_moves_as_one_even_after_compiling(device):
    model, x = Sequential(Linear(16, 16), Linear(16, 16)), torch.randn(3, 16)
    model[1].weight = model[0].weight
    before = torch.compile(octavo.freeze(model), backend="aot_eager", fullgraph=True)(x)
    weight = model[0].weight
    model.to(device, torch.float32)
    assert model[1].weight is model[0].weight is weight
    assert_near(model(x.to(device)), before, 25)


def test_an_input_cast_to_the_weights_dtype_is_refused():
    layer = frozen(Linear(16, 16))
    with pytest.raises(TypeError, match=REFUSAL):
        layer(torch.ones(2, 16).to(layer.weight.dtype))


def test_a_model_does_not_give_fp8_as_its_dtype():
    model = frozen(decoder().bfloat16())
    del model.model.embed_tokens
    assert next(model.parameters()).dtype == E4M3
    assert model.dtype == torch.bfloat16
    assert next(frozen(Linear(16, 16).half()).parameters()).dtype == torch.float16


@each("offload", ["cpu", "disk"])
def test_accelerate_offloads_it(device, offload, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, ids = frozen(mixture(device=device), fuse=False), token_ids(device)
    with torch.no_grad():
        expected = model(ids).logits
        if offload == "cpu":
            accelerate.cpu_offload(model, device)
        else:
            accelerate.disk_offload(model, tmp_path, device)
        for _ in range(2):
            assert_same_bits(model(ids).logits, expected)
    with pytest.raises(RuntimeError, match=REFUSAL):
        experts_of(model).down_proj.float()


def test_a_skeleton_is_frozen_among_accelerates_empty_weights():
    source, x = frozen(Linear(16, 16)), torch.randn(3, 16)
    with pytest.importorskip("accelerate").init_empty_weights():
        layer = octavo.freeze(Linear(16, 16))
    layer.load_state_dict(source.state_dict(), assign=True)
    assert_same_bits(layer(x), source(x))


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def with_adapter(peft, model, kind, options):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, getattr(peft, kind)(target_modules=["0"], **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


@each(
    "kind, options, reads_weight",
    [
        ("LoraConfig", {}, False),
        ("LoHaConfig", {}, False),
        ("IA3Config", {"feedforward_modules": ["0"]}, False),
        ("OFTConfig", {"r": 0, "oft_block_size": 8}, False),
        ("VeraConfig", {"r": 4}, False),
        ("LoraConfig", {"use_dora": True}, True),
        ("HRAConfig", {}, True),
    ],
)
def test_an_adapter_is_right_or_refused_and_merges_once_unfrozen(peft, kind, options, reads_weight):
    model, x = frozen(converted(Sequential(Linear(32, 48)))), torch.randn(5, 32)
    plain = octavo.unfreeze(copy.deepcopy(model))
    twin = with_adapter(peft, converted(plain), kind, options)
    if reads_weight:
        with pytest.raises(RuntimeError, match=REFUSAL):
            with_adapter(peft, model, kind, options)(x)
        return
    model = with_adapter(peft, model, kind, options)
    assert_same_bits(model(x), twin(x))
    for is_safe in False, True:
        with pytest.raises(RuntimeError, match=REFUSAL):
            model.merge_adapter(safe_merge=is_safe)
    merged = octavo.unfreeze(model).merge_and_unload()
    assert_near(merged(x), with_adapter(peft, plain, kind, options)(x), 80)


def test_lora_on_experts_works_once_the_compiler_has_seen_their_weights(peft):
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(frozen(mixture()), config)
    expected = model(token_ids()).logits
    # As Dynamo keeps.
    references = [weakref.ref(each) for each in model.parameters()]
    assert_same_bits(model(token_ids()).logits, expected)
    assert all(each() is not None for each in references)


def test_save_pretrained_writes_adapters_but_never_codes_as_values(peft, tmp_path):
    original, parent = frozen(decoder()), decoder()
    octavo.freeze(parent.model.layers[0].mlp.up_proj)
    copies = [copy.deepcopy(original), pickled(original)]
    for model in original, original.model, parent, *copies:
        for options in {}, {"state_dict": model.state_dict()}:
            with pytest.raises(RuntimeError, match=pattern("freeze: save_pretrained…octavo.save")):
                model.save_pretrained(tmp_path, **options)
    assert list(tmp_path.iterdir()) == []
    is_alive = weakref.ref(original)
    del original
    assert is_alive() is None
    for number, model in enumerate(copies):
        model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
        model.save_pretrained(tmp_path / str(number))
        written = (tmp_path / str(number)).glob("*.safetensors")
        assert [path.name for path in written] == ["adapter_model.safetensors"]


def test_accelerate_saves_no_frozen_model_of_transformers(tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator
    # The check needs no instance, and making one would change the state of the whole process.
    with pytest.raises(RuntimeError, match=pattern("freeze: Accelerator.save_model…octavo.save")):
        accelerator.save_model(None, frozen(decoder()), tmp_path)


def test_a_saver_that_is_imported_later_is_guarded_too(tmp_path):
    pytest.importorskip("huggingface_hub")
    program = f"""
        import torch
        import octavo

        layer = octavo.freeze(torch.nn.Linear(16, 16))
        from huggingface_hub import PyTorchModelHubMixin

        class Parent(torch.nn.Sequential, PyTorchModelHubMixin):
            pass

        try:
            Parent(layer).save_pretrained({str(tmp_path)!r})
        except RuntimeError as error:
            print(error)
    """
    assert output_of(program)[0].startswith("octavo.freeze: save_pretrained")
