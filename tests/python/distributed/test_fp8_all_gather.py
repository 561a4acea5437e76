"""FSDP2 that gathers weights in FP8, against FSDP2 that doesn't."""

import copy

import pytest
import torch
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard, init_device_mesh

import octavo
from checks import pattern
from decoders import ALL_FUSED, converted, recorded_fusions
from octavo.distributed import enable_fp8_all_gather
from parallel import (
    BF16,
    assert_all_same_bits,
    backward,
    batch,
    gathered_bytes,
    gradients,
    mesh_of_all,
    model_of,
    shard,
    sharded_pair,
    split,
    train,
    whole,
)
from ranks import in_a_group
from samples import NOT_FINITE, each

POLICIES = {
    "none": MixedPrecisionPolicy(),
    "bf16": BF16,
    "fp16": MixedPrecisionPolicy(torch.float16),
}
ON_A_GPU_TOO = [(1, "cpu"), (2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)]


def pair_of_layers(layer, device="cpu", **options):
    layers = enable_fp8_all_gather(copy.deepcopy(layer)), copy.deepcopy(layer)
    return [fully_shard(each, mesh=mesh_of_all(device), **options) for each in layers]


def passes(layer, x, *arguments):
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = layer(x, *arguments)
    y.square().sum().backward()
    return [y, x.grad, *(whole(p.grad) for p in layer.parameters() if p.requires_grad)]


@each("ranks", [2, 3])
@each(
    ("family", "fuse", "policy", "reshards"),
    [
        ("qwen2", True, "bf16", True),
        ("qwen2", True, "none", False),
        ("qwen2", False, "fp16", True),
        ("mixtral", True, "bf16", False),
        ("mixtral", False, "none", True),
        ("gpt_oss", True, "bf16", True),
    ],
)
@in_a_group
def test_training_has_the_bits_of_plain_fsdp(ranks, family, fuse, policy, reshards):
    model = converted(model_of(family), fuse=fuse)
    pair = sharded_pair(model, mp_policy=POLICIES[policy], reshard_after_forward=reshards)
    assert_all_same_bits(*map(train, pair))


@each("ranks", [2, 3])
@each("family", ["mistral", "mixtral", "gpt_oss"])
@in_a_group
def test_decoder_layers_send_at_most_0_52_of_the_bytes_of_bf16(ranks, family):
    model = converted(model_of(family, hidden_size=192, intermediate_size=384))
    sent = []
    for each_model in sharded_pair(model, mp_policy=BF16):
        with gathered_bytes() as sizes:
            backward(each_model, batch(shared=False))
        # The embedding and the head come first, then each layer for each pass.
        assert len(sizes) == 5
        sent.append(sum(sizes[1:]))
    assert 0.5 < sent[0] / sent[1] <= 0.52


@each(("ranks", "device"), [*ON_A_GPU_TOO, (3, "cpu"), (5, "cpu")])
@in_a_group
def test_short_and_empty_shards_and_rows_of_every_alignment(ranks, device):
    for rows, columns in [(16, 32), (1, 77), (4, 512), (2, 1030), (7, 2048), (130, 4096)]:
        layer = octavo.nn.Linear(columns, rows, bias=False, device=device)
        x, results, sent = torch.randn(9, columns, device=device), [], []
        for each_layer in pair_of_layers(layer, device, mp_policy=BF16, reshard_after_forward=True):
            with gathered_bytes() as sizes:
                results.append(passes(each_layer, x))
            sent.append(sum(sizes))
        assert_all_same_bits(*results)
        assert ranks == 1 or 0 < sent[0] <= 0.52 * sent[1]


@each(("ranks", "device"), [*ON_A_GPU_TOO, (3, "cpu")])
@in_a_group
def test_stacks_of_fewer_experts_than_ranks(ranks, device):
    x, offsets = torch.randn(9, 512, device=device), torch.tensor([4, 9], device=device)
    weights, indices = torch.rand(9, 2, device=device).topk(2)
    for layer, arguments in [
        (octavo.nn.GroupedLinear(2, 512, 5, bias=True), (offsets,)),
        (octavo.nn.GatedExperts(2, 512, 24), (indices, weights)),
        (octavo.nn.GatedExperts(2, 512, 7), (indices, weights)),
    ]:
        pair = pair_of_layers(layer, device, reshard_after_forward=True)
        assert_all_same_bits(*(passes(each_layer, x, *arguments) for each_layer in pair))


@each(("ranks", "device"), ON_A_GPU_TOO)
@in_a_group
def test_extreme_rows_keep_their_scales(ranks, device):
    for value in (0.0, 1e-30, 3e38, *NOT_FINITE):
        layer, x = octavo.nn.Linear(32, 6), torch.randn(5, 32, device=device) * 1e-30
        layer.weight.data[4] = value
        assert_all_same_bits(
            *(passes(each_layer, x) for each_layer in pair_of_layers(layer, device))
        )


