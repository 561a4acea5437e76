"""PyTorch's distributed tensors, in a group of one process that opens no connection."""

import copy

import pytest
import torch
from torch import distributed
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import octavo
from checks import assert_same_bits
from decoders import converted, token_ids
from mixtures import experts_of, mixture
from samples import each, mlp


@pytest.fixture
def mesh():
    distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@each("name", ["x", "weight", "bias"])
def test_a_dtensor_among_plain_tensors_is_refused_with_the_way_out(mesh, name):
    arguments = {"x": torch.ones(4, 6), "weight": torch.ones(5, 6), "bias": torch.ones(5)}
    arguments[name] = DTensor.from_local(arguments[name], mesh)
    with pytest.raises(TypeError, match=rf"octavo\.linear: {name} is a DTensor.*to_local"):
        octavo.linear(**arguments)


def test_the_result_of_a_collective_is_taken(mesh):
    x, weight = torch.randn(4, 6), torch.randn(5, 6)
    assert_same_bits(octavo.linear(AsyncCollectiveTensor(x), weight), octavo.linear(x, weight))


def test_a_fully_sharded_model_converts_and_trains(mesh):
    whole, x = mlp(), torch.randn(5, 24)
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
    assert isinstance(sharded[0].weight, DTensor)
    outputs = [octavo.convert(model, force=True)(x) for model in (sharded, whole)]
    assert_same_bits(*outputs)
    for y in outputs:
        y.sum().backward()
    assert_same_bits(sharded[0].weight.grad.to_local(), whole[0].weight.grad)


@each("convert_first", [False, True])
def test_fully_sharded_experts_train(mesh, convert_first):
    plain = mixture()
    whole = converted(plain)
    sharded = converted(plain) if convert_first else plain
    for unit in (experts_of(sharded), sharded):
        fully_shard(unit, mesh=mesh)
    if not convert_first:
        octavo.convert(sharded, force=True)
    ids = token_ids()
    for model in (sharded, whole):
        model(ids, labels=ids).loss.backward()
    for ours, expected in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.to_local(), expected.grad)
