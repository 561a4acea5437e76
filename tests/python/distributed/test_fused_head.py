"""A head is fused with its loss under DDP and FSDP2, whose hooks don't compute the logits."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from checks import assert_same_bits
from fused_heads import (
    Largest,
    assert_near_gradients,
    assert_near_loss,
    batch,
    flat_loss,
    gradients_of,
    pair,
)
from ranks import RANKS, in_a_group


def step(model, place, seed):
    ids, labels = batch(seed=seed + dist.get_rank())
    model.zero_grad()
    if place == "inside":
        loss, logits = model(ids, labels)
    else:
        logits = model(ids)
        loss = flat_loss(logits.float(), labels, reduction=place).mean()
    loss.backward()
    return loss.detach(), logits


def whole(gradients):
    return {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in gradients.items()}


def assert_same_steps(model, plain):
    for seed, place in enumerate(["inside", "mean", "none"]):
        with Largest() as largest:
            loss, logits = step(model, place, seed)
        exact, exact_logits = step(plain, place, seed)
        assert largest.size < exact_logits.numel(), place
        assert_near_loss(loss, exact)
        assert_near_gradients(whole(gradients_of(model)), whole(gradients_of(plain)))
        with torch.no_grad():
            for parameter in (*model.parameters(), *plain.parameters()):
                parameter.mul_(0.9)
        gathered = [torch.empty_like(exact_logits) for _ in range(RANKS)]
        dist.all_gather(gathered, logits)
        assert_same_bits(gathered[dist.get_rank()], exact_logits)


@pytest.mark.parametrize("option", [None, "find_unused_parameters", "static_graph"])
@in_a_group
def test_ddp(option):
    models = pair(bias=True)
    for model in models if option else ():
        model.unused = torch.nn.Parameter(torch.ones(3))
    options = {option: True} if option else {}
    assert_same_steps(*(DistributedDataParallel(model, **options) for model in models))


@pytest.mark.parametrize("layout", ["root", "resharded root", "own unit", "with the norm", "tied"])
@in_a_group
def test_fsdp2(layout):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options = {"mesh": init_device_mesh("cpu", (RANKS,)), "mp_policy": policy}
    models = pair(tied=layout == "tied")
    for model in models:
        if layout in ("own unit", "with the norm"):
            fully_shard([model.norm, model.output][layout == "own unit" :], **options)
        fully_shard(model, reshard_after_forward=layout != "root", **options)
    assert_same_steps(*models)
