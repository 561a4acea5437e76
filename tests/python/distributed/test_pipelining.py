"""Each schedule of `torch.distributed.pipelining` gives the gradients of one process."""

import contextlib
import copy
import gc
import importlib
import sys
import weakref
from unittest import mock

import torch
import torch.distributed as dist

import fused_heads
import octavo
from decoders import WIDTH, converted
from mixtures import mixture
from parallel import model_of
from ranks import in_a_group
from samples import each

MICROBATCHES = 4
# The stages of each rank. The last three schedules find dX and dW in separate backward passes.
ONE, LOOPED, V_SHAPED = ([0], [1]), ([0, 2], [1, 3]), ([0, 3], [1, 2])
SCHEDULES = {
    "GPipe": ONE,
    "1F1B": ONE,
    "LoopedBFS": LOOPED,
    "Interleaved1F1B": LOOPED,
    "InterleavedZeroBubble": LOOPED,
    "ZBVZeroBubble": V_SHAPED,
    "DualPipeV": V_SHAPED,
}


class Stage(torch.nn.Module):
    """Fused attentions and MLPs, experts, a sparse MLP and single layers."""

    def __init__(self):
        super().__init__()
        dense = model_of("qwen2", num_hidden_layers=1)
        self.layers = converted(dense.model.layers + mixture().model.layers)
        self.rotary = dense.model.rotary_emb
        self.sparse = octavo.nn.SparseMLP(WIDTH, 64, sparse=True)

    def forward(self, x):
        positions = self.rotary(x, torch.arange(x.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=positions)
        return (x + self.sparse(x)) / 4


@contextlib.contextmanager
def imported_pipelining():
    """Layers make other autograd nodes while it is imported, which later tests are not to get."""
    name = "torch.distributed.pipelining"
    module = importlib.import_module(name)
    # Gloo can't greet the rank itself, which is a neighbour at the turn of a V.
    greeting = mock.patch.object(module.PipelineStage, "_get_init_p2p_neighbors_ops", lambda _: [])
    try:
        with greeting:
            yield module
    finally:
        del sys.modules[name]


def loss_of(y, target):
    return (y * target).sum()


@each("name", SCHEDULES)
@in_a_group
def test_a_schedule_gives_the_gradients_of_one_process(name):
    own, count = SCHEDULES[name][dist.get_rank()], sum(map(len, SCHEDULES[name]))
    whole = torch.nn.Sequential(*(Stage() for _ in range(count)))
    parts, (x, target) = copy.deepcopy(whole), torch.randn(2, MICROBATCHES, 9, WIDTH)
    for rows, wanted in zip(x.split(1), target.split(1), strict=True):
        loss_of(whole(rows), wanted).backward()

    with imported_pipelining() as pipelining:
        stages = [pipelining.PipelineStage(parts[i], i, count, torch.device("cpu")) for i in own]
        kind = getattr(pipelining, f"Schedule{name}")
        schedule = kind(
            stages if count > 2 else stages[0], MICROBATCHES, loss_of, scale_grads=False
        )
        schedule.step(*([x] if 0 in own else []), target=target if count - 1 in own else None)
    for index in own:
        ours, theirs = (
            {name: p.grad for name, p in model[index].named_parameters()}
            for model in (parts, whole)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@each("name", ["1F1B", "InterleavedZeroBubble"])
@in_a_group
def test_a_schedule_fuses_the_head_with_its_loss(name):
    own, count = SCHEDULES[name][dist.get_rank()], sum(map(len, SCHEDULES[name]))
    model, plain = fused_heads.pair()
    x, labels = torch.randn(3, 40, fused_heads.WIDTH), fused_heads.batch()[1]
    for rows, wanted in zip(x.split(1), labels.split(1), strict=True):
        for _ in range(count):
            rows = torch.nn.functional.layer_norm(rows, rows.shape[-1:])
        fused_heads.flat_loss(plain.output(rows), wanted).backward()
    parts = [*(copy.deepcopy(model.norm) for _ in range(count - 1)), model.output]

    with imported_pipelining() as pipelining, fused_heads.fused_losses() as calls:
        stages = [pipelining.PipelineStage(parts[i], i, count, torch.device("cpu")) for i in own]
        kind, loss = getattr(pipelining, f"Schedule{name}"), fused_heads.flat_loss
        schedule = kind(stages if count > 2 else stages[0], 3, loss, scale_grads=False)
        last = count - 1 in own
        schedule.step(*([x] if 0 in own else []), target=labels if last else None)
    if last:
        assert calls.call_count == 3
        found, exact = (fused_heads.gradients_of(each.output) for each in (model, plain))
        fused_heads.assert_near_gradients(found, exact)


@in_a_group
def test_a_graph_whose_second_pass_never_comes_is_freed():
    layers, x = [octavo.nn.GatedMLP(8, 8), octavo.nn.Linear(8, 8)], torch.randn(4, 8)
    with imported_pipelining():
        y = layers[1](layers[0](x.requires_grad_()))
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    leaf = weakref.ref(x)
    del x, y
    for _ in layers:
        gc.collect()
    assert leaf() is None
