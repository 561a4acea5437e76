"""Under torch.compile the loss is fused too, and logits cross a graph's borders uncomputed."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from checks import assert_same_bits
from fused_heads import (
    VOCABULARY,
    WIDTH,
    assert_near_gradients,
    assert_near_loss,
    batch,
    flat_loss,
    fused_losses,
    gradients_of,
    pair,
)


class Backend:
    """Runs both passes as AOTAutograd traces them, and finds their largest tensor."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.largest = 0
        self._compile = aot_autograd(
            fw_compiler=self._measured, partition_fn=min_cut_rematerialization_partition
        )

    def _measured(self, graph, _):
        for node in graph.graph.nodes:
            if isinstance(value := node.meta.get("val"), torch.Tensor):
                size = value.numel()
                self.largest = max(self.largest, size if type(size) is int else size.node.hint)
        return make_boxed_func(graph.forward)

    def __call__(self, graph, examples):
        self.graphs += 1
        return self._compile(graph, examples)

    def stored_logits(self):
        return self.largest > VOCABULARY * WIDTH


def is_computed(logits):
    return type(logits) is torch.Tensor or logits.family.operands is None


def capped_step(model, ids, labels, cap=4.5):
    logits = torch.tanh(model(ids) / cap) * cap
    shifted = logits[:, :-1].contiguous().float()
    rows = shifted.view(shifted.size(0) * shifted.size(1), -1)
    return (
        F.cross_entropy(rows, labels[:, 1:].flatten(), label_smoothing=0.1),
        logits[:, 2:],
        logits,
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_graph_is_fused_and_returns_deferred_logits(device, dynamic):
    model, plain = pair(device, bias=True, tied=True)
    backend = Backend()
    step = torch.compile(capped_step, backend=backend, fullgraph=True)
    graphs = set()
    for length in (40, 57) if dynamic else (40,):
        results = []
        for each, run in ((model, step), (plain, capped_step)):
            each.zero_grad()
            ids, labels = batch(device, length)
            for tensor in (ids, labels) if dynamic else ():
                torch._dynamo.mark_dynamic(tensor, 1)
            with torch.autocast(device, torch.bfloat16):
                results.append(run(each, ids, labels))
            results[-1][0].backward()
        graphs.add(backend.graphs)
        assert_near_loss(results[0][0], results[1][0])
        assert_near_gradients(gradients_of(model), gradients_of(plain))
        assert not is_computed(results[0][1])
        for each in (model, plain):
            each.output.weight.data.mul_(0.5)
        assert_same_bits(results[0][1], results[1][1])
        assert_same_bits(results[0][2], results[1][2])
    assert len(graphs) == 1
    assert not backend.stored_logits()


def test_returned_logits_outlast_a_step_when_only_the_head_is_trained(device):
    model, plain = pair(device)
    model.requires_grad_(False).output.requires_grad_(True)
    loss, logits = torch.compile(model, backend=Backend(), fullgraph=True)(*batch(device))
    loss.backward()
    model.output.weight.data.zero_()
    assert_same_bits(logits, plain(batch(device)[0]))


def test_returned_logits_have_gradients_and_may_meet_their_loss_outside(device):
    model, plain = pair(device)
    backend = Backend()
    ids, labels = batch(device)
    with fused_losses() as calls:
        for each in (torch.compile(model, backend=backend, fullgraph=True), plain):
            logits = each(ids)
            (flat_loss(logits, labels) + logits.square().mean()).backward()
    assert (calls.call_count, backend.stored_logits()) == (1, False)
    assert_near_gradients(gradients_of(model), gradients_of(plain))


def test_a_compiled_loss_function_is_fused(device):
    model, plain = pair(device)
    loss_of = torch.compile(
        lambda z, y: flat_loss(z.float(), y) / 2, backend=Backend(), fullgraph=True
    )
    for length in (40, 57, 33):
        ids, labels = batch(device, length)
        logits = model(ids)
        losses = [loss_of(each, labels) for each in (logits, plain(ids))]
        sum(losses).backward()
        assert not is_computed(logits)
        assert_near_loss(*losses)
    assert_near_gradients(gradients_of(model), gradients_of(plain))


def test_a_graph_break_before_the_loss_keeps_the_saving(device):
    def step(model, ids, labels):
        logits = model(ids)
        torch._dynamo.graph_break()
        logits = logits * 0.5
        torch._dynamo.graph_break()
        return flat_loss(logits, labels), logits

    model, plain = pair(device)
    backend = Backend()
    loss, logits = torch.compile(step, backend=backend)(model, *batch(device))
    exact, _ = step(plain, *batch(device))
    (loss + exact).backward()
    assert not is_computed(logits)
    assert not backend.stored_logits()
    assert_near_loss(loss, exact)
    assert_near_gradients(gradients_of(model), gradients_of(plain))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_a_compiled_backward_call_saves_the_weight_uncompiled():
    """A compiler may add a row up in another order, and the weight would seem to have changed."""
    calls = []

    def backend(module, _):
        calls.extend(node.target for node in module.graph.nodes)
        return module

    model, plain = pair()
    loss, logits = model(*batch())
    torch.compile(lambda: loss.backward(), backend=backend)()
    assert "sum" not in calls
    model.output.weight.data.zero_()
    assert_same_bits(logits, plain(batch()[0]))


def test_a_compiled_reader_gets_values_and_gives_gradients(device):
    def read(logits):
        return logits.softmax(-1).square().sum()

    model, plain = pair(device)
    compiled = torch.compile(read, backend=Backend(), fullgraph=True)
    totals = []
    for each, reader in ((model, compiled), (plain, read)):
        ids, _ = batch(device)
        logits = each(ids)
        # Whole, as a deferred view, and as an ordinary view of logits that have been read.
        totals.append(reader(each(ids)) + reader(logits[:, 1:]) + reader(logits[..., 5:]))
        totals[-1].backward()
    torch.testing.assert_close(*totals)
    assert_near_gradients(gradients_of(model), gradients_of(plain), least=100)


def test_a_reader_in_the_graph_gets_the_plain_logits(device):
    def step(model, ids, labels):
        loss, logits = model(ids, labels)
        return loss + logits.logsumexp(-1).mean(), logits

    model, plain = pair(device)
    with fused_losses() as calls:
        loss, logits = torch.compile(step, backend=Backend(), fullgraph=True)(model, *batch(device))
    exact, exact_logits = step(plain, *batch(device))
    (loss + exact).backward()
    assert calls.called
    assert_same_bits(logits, exact_logits)
    assert_near_loss(loss, exact)
    assert_near_gradients(gradients_of(model), gradients_of(plain))


def test_a_checkpoint_in_the_graph_is_fused(device):
    def step(model, ids, labels):
        return checkpoint(lambda *given: model(*given)[0], ids, labels, use_reentrant=False)

    model, plain = pair(device)
    backend = Backend()
    torch.compile(step, backend=backend, fullgraph=True)(model, *batch(device)).backward()
    step(plain, *batch(device)).backward()
    assert not backend.stored_logits()
    assert_near_gradients(gradients_of(model), gradients_of(plain))


def test_a_graph_that_writes_to_the_operands_gives_the_plain_loss(device):
    def step(model, x, labels, writes_weight):
        x = x * 1
        logits = model.output(x)
        x.zero_()
        if writes_weight:
            model.output.weight.zero_()
        return flat_loss(logits, labels), logits

    torch.compiler.reset()
    x, labels = torch.randn(3, 40, WIDTH, device=device), batch(device)[1]
    for writes_weight in (False, True):
        model, plain = pair(device)
        with torch.no_grad():
            loss, logits = torch.compile(step, backend="eager")(model, x, labels, writes_weight)
            exact, exact_logits = step(plain, x, labels, writes_weight)
        assert_near_loss(loss, exact)
        assert_same_bits(logits, exact_logits)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_head_is_the_plain_one(strict):
    model, plain = pair()
    exported = torch.export.export(model, batch(), strict=strict).module()
    assert_same_bits(exported(*batch())[0], plain(*batch())[0])