@each(("ranks", "device"), ON_A_GPU_TOO)
@each("family", ["mistral", "mixtral"])
@in_a_group
def test_eager_training_learns(ranks, device, family):
    # On a GPU, fused attention's backward pass adds in no fixed order.
    model = converted(model_of(family, device, attn_implementation="eager"))
    results = []
    for each_model in sharded_pair(model, device, mp_policy=BF16):
        optimizer = torch.optim.AdamW(each_model.parameters(), 1e-2, fused=True)
        results.append(train(each_model, optimizer, seeds=[0] * 4))
    losses = results[0][0]
    assert (losses.diff() < 0).all(), losses
    assert_all_same_bits(*results)


class _Block(torch.nn.Module):
    """Has each of the passes, and nothing else that a compiler could round in another way."""

    def __init__(self, width):
        super().__init__()
        self.linear = octavo.nn.Linear(width, width)
        self.mlp = octavo.nn.GatedMLP(width, 40)
        self.experts = octavo.nn.GatedExperts(3, width, 24)

    def forward(self, x, indices, weights):
        return self.experts(self.mlp(self.linear(x)), indices, weights)


def _backend(device):
    """Inductor takes too long to start on a CPU."""
    return "inductor" if device == "cuda" else "aot_eager"


@each(("ranks", "device"), ON_A_GPU_TOO[1:])
@in_a_group
def test_compiled_decoder_layers_learn_as_eager_ones_do(ranks, device):
    torch.compiler.reset()
    model = converted(model_of("mistral", device)).train()
    model.gradient_checkpointing_enable()
    expected = train(shard(copy.deepcopy(model), device, mp_policy=BF16), seeds=[0] * 3)[0]
    for each_model in sharded_pair(model, device, mp_policy=BF16):
        for layer in each_model.model.layers:
            layer.compile(backend=_backend(device))
        losses = train(each_model, seeds=[0] * 3)[0]
        assert (losses.diff() < 0).all(), losses
        # Inductor leaves out roundings to bf16, and so moves some values to another FP8 code.
        torch.testing.assert_close(losses, expected, atol=0, rtol=0.05 if device == "cuda" else 0)


@each(
    ("ranks", "device", "width"),
    [
        (2, "cpu", 512),
        *(pytest.param(1, "cuda", width, marks=pytest.mark.gpu) for width in (40, 512)),
    ],
)
@in_a_group
def test_compiled_training_has_the_bits_of_eager(ranks, device, width):
    torch.compiler.reset()
    block = _Block(width).to(device)
    options = {"mp_policy": BF16, "reshard_after_forward": True}
    *compiled, eager = *pair_of_layers(block, device, **options), block
    fully_shard(eager, mesh=mesh_of_all(device), **options)
    for each_block in compiled:
        each_block.forward = torch.compile(
            each_block.forward, backend=_backend(device), fullgraph=True
        )
    for tokens in (16, 17, 33):
        weights, indices = torch.rand(tokens, 3, device=device).topk(2)
        x, results = torch.randn(tokens, width, device=device), []
        for each_block in (eager, *compiled):
            results.append(passes(each_block, x, indices, weights))
            torch.optim.SGD(each_block.parameters(), 0.1).step()
            assert_all_same_bits(results[-1], results[0])


@each("reentrant", [False, True])
@in_a_group
def test_with_gradient_checkpointing_it_stays_fused(reentrant):
    model = converted(model_of("mistral")).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    gathering, plain = sharded_pair(model, mp_policy=BF16)
    with recorded_fusions() as calls:
        results = gradients(gathering, shared=False)
    assert calls == 4 * ALL_FUSED
    assert_all_same_bits(results, gradients(plain, shared=False))


@each("family", ["qwen2", "gpt_oss"])
@each("has_trained", [False, True])
@in_a_group
def test_in_inference_mode_it_has_the_bits_of_plain_fsdp(family, has_trained):
    results = []
    for model in sharded_pair(converted(model_of(family)), mp_policy=BF16):
        if has_trained:
            backward(model, batch(shared=False))
        with torch.inference_mode():
            results.append([model(batch(seed, shared=False)).logits for seed in range(2)])
    assert_all_same_bits(*results)


@each("policy", ["none", "bf16"])
@in_a_group
def test_evaluation_accumulation_frozen_and_tied_weights_and_a_partly_gathered_group(policy):
    model = converted(model_of("mistral", tie_word_embeddings=True))
    first, second = model.model.layers
    first.mlp.up_proj.requires_grad_(False)
    if policy == "none":
        # Later releases of PyTorch add the two gradients in bf16 for a plain parameter only.
        second.self_attn.k_proj.weight = first.self_attn.k_proj.weight
    # A second holder that needs the values.
    first.alias = first.self_attn.q_proj.weight
    results = []
    for each_model in (enable_fp8_all_gather(copy.deepcopy(model)), model):
        fully_shard(each_model, mesh=mesh_of_all(), mp_policy=POLICIES[policy])
        with torch.no_grad():
            logits = each_model(batch(shared=False)).logits
        for seed in range(2):
            each_model.set_requires_gradient_sync(seed == 1)
            backward(each_model, batch(seed, shared=False))
        trained = [p for p in each_model.parameters() if p.requires_grad]
        results.append([logits, *(whole(p.grad) for p in trained)])
    assert_all_same_bits(*results)


