"""`optim.AdamW` as a `torch.optim.Optimizer`."""

import pytest
import torch

import octavo
from checks import assert_same_bits, pattern
from decoders import converted, decoder
from octavo.optim import AdamW
from optimizers import (
    BF16,
    assert_as_on_the_cpu,
    assert_same_run,
    copies,
    moments,
    parameter,
    take_steps,
)
from samples import each


def two_forms(device="cpu", dtype=BF16):
    return [parameter(*shape, dtype=dtype, device=device) for shape in [(32, 256), (100,)]]


def test_more_parameters_than_one_launch_holds(device):
    shapes = [(33 + number % 5, 128) if number % 2 else (number,) for number in range(300)]
    assert_as_on_the_cpu([parameter(*shape, device=device) for shape in shapes], steps=1)


def test_groups_and_a_scheduler_act_as_in_pytorch(device):
    def run(kind, weights):
        groups = [
            {"params": weights[:1], "weight_decay": 0.5},
            {"params": weights[1:2], "eps": 0.1},
        ]
        optimizer = kind(groups)
        optimizer.add_param_group({"params": weights[2:], "betas": (0.5, 0.9)})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01, 0.03], 20)
        for step in range(19):
            take_steps(optimizer, [step])
            scheduler.step()
        return weights

    weights = [parameter(50, dtype=torch.float32, device=device) for _ in range(3)]
    theirs = run(torch.optim.AdamW, copies(weights))
    torch.testing.assert_close(run(AdamW, weights), theirs, rtol=1e-5, atol=1e-5)


def test_a_parameter_without_a_gradient_waits_and_keeps_its_own_count(device):
    weights = two_forms(device)
    ours, theirs = AdamW(weights), AdamW(copies(weights))
    weights[1].grad = torch.ones_like(weights[1])
    ours.step()
    assert list(ours.state) == [weights[1]]
    for optimizer in (ours, theirs):
        take_steps(optimizer, range(2))
    assert [int(ours.state[weight]["step"]) for weight in weights] == [2, 3]
    assert_same_bits(weights[0].detach(), theirs.param_groups[0]["params"][0].detach())


@each("dtype", [BF16, torch.float16, torch.float32])
@each("layout", ["contiguous", "transposed", "repeated"])
def test_a_gradient_may_have_another_dtype_and_other_strides(device, layout, dtype):
    ours = [parameter(32, 256, device=device)]
    theirs, optimizers = copies(ours), []
    values = torch.randint(-99, 99, (1, 256)).to(ours[0]).expand(32, 256)
    ours[0].grad_dtype = None
    ours[0].grad = {
        "contiguous": values.to(dtype).contiguous(),
        "transposed": values.to(dtype).T.contiguous().T,
        "repeated": values[:1].to(dtype).expand(32, 256),
    }[layout]
    theirs[0].grad = values.contiguous()
    for weights in (ours, theirs):
        optimizers.append(AdamW(weights))
        optimizers[-1].step()
    assert_same_run(*optimizers)


def test_a_learning_rate_may_be_a_tensor(device):
    weights = two_forms(device)
    plain = take_steps(AdamW(copies(weights), 0.25), range(2))
    rate = torch.tensor(0.25, dtype=torch.float64, device=device)
    assert_same_run(take_steps(AdamW(weights, rate), range(2)), plain)


