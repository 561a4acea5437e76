"""Models, and steps of them, for the tests that run in a group of processes."""

import contextlib
import copy
import statistics
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import emulation
import octavo
from checks import assert_same_bits
from decoders import assert_as_accurate, decoder
from mixtures import mixture

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
# Two and three ranks both divide these heads, and this batch.
_SIZES = {"num_attention_heads": 6, "num_key_value_heads": 6, "num_hidden_layers": 2}
_BATCH = 6


def mesh_of_all(device="cpu"):
    return init_device_mesh(device, (dist.get_world_size(),))


def model_of(family, device="cpu", **options):
    build = decoder if family in ("mistral", "qwen2") else mixture
    return build(family, device, **_SIZES | options)


def shard(model, device="cpu", **options):
    """Each decoder layer is a unit, and so is the rest."""
    options.setdefault("mesh", mesh_of_all(device))
    for unit in (*model.model.layers, model):
        fully_shard(unit, **options)
    return model


def sharded_pair(model, device="cpu", **options):
    """Copies under FSDP2: one that gathers in FP8, and one that doesn't."""
    gathering = octavo.distributed.enable_fp8_all_gather(copy.deepcopy(model))
    return shard(gathering, device, **options), shard(copy.deepcopy(model), device, **options)


def split(model, mesh):
    """Megatron's tensor parallelism. Experts and their router stay whole."""
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan["self_attn.o_proj"] = RowwiseParallel()
    for layer in model.model.layers:
        if not hasattr(layer.mlp, "experts"):
            plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
            plan["mlp.down_proj"] = RowwiseParallel()
        parallelize_module(layer, mesh, plan)
    return model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def batch(seed=0, *, shared):
    """This rank's sequences, or else those of all ranks."""
    ids = torch.randint(3, 50, (_BATCH, 11), generator=torch.Generator().manual_seed(seed))
    return ids if shared else ids.chunk(dist.get_world_size())[dist.get_rank()]


def backward(model, ids):
    ids = ids.to(next(model.parameters()).device)
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach()


def gradients(model, *, shared):
    model.zero_grad()
    backward(model, batch(shared=shared))
    return [whole(parameter.grad) for parameter in model.parameters()]


def train(model, optimizer=None, seeds=(0, 1)):
    """Each step's loss, then the parameters."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-2)
    losses = []
    for seed in seeds:
        losses.append(backward(model, batch(seed, shared=False)))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return [torch.stack(losses), *map(whole, model.parameters())]


def assert_all_same_bits(actual, expected):
    assert expected
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same_bits(*pair, f"result {index}")


def assert_within_fp8_error(actual, alone, exact):
    """Each result is about as near to float32's as one process's is, and on average more so."""
    assert_as_accurate(*(dict(enumerate(results)) for results in (actual, alone, exact)))
    ours, theirs = (
        statistics.mean(
            min(emulation.signal_to_noise(result, truth.double()), 30)
            for result, truth in zip(results, exact, strict=True)
        )
        for results in (actual, alone)
    )
    assert ours > theirs - 2, f"the results have {ours:.1f} dB, and {theirs:.1f} in one process"


@contextlib.contextmanager
def gathered_bytes():
    """Gives a list that gets the size of what this rank sends in each of FSDP's all-gathers."""
    sizes = []
    # Later releases of PyTorch have renamed it.
    name = next(n for n in ("all_gather_single", "all_gather_into_tensor") if hasattr(dist, n))
    original = getattr(dist, name)

    def counting(output_tensor, input_tensor, *arguments, **options):
        sizes.append(input_tensor.nbytes)
        return original(output_tensor, input_tensor, *arguments, **options)

    with mock.patch.object(dist, name, counting):
        yield sizes
