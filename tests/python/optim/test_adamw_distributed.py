"""`optim.AdamW` under DDP, FSDP2 and tensor parallelism."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import octavo
from octavo.optim import AdamW
from optimizers import BF16, copies, moments, parameter, take_steps
from ranks import in_a_group
from samples import each


def mesh_of_all():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def new_model():
    """Its shards are uneven, and some of the last layer's are empty."""
    torch.manual_seed(0)
    sizes = [(136, 67), (67, 4100), (4100, 1)]
    layers = (torch.nn.Linear(*size, dtype=BF16) for size in sizes)
    return octavo.convert(torch.nn.Sequential(*layers), force=True)


def sharded_model(gathers_fp8):
    model = new_model()
    if gathers_fp8:
        octavo.distributed.enable_fp8_all_gather(model)
    return fully_shard(model, mesh=mesh_of_all())


def backward(model, seed):
    x = torch.randn(4, 136, generator=torch.Generator().manual_seed(seed))
    model(x.to(BF16)).square().sum().backward()


def take_sharded_steps(optimizer, steps):
    """With the gradients of `take_steps`."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for weight in optimizer.param_groups[0]["params"]:
            gradient = torch.randn(weight.shape, generator=generator).to(weight.dtype)
            weight.grad = distribute_tensor(gradient, weight.device_mesh, weight.placements)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def tensors_of(optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        for tensor in (weight.detach(), *optimizer.state[weight].values()):
            yield tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_whole(actual, expected):
    torch.testing.assert_close(list(tensors_of(actual)), list(tensors_of(expected)), rtol=0, atol=0)


@in_a_group
def test_replicas_stay_equal_to_the_bit():
    model = DistributedDataParallel(new_model(), gradient_as_bucket_view=True)
    optimizer = AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    for step in range(3):
        backward(model, 2 * step + dist.get_rank())
        optimizer.step()
        optimizer.zero_grad()
    ranks = [None, None]
    dist.all_gather_object(ranks, list(tensors_of(optimizer)))
    torch.testing.assert_close(*ranks, rtol=0, atol=0)


@in_a_group
def test_stepping_in_backward_is_refused_among_several_processes():
    with pytest.raises(RuntimeError, match=r"one of 2 processes.*DistributedDataParallel"):
        AdamW(new_model().parameters(), step_in_backward=True)


@each("ranks", [1])
@in_a_group
def test_stepping_in_backward_is_refused_under_ddp_of_one_process(ranks):
    model = DistributedDataParallel(new_model())
    optimizer = AdamW(model.parameters(), step_in_backward=True)
    backward(model, 0)
    with pytest.raises(RuntimeError, match="as under DistributedDataParallel"):
        optimizer.step()


@in_a_group
def _train_and_save(folder, gathers_fp8):
    model = sharded_model(gathers_fp8)
    optimizer = take_sharded_steps(AdamW(model.parameters(), 0.01, seed=4), range(2))
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


@in_a_group
def _resume_and_compare(folder, gathers_fp8, ranks):
    model = sharded_model(gathers_fp8)
    optimizer = AdamW(model.parameters())
    weights, state = get_state_dict(model, optimizer)
    dcp.load(saved := {"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    alone = take_steps(AdamW(new_model().parameters(), 0.01, seed=4), range(4))
    assert_same_whole(take_sharded_steps(optimizer, range(2, 4)), alone)


@each("gathers_fp8", [False, True])
def test_a_sharded_run_resumes_on_more_ranks_with_the_bits_of_one_process(gathers_fp8, tmp_path):
    _train_and_save(folder=tmp_path, gathers_fp8=gathers_fp8)
    _resume_and_compare(folder=tmp_path, gathers_fp8=gathers_fp8, ranks=3)


@each("gathers_fp8", [False, True])
@in_a_group
def test_fsdp_trains_and_resumes_from_a_full_state_dict(gathers_fp8):
    def train(model, optimizer, steps):
        for step in steps:
            backward(model, step)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    model, resumed = sharded_model(gathers_fp8), sharded_model(gathers_fp8)
    optimizer, other = (
        train(model, AdamW(model.parameters()), range(2)),
        AdamW(resumed.parameters()),
    )
    options = StateDictOptions(full_state_dict=True)
    weights, state = get_state_dict(model, optimizer, options=options)
    set_state_dict(
        resumed, other, model_state_dict=weights, optim_state_dict=state, options=options
    )
    assert_same_whole(train(resumed, other, [2]), train(model, optimizer, [2]))
    assert not torch.equal(next(tensors_of(other)), new_model()[0].weight)


@in_a_group
def test_a_sharded_run_of_pytorchs_adamw_can_switch():
    model, alone = sharded_model(True), new_model()
    ours, expected = AdamW(model.parameters()), AdamW(alone.parameters())
    theirs = take_sharded_steps(torch.optim.AdamW(model.parameters()), [0])
    ours.load_state_dict(theirs.state_dict())
    expected.load_state_dict(take_steps(torch.optim.AdamW(alone.parameters()), [0]).state_dict())
    assert_same_whole(ours, expected)
    with pytest.raises(ValueError, match="isn't sharded as the parameter is"):
        ours.load_state_dict(expected.state_dict())


@in_a_group
def test_columns_may_be_sharded_and_gradients_partial():
    mesh = mesh_of_all()
    plain = [parameter(16, 512), parameter(3, 301), parameter(40, 128)]
    placements = [Shard(1), Shard(1), Replicate()]
    weights = [
        torch.nn.Parameter(distribute_tensor(weight.detach(), mesh, [placement]))
        for weight, placement in zip(copies(plain), placements, strict=True)
    ]
    ours, alone = take_sharded_steps(AdamW(weights), range(2)), take_steps(AdamW(plain), range(2))
    weights[2].grad = DTensor.from_local(plain[2].grad / 2, mesh, [Partial()])
    plain[0].grad = plain[1].grad = None
    ours.step()
    alone.step()
    assert_same_whole(ours, alone)


@in_a_group
def test_a_shard_that_ends_within_a_tile_keeps_float32_moments():
    plain = [parameter(32, 384, dtype=torch.float32)]
    weight = torch.nn.Parameter(distribute_tensor(plain[0].detach(), mesh_of_all(), [Shard(1)]))
    state = take_sharded_steps(AdamW([weight]), range(2)).state[weight]
    expected = take_steps(torch.optim.AdamW(plain), range(2)).state[plain[0]]
    torch.testing.assert_close(weight.full_tensor(), plain[0])
    torch.testing.assert_close(
        state["exp_avg"].full_tensor().double(), moments(expected)[0], rtol=1e-5, atol=1e-7
    )