@each("unscales_first", [False, True])
def test_a_grad_scaler_unscales_and_skips_a_step_that_overflowed(device, unscales_first):
    weights = two_forms(device, torch.float32)
    plain = AdamW(copies(weights), eps=1.0)
    optimizer, scaler = AdamW(weights, eps=1.0), torch.amp.GradScaler(device, 1024.0)
    for factor in (torch.inf, 1.0, torch.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale(sum(weight.square().sum() for weight in weights) * factor).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    for factor in (1.0, 2.0):
        for weight in plain.param_groups[0]["params"]:
            weight.grad = 2 * factor * weight.detach()
        plain.step()
    assert scaler.get_scale() == 256
    assert_same_run(optimizer, plain)


def test_a_closure_runs_with_gradients_and_a_saved_weight_is_known_to_be_stale(device):
    weights = two_forms(device)
    losses = []

    def closure():
        losses.append(weights[0].square().sum())
        losses[0].backward(retain_graph=True)
        return losses[0]

    with torch.no_grad():
        assert AdamW(weights).step(closure) is losses[0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[0].backward()


def test_a_compiled_step_has_the_same_bits(device):
    weights = two_forms(device)
    plain, compiled = AdamW(copies(weights)), AdamW(weights)
    compiled.step = torch.compile(compiled.step, backend="eager")
    assert_same_run(take_steps(compiled, range(3)), take_steps(plain, range(3)))


@each("in_backward", [False, True])
def test_a_trainer_resumes_a_converted_model_to_the_bit(device, in_backward, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    def train(folder, checkpoint=None):
        model = converted(decoder().to(BF16))
        model.set_attn_implementation("eager")
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            max_grad_norm=0.0 if in_backward else 1.0,
            report_to="none",
            disable_tqdm=True,
            use_cpu=device == "cpu",
        )
        tokens = torch.arange(16)
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": tokens + i, "labels": tokens + i} for i in range(8)],
            optimizer_cls_and_kwargs=(AdamW, {"lr": 1e-2, "step_in_backward": in_backward}),
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer.optimizer.optimizer

    whole = train("whole")
    assert all(state["step"] == 4 for state in whole.state.values())
    assert any("exp_avg_codes" in state for state in whole.state.values())
    assert_same_run(train("resumed", str(tmp_path / "whole/checkpoint-2")), whole)


@pytest.mark.gpu
def test_a_captured_step_follows_the_count_the_rate_and_the_gradients():
    weights = two_forms("cuda")
    plain = take_steps(AdamW(copies(weights), 0.5), [0])
    optimizer = take_steps(AdamW(weights, torch.tensor(0.5, device="cuda")), [0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for step in (1, 2, 3):
        plain.param_groups[0]["lr"] = 0.5**step
        optimizer.param_groups[0]["lr"].fill_(0.5**step)
        take_steps(plain, [step])
        for weight, twin in zip(weights, plain.param_groups[0]["params"], strict=True):
            weight.grad.copy_(twin.grad)
        graph.replay()
    assert_same_run(optimizer, plain)


@pytest.mark.gpu
def test_a_first_step_cannot_be_captured():
    (weight, _) = two_forms("cuda")
    weight.grad = torch.ones_like(weight)
    optimizer = AdamW([weight])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        weight.grad.mul_(2)
        with pytest.raises(RuntimeError, match="take a step before the capture"):
            optimizer.step()


@pytest.mark.gpu
def test_a_scaled_step_never_waits_and_may_span_devices():
    weights = two_forms("cuda", torch.float32)
    optimizer, scaler = AdamW(weights), torch.amp.GradScaler()
    scaler.scale(sum(weight.sum() for weight in weights)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.step(optimizer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert moments(optimizer.state[weights[1]])[0].mean() == pytest.approx(0.1)
    assert_as_on_the_cpu(two_forms("cuda") + two_forms("cpu"))


@pytest.mark.gpu
@each("shape", [(2**19 + 128, 4096), (2**31 + 2**19,)])
def test_more_than_2_to_the_31_elements(shape):
    weight = torch.nn.Parameter(torch.zeros(shape, dtype=BF16, device="cuda"))
    weight.grad = torch.ones_like(weight)
    weight.grad.view(-1)[2**31 :] = -2
    optimizer = AdamW([weight], 1.0, weight_decay=0)
    for _ in range(2):
        optimizer.step()
    parts = weight.detach().view(-1).split(2**31)
    for part, expected in zip(parts, (-2, 2), strict=True):
        assert [float(end) for end in part.aminmax()] == pytest.approx([expected] * 2, rel=0.1)


@each(
    "options, error, message",
    [
        ({"lr": -1}, ValueError, "lr is -1.0, but must be at least 0 and finite"),
        ({"lr": "1e-3"}, TypeError, "lr is a str, but must be a number"),
        ({"eps": torch.nan}, ValueError, "eps is nan"),
        ({"weight_decay": torch.inf}, ValueError, "weight_decay is inf"),
        ({"betas": (0.9, 1.0)}, ValueError, "betas[1] is 1.0, but must be at least 0 and below 1"),
        ({"betas": 0.9}, TypeError, "betas is 0.9, but must be two numbers"),
        ({"seed": 0.5}, TypeError, "seed is a float, but must be an int"),
    ],
)
def test_a_wrong_setting_is_refused_for_all_and_for_a_group(options, error, message):
    with pytest.raises(error, match=pattern(f"optim.AdamW: {message}")):
        AdamW(two_forms(), **options)
    with pytest.raises(error, match=pattern(f"optim.AdamW: …{message}")):
        AdamW([{"params": two_forms(), **options}])


def test_what_it_cannot_update_is_refused_before_any_weight_changes():
    weights = two_forms()
    (before, _) = copies(weights)
    with pytest.raises(ValueError, match="holds a parameter twice"), pytest.warns(UserWarning):
        AdamW(weights * 2)
    with pytest.raises(ValueError, match="has maximize=True"):
        AdamW([{"params": weights, "maximize": True}])
    with pytest.raises(TypeError, match=r"parameter 2 is torch\.float64"):
        take_steps(AdamW([*weights, parameter(3, dtype=torch.float64)]), [0])
    with pytest.raises(ValueError, match="overlap"):
        take_steps(AdamW([*weights, torch.nn.Parameter(torch.ones(1).expand(3))]), [0])
    embedding = torch.nn.Embedding(3, 3, sparse=True)
    embedding(torch.tensor([0])).sum().backward()
    with pytest.raises(TypeError, match="the gradient of parameter 2 is sparse"):
        AdamW([*weights, embedding.weight]).step()
    assert_same_bits(weights[0].detach(), before.detach())


def test_a_parameter_that_has_changed_its_shape_is_refused():
    weights = two_forms()
    optimizer = take_steps(octavo.optim.AdamW(weights), [0])
    weights[0].data = torch.ones(64, 256, dtype=BF16)
    with pytest.raises(ValueError, match="make a new optimizer after changing"):
        take_steps(optimizer, [1])
