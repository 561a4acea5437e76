"""PyTorch's FLOP counter, partitioner and selective checkpointing see products as products."""

import copy
import itertools
from functools import partial

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import octavo
from checks import assert_same_bits
from decoders import converted, decoder, token_ids
from fresh_process import output_of
from samples import each

TOKENS, WIDTH, HIDDEN = 24, 32, 48
PRODUCT = 2 * TOKENS * WIDTH * HIDDEN


def flops(function, *arguments):
    """The result, and the count."""
    with FlopCounterMode(display=False) as counter:
        return function(*arguments), counter.get_total_flops()


def of_both_passes(module, x, *others):
    y, forward = flops(module, x, *others)
    return forward, flops(y.sum().backward)[1]


class PlainGroups(torch.nn.Module):
    """The counter has no formula for PyTorch's own grouped product."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, HIDDEN, WIDTH))

    def forward(self, x, _offsets):
        return x @ self.weight[0].T


class PlainExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(torch.randn(2, 2 * HIDDEN, WIDTH))
        self.down_proj = torch.nn.Parameter(torch.randn(2, WIDTH, HIDDEN))

    def forward(self, x, _indices, weights):
        gate, up = (x @ self.gate_up_proj.mT).chunk(2, -1)
        return ((gate * up * weights.T[..., None]) @ self.down_proj.mT).sum(0)


def block_of(kind, device="cpu"):
    """A block, the same products in plain PyTorch, and the arguments after `x`."""
    if kind == "grouped":
        offsets = torch.tensor([5, 5, TOKENS], device=device)
        return octavo.nn.GroupedLinear(3, WIDTH, HIDDEN).to(device), PlainGroups(), [offsets]
    if kind == "experts":
        choices = torch.rand(TOKENS, 4, device=device).topk(2)
        block = octavo.nn.GatedExperts(4, WIDTH, HIDDEN, device)
        return block, PlainExperts(), [choices.indices, choices.values]
    block = {
        "linear": octavo.nn.Linear,
        "gated": octavo.nn.GatedMLP,
        "relu2": octavo.nn.SparseMLP,
        "sparse": partial(octavo.nn.SparseMLP, sparse=True),
    }[kind](WIDTH, HIDDEN, True, device)
    return block, octavo.revert(copy.deepcopy(block)), []


KINDS = ["linear", "grouped", "gated", "relu2", "sparse", "experts"]


@each("kind", KINDS)
def test_the_count_is_pytorchs_for_any_choice_of_gradients(kind):
    block, plain, others = block_of(kind)
    x = torch.randn(TOKENS, WIDTH)
    # The counter's hooks would keep a module from fusing, but an exported one is fused already.
    fused = torch.export.export(block, (x, *others)).module()
    inputs = [tensor for tensor in (x, *others) if tensor.is_floating_point()]
    tensors = [[tensor] for tensor in inputs]
    tensors += [[p, plain.get_parameter(name)] for name, p in fused.named_parameters()]
    for wanted in [*itertools.combinations(tensors, 1), tensors[1:], tensors]:
        for tensor in itertools.chain(*tensors):
            tensor.requires_grad_(any(tensor is other for other in itertools.chain(*wanted)))
        assert of_both_passes(fused, x, *others) == of_both_passes(plain, x, *others)


@each("fused", [False, True])
def test_a_decoder_has_the_count_of_the_plain_one(fused):
    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids):
            return self.model(ids, use_cache=False).logits

    plain, ids = Logits(decoder(attn_implementation="eager")), token_ids()
    model = torch.export.export(converted(plain), (ids,)).module() if fused else converted(plain)
    assert of_both_passes(model, ids) == of_both_passes(plain, ids)


def test_a_frozen_layer_has_no_product_for_its_weight(device):
    layer = octavo.freeze(torch.nn.Linear(WIDTH, HIDDEN, device=device))
    x = torch.randn(2, TOKENS // 2, WIDTH, device=device, requires_grad=True)
    assert of_both_passes(layer, x) == (PRODUCT, PRODUCT)


def test_matmul_counts_at_the_dense_size(device):
    x, weight = torch.randn(2, TOKENS, WIDTH, device=device), torch.randn(HIDDEN, WIDTH).to(device)
    dense, sparse = octavo.quantize, octavo.sparse.sparsify
    for first, second in (dense, dense), (sparse, dense), (dense, sparse):
        assert flops(octavo.matmul, first(x), second(weight).mT)[1] == 2 * PRODUCT


def test_the_counter_may_be_imported_after_the_library():
    program = """
        import octavo
        import torch
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            octavo.linear(torch.ones(2, 3), torch.ones(5, 3))
        print(counter.get_total_flops())
    """
    assert output_of(program) == ["60"]


def selectively(function):
    contexts = partial(create_selective_checkpoint_contexts, list(octavo.FORWARD_OPS))
    return partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def compiled_counts(function, *arguments, dynamic=False):
    """Runs both passes as the min-cut partitioner splits them. Gives their counts."""
    counts = []

    def compiler(graph, _examples):
        def run(*values):
            results, count = flops(graph.forward, *values)
            counts.append(count)
            return results

        return make_boxed_func(run)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    compiled(*arguments).sum().backward()
    return counts


@each("kind", KINDS)
def test_selective_checkpointing_repeats_no_product(device, kind):
    block, _, others = block_of(kind, device)
    x = torch.randn(TOKENS, WIDTH, device=device, requires_grad=True)
    leaves = [x, *block.parameters()]

    def region(x):
        return block(x.sin(), *others).sin()

    expected = torch.autograd.grad(region(x).sum(), leaves)
    for pair in zip(
        torch.autograd.grad(selectively(region)(x).sum(), leaves), expected, strict=True
    ):
        assert_same_bits(*pair)
    forward, backward = of_both_passes(region, x)
    assert of_both_passes(selectively(region), x) == (forward, backward)
    whole = partial(checkpoint, region, use_reentrant=False)
    assert of_both_passes(whole, x) == (forward, forward + backward)
    selective = selectively(region)
    assert compiled_counts(lambda x: selective(x), x) == [forward, backward]


@each(
    ("budget", "dynamic", "repeated"),
    [(1.0, False, 0), (0.6, False, 0), (0.6, True, 0), (0.0, False, 4)],
)
def test_a_memory_budget_goes_to_the_products_first(budget, dynamic, repeated):
    """Attention-like softmaxes keep most of the memory, and are far cheaper to compute again."""
    layers = [octavo.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)]

    def model(x):
        for layer in layers:
            x = layer(x).softmax(-1).cumsum(-1).softmax(0).cumsum(0).sin()
        return x

    x, product = torch.randn(TOKENS, WIDTH, requires_grad=True), 2 * TOKENS * WIDTH * WIDTH
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert compiled_counts(model, x, dynamic=dynamic) == [4 * product, (8 + repeated) * product]