@each(("ranks", "device"), ON_A_GPU_TOO[1:])
@in_a_group
def test_with_weights_offloaded_to_the_cpu(ranks, device):
    offload = CPUOffloadPolicy(pin_memory=device == "cuda")
    pair, results = pair_of_layers(octavo.nn.GatedMLP(32, 41), device, offload_policy=offload), []
    x = torch.randn(9, 32, device=device)
    for layer in pair:
        layer(x).square().sum().backward()
        results.append([p.grad.to_local() for p in layer.parameters()])
    assert_all_same_bits(*results)


@each("shape", [(2, 1), (1, 2)])
@each("order", ["replicated", "split first", "split last"])
@in_a_group
def test_on_a_mesh_of_two_dimensions(shape, order):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))
    original, results = converted(model_of("qwen2", num_hidden_layers=1)), []
    for enable in (enable_fp8_all_gather, lambda model: model):
        model = copy.deepcopy(original)
        if order == "replicated":
            shard(enable(model), mesh=mesh, mp_policy=BF16)
        else:
            first, last = enable, lambda model: split(model, mesh["inner"])
            model = first(last(model)) if order == "split first" else last(first(model))
            shard(model, mesh=mesh["outer"], mp_policy=BF16)
        with gathered_bytes() as sizes:
            results.append((gradients(model, shared=True), sum(sizes)))
    (ours, our_bytes), (theirs, their_bytes) = results
    assert_all_same_bits(ours, theirs)
    assert our_bytes < 0.6 * their_bytes or their_bytes == 0


@in_a_group
def test_misuse_under_fsdp_is_refused():
    layer, x = octavo.nn.Linear(32, 8, bias=False), torch.randn(5, 32)
    by_columns, plain = pair_of_layers(layer, shard_placement_fn=lambda _: Shard(1))
    with pytest.raises(ValueError, match=pattern("distributed: …[8, 16]…sharding by rows")):
        by_columns(x)
    with pytest.raises(ValueError, match=pattern("distributed.…sharded already")):
        enable_fp8_all_gather(plain)
    with pytest.raises(RuntimeError, match=pattern("distributed: …has the recipe 'blockwise'")):
        octavo.convert(pair_of_layers(layer)[0], "blockwise")(x)
    with pytest.raises(RuntimeError, match=pattern("distributed: …no longer converted")):
        octavo.revert(pair_of_layers(layer)[0])(x)

    gathered = pair_of_layers(layer)[0]
    gathered.unshard()
    for read in (torch.Tensor.sum, torch.Tensor.double, lambda weight: x @ weight.t()):
        with pytest.raises(RuntimeError, match=pattern("distributed: …only its own layer")):
            read(gathered.weight)
    with pytest.raises(ValueError, match=pattern("linear: the weight is the transpose")):
        octavo.linear(x[:, :8], gathered.weight.t())
    with pytest.raises(ValueError, match=pattern("linear: recipe is 'tensorwise'…only 'rowwise'")):
        octavo.linear(x, gathered.weight, recipe="tensorwise")


@in_a_group
def test_fsdp1_is_refused_in_either_order():
    for keeps_parameters in (False, True):
        options = {"device_id": torch.device("cpu"), "use_orig_params": keeps_parameters}
        with pytest.raises(RuntimeError, match=pattern("distributed: …FSDP1…use fully_shard")):
            FullyShardedDataParallel(enable_fp8_all_gather(octavo.nn.Linear(32, 8)), **options)
        with pytest.raises(ValueError, match=pattern("distributed.…FSDP1…use fully_shard")):
            enable_fp8_all_gather(FullyShardedDataParallel(octavo.nn.Linear(32, 8), **options))


@each(("ranks", "device"), ON_A_GPU_TOO[1:])
@each(("family", "policy"), [("qwen2", "bf16"), ("mixtral", "none"), ("gpt_oss", "fp16")])
@in_a_group
def test_saving_on_the_cpu_changes_no_bit(ranks, device, family, policy):
    model = converted(model_of(family, device, num_hidden_layers=1))
    gathering, plain = sharded_pair(model, device, mp_policy=POLICIES[policy])
    for pins in (False, True):
        with torch.autograd.graph.save_on_cpu(pins):
            assert_all_same_bits(gradients(gathering, shared=False), gradients(plain, shared=False))
