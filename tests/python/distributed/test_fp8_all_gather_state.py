"""What `enable_fp8_all_gather` does to parameters, and how they are copied, saved and loaded."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp._fully_shard._fsdp_init import _move_states_to_device

import octavo
from checks import assert_same_bits, pattern
from decoders import converted, decoder, step
from octavo.distributed import enable_fp8_all_gather
from parallel import (
    BF16,
    assert_all_same_bits,
    gathered_bytes,
    mesh_of_all,
    model_of,
    shard,
    split,
    train,
    whole,
)
from ranks import in_a_group
from samples import each, mlp


def replaced(model):
    before = {name: type(p) for name, p in model.named_parameters(remove_duplicate=False)}
    assert enable_fp8_all_gather(model) is model
    after = model.named_parameters(remove_duplicate=False)
    return [name for name, parameter in after if type(parameter) is not before[name]]


def enabled_mlp():
    return enable_fp8_all_gather(converted(mlp()))


class _ReadsAWeight(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.read = torch.nn.Linear(8, 8)

    def forward(self, x):
        return x @ self.read.weight


def test_it_replaces_only_weights_whose_values_nobody_needs():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    names = ["plain", "twin", "tied", "parametrized", "blockwise", "unconverted"]
    model = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in names})
    model.update({"embedding": torch.nn.Embedding(8, 8), "conv1d": conv1d(8, 8)})
    model.update({"sparse": octavo.nn.SparseMLP(8, 8), "reader": _ReadsAWeight()})
    model.twin.weight, model.tied.weight = model.plain.weight, model.embedding.weight
    torch.nn.utils.parametrizations.weight_norm(model.parametrized)
    octavo.convert(model, force=True, filter=lambda _, name: name != "unconverted")
    octavo.convert(model.blockwise, "blockwise")
    assert replaced(model) == ["plain.weight", "twin.weight"]
    assert model.twin.weight is model.plain.weight
    assert replaced(model) == []


def test_it_refuses_other_recipes_and_warns_if_it_has_nothing_to_do():
    with pytest.raises(ValueError, match=pattern("distributed.…is 'tensorwise'…be 'rowwise'")):
        enable_fp8_all_gather(converted(mlp(), "tensorwise"))
    with pytest.raises(TypeError, match=pattern("distributed.…model is a list")):
        enable_fp8_all_gather([])
    with pytest.warns(UserWarning, match="found no weight to gather in FP8"):
        assert replaced(mlp()) == []


def test_an_optimizer_gradients_and_hooks_from_before_go_on_working(device):
    models, x = [converted(mlp(device))], torch.randn(5, 24, device=device)
    models.append(copy.deepcopy(models[0]))
    for model, enable in zip(models, (enable_fp8_all_gather, id), strict=True):
        # On a GPU, PyTorch would batch only plain tensors, and round those otherwise.
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=False)
        model[0].weight.register_hook(torch.neg)
        model[2].weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", -p.grad))
        model[0].weight.label = "mine"
        for step_number in range(3):
            model(x).square().sum().backward()
            if step_number == 1:
                enable(model)
            optimizer.step()
        assert model[0].weight.label == "mine"
    assert_all_same_bits(*(list(model.state_dict().values()) for model in models))


def test_a_weight_that_a_graph_holds_is_refused():
    model = converted(mlp())
    y = model(torch.randn(5, 24, requires_grad=True))
    with pytest.raises(RuntimeError, match=pattern("distributed.…0.weight is held…after convert")):
        enable_fp8_all_gather(model)
    del y
    assert replaced(model) == ["0.weight", "2.weight"]


@each("fuse", [False, True])
def test_without_fsdp_the_model_runs_as_before(device, fuse):
    model = converted(decoder(attn_implementation="eager"), fuse=fuse)
    results = step(enable_fp8_all_gather(copy.deepcopy(model)).to(device))
    assert_all_same_bits(results.values(), step(model.to(device)).values())


@each("target", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_frozen_weight_stays_frozen_when_fsdp_moves_it(target):
    """`fully_shard` does this to a model that is still on the CPU."""
    model = enabled_mlp()
    model[0].requires_grad_(False)
    weights = [weight for weight in model.parameters() if weight.ndim == 2]
    trained = [weight.requires_grad for weight in weights]
    _move_states_to_device(weights, [], torch.device(target))
    assert {weight.device.type for weight in weights} == {target}
    assert [weight.requires_grad for weight in weights] == trained
    assert model[0].requires_grad_().weight.requires_grad


def test_the_state_dict_is_plain_and_shares_memory():
    model, plain = enabled_mlp(), mlp()
    state = model.state_dict()
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    plain.load_state_dict(state)
    assert_same_bits(plain[0].weight, state["0.weight"])
    state["0.weight"].zero_()
    assert not model[0].weight.any()
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight


def test_the_state_dict_can_be_taken_in_inference_mode():
    model = enabled_mlp()
    with torch.inference_mode():
        state = model.state_dict()
    assert_same_bits(state["0.weight"], model.state_dict()["0.weight"])


def test_a_detached_weight_is_saved_as_an_ordinary_tensor():
    model, file = enabled_mlp(), io.BytesIO()
    torch.save(model[0].weight.detach().clone(), file)
    assert b"octavo" not in file.getvalue()
    assert_same_bits(torch.load(io.BytesIO(file.getvalue())), model.state_dict()["0.weight"])


@in_a_group
def test_a_moving_average_loads_from_a_distributed_checkpoint(tmp_path):
    model = shard(enable_fp8_all_gather(converted(model_of("qwen2"))))
    average = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    dcp.save(average, checkpoint_id=tmp_path)
    loaded = {name: torch.zeros_like(weight) for name, weight in average.items()}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert_all_same_bits(map(whole, loaded.values()), map(whole, model.state_dict().values()))


def _pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _assigned(model):
    other = enabled_mlp()
    other.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return other


def _written_through_data(model):
    other = enabled_mlp()
    for target, source in zip(other.parameters(), model.state_dict().values(), strict=True):
        target.data = source.clone()
    return other


@each("copied", [copy.deepcopy, _pickled, _assigned, _written_through_data])
def test_a_copy_is_enabled_too_and_has_weights_of_its_own(copied):
    model, x = enabled_mlp(), torch.randn(5, 24)
    other, expected = copied(model), model(x)
    torch.nn.init.zeros_(model[0].weight)
    assert isinstance(other[0].weight, torch.nn.Parameter)
    assert other[0].weight.requires_grad
    assert replaced(other) == []
    assert_same_bits(other(x), expected)
    assert other.bfloat16().state_dict()["0.weight"].dtype == torch.bfloat16


def laid_out(model, layout):
    if layout == "split":
        return split(model, mesh_of_all())
    return shard(enable_fp8_all_gather(model) if layout == "fp8" else model, mp_policy=BF16)


@each("ranks", [2, 3])
@each(("saved", "loaded"), [("fp8", "fp8"), ("fp8", "sharded"), ("sharded", "fp8")])
@in_a_group
def test_training_resumes_from_a_distributed_checkpoint(ranks, saved, loaded, tmp_path):
    models = [converted(model_of("mixtral", num_hidden_layers=1)) for _ in range(2)]
    first, second = map(laid_out, models, (saved, loaded))
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-2) for model in (first, second)]
    train(first, optimizers[0], seeds=[0])
    dcp.save(dict(enumerate(get_state_dict(first, optimizers[0]))), checkpoint_id=tmp_path)

    state = dict(enumerate(get_state_dict(second, optimizers[1])))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(second, optimizers[1], model_state_dict=state[0], optim_state_dict=state[1])
    assert_all_same_bits(train(second, optimizers[1], [1]), train(first, optimizers[0], [1]))


@each(("saved", "loaded"), [("fp8", "split"), ("split", "fp8")])
@in_a_group
def test_a_checkpoint_loads_into_another_layout_and_into_one_process(saved, loaded, tmp_path):
    original = model_of("qwen2")
    dcp.save(laid_out(converted(original), saved).state_dict(), checkpoint_id=tmp_path)
    other, unconverted = laid_out(converted(model_of("qwen2")), loaded), model_of("qwen2")
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    dcp.load(unconverted.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    for model in (other, unconverted):
        assert_all_same_bits(map(whole, model.parameters()), list(original.parameters()))


@each("ranks", [3])
@each("manner", ["to_empty", "assign"])
@in_a_group
def test_a_model_from_the_meta_device_gathers_in_fp8(ranks, manner):
    original = converted(model_of("mistral"))
    model = laid_out(copy.deepcopy(original).to("meta"), "fp8")
    expected = laid_out(original, "fp8")
    if manner == "to_empty":
        model.to_empty(device="cpu")
        full = StateDictOptions(full_state_dict=True)
        set_model_state_dict(model, get_model_state_dict(expected, options=full), options=full)
    else:
        model.load_state_dict(copy.deepcopy(expected.state_dict()), assign=True)
    model.model.rotary_emb = expected.model.rotary_emb
    results, sent = [], []
    for each_model in (model, expected):
        with gathered_bytes() as sizes:
            results.append(train(each_model))
        sent.append(sizes)
    assert sent[0] == sent[1]
    assert_all_same_bits(*results)
