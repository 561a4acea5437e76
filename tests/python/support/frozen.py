"""What frozen layers must compute, in plain PyTorch."""

import copy

import torch

import emulation
import octavo

BLOCK = (128, 128)
GRANULARITIES = ["tensor", "row", BLOCK]
E4M3 = torch.float8_e4m3fn


def frozen(model, granularity="row", **options):
    return octavo.freeze(copy.deepcopy(model), granularity, **options)


def is_frozen(module):
    return any(each.dtype == E4M3 for each in module.parameters(recurse=False))


def frozen_names(model):
    return [name for name, module in model.named_modules() if is_frozen(module)]


def rounded(weight, granularity, parts=1):
    """[..., N, K] as its FP8 form has it, with each matrix and each of its parts on its own."""
    matrices = weight.detach().reshape(-1, weight.shape[-2] // parts, weight.shape[-1])
    values = [emulation.real_values(emulation.quantize(each, granularity)) for each in matrices]
    return torch.stack(values).view(weight.shape).to(weight.dtype)


def dequantized_twin(model, granularity="row"):
    """An ordinary model with the values of the weights that `freeze` would keep."""
    twin = copy.deepcopy(model)
    for name, codes in frozen(model, granularity).named_parameters():
        if codes.dtype == E4M3:
            layer, weight = (
                twin.get_submodule(name.rpartition(".")[0]),
                twin.get_parameter(name).data,
            )
            if getattr(layer, "is_transposed", type(layer).__name__ == "Conv1D"):
                weight = weight.mT
            has_halves = name.endswith("gate_up_proj") and getattr(layer, "is_concatenated", True)
            weight.copy_(rounded(weight, granularity, 2 if has_halves else 1))
    return twin


def assert_near(actual, exact, decibels):
    assert actual.shape == exact.shape
    found = emulation.signal_to_noise(actual.detach().cpu(), exact.detach().cpu().double())
    assert found > decibels, f"{found:.1f} dB"


def assert_same_state(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        ours, theirs = (
            each.cpu().flatten().contiguous().view(torch.uint8) for each in (actual[name], tensor)
        )
        assert torch.equal(ours, theirs), name
