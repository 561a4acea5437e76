"""Models that the source doesn't name fuse whole, and stay right."""

import copy
import re
from pathlib import Path

import pytest
import torch

import hand_written
import octavo
from decoders import assert_as_accurate, converted, decoder, step, token_ids
from samples import each
from sweep_fusions import MAX_ELEMENTWISE, ElementwiseCounter, check

SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 2}
OPTIONS = {
    "llama": {},
    "qwen3": {},
    "gemma2": {"attn_logit_softcapping": None},
    "gemma3_text": {},
    "phi3": {"partial_rotary_factor": 0.75},
    "olmo2": {},
    "granite": {"residual_multiplier": 0.22},
    "glm4": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "gpt_neox": {},
}
BLOCKS = {"nanogpt": hand_written.GptBlock, "torchtitan": hand_written.TitanBlock}
FAMILIES = [*OPTIONS, *BLOCKS]


def build(family, device):
    if family in OPTIONS:
        model = decoder(family, device, pad_token_id=0, **SIZES, **OPTIONS[family])
        # Gemma 2 would spell attention itself out in elementwise operators, for its cap.
        model.config._attn_implementation = "sdpa"
        return model
    model = hand_written.LanguageModel(BLOCKS[family])
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.09 if parameter.dim() == 2 else 0.7)
    return model.to(device)


def each_layer(model, device, before, after):
    for layer in getattr(model, "base_model", model).layers:
        layer.register_forward_pre_hook(lambda *_: before())
        layer.register_forward_hook(lambda *_: after())
    model(token_ids(device).repeat(1, 2), use_cache=False)


def saved_bytes(model, device):
    """By the layers, without their parameters."""
    parameters = {each.untyped_storage().data_ptr() for each in model.parameters()}
    sizes = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in parameters:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    each_layer(model, device, hooks.__enter__, hooks.__exit__)
    return sum(sizes.values())


@each("dtype", [torch.float32, torch.bfloat16])
@each("family", FAMILIES)
def test_a_family_matches_its_plain_model(device, family, dtype):
    plain = build(family, device).to(dtype)
    exact = step(copy.deepcopy(plain).float())
    assert_as_accurate(step(converted(plain)), step(converted(plain, fuse=False)), exact)


@each("family", ["qwen3", "gemma3_text", "gpt_neox", *BLOCKS])
def test_a_family_matches_under_autocast(device, family):
    plain = build(family, device)
    fused, unfused = (step(converted(plain, fuse=fuse), torch.bfloat16) for fuse in (True, False))
    assert_as_accurate(fused, unfused, step(plain))


@each("family", FAMILIES)
def test_a_layer_leaves_pytorch_few_elementwise_operators(device, family):
    model = converted(build(family, device).bfloat16())
    counter, left = ElementwiseCounter(76, 64), []
    with counter:
        each_layer(model, device, counter.names.clear, lambda: left.append([*counter.names]))
    assert len(left) == 2
    assert max(map(len, left)) <= MAX_ELEMENTWISE, left


@each("family", ["llama", "qwen3", "gemma3_text", "olmo2"])
def test_no_view_lies_between_the_projections_and_attention(family):
    """Each would be an autograd node, and small models are bound by the host."""
    logits = converted(build(family, "cpu"))(token_ids(), use_cache=False).logits
    nodes, readers = [logits.grad_fn], {}
    for node in nodes:
        for source, _ in node.next_functions:
            if source is not None:
                nodes += [] if source in readers else [source]
                readers.setdefault(source, []).append(node)
    rotations = [node for node in nodes if "Rotary" in node.name()]
    assert len(rotations) == 2
    for node in rotations:
        assert all("Projections" in source.name() for source, _ in node.next_functions[:2])
        assert all("Attention" in reader.name() for reader in readers[node])


@each(("family", "widths"), [("nanogpt", 10), ("torchtitan", 12)])
def test_a_block_with_pytorchs_norms_saves_only_what_backward_reads(device, family, widths):
    """The norms' inputs, q, k, v, attention's output and the activation's inputs, with scales.

    These norms save little in bf16 too, so the shares are 10 of 16 widths and 12 of 20.
    """
    model = converted(build(family, device).bfloat16())
    width_bytes = 2 * 76 * hand_written.WIDTH * len(model.layers)
    assert widths <= saved_bytes(model, device) / width_bytes < widths + 0.7


@each("family", OPTIONS)
def test_a_layer_saves_at_most_six_tenths_of_bf16s_memory(device, family):
    plain = build(family, device).bfloat16()
    assert saved_bytes(converted(plain), device) / saved_bytes(plain, device) <= 0.6


@each("family", ["qwen3", "gemma3_text", "phi3", "nanogpt"])
def test_the_work_around_float_products_is_fused_too(device, family):
    plain = build(family, device)
    last = [name for name, each in plain.named_modules() if type(each) is torch.nn.Linear][-2]
    options = {"filter": lambda _, name: name[-6:] == last[-6:]}
    model = converted(plain, **options)
    counts = []
    for each_model in (model, plain):
        with ElementwiseCounter(38, 64) as counter:
            each_model(token_ids(device), use_cache=False)
        counts.append(len(counter.names))
    assert counts[0] < counts[1]
    assert_as_accurate(step(model), step(converted(plain, fuse=False, **options)), step(plain))


@each("family", FAMILIES)
def test_a_frozen_copy_gives_the_trainers_bits(device, family):
    model, ids = converted(build(family, device).bfloat16()), token_ids(device)
    expected = step(model)["logits"]
    with torch.inference_mode():
        found = octavo.freeze(model)(ids, use_cache=False)
    assert torch.equal(getattr(found, "logits", found), expected)


@each("family", ["qwen3", "phi3", *BLOCKS])
def test_a_family_compiles_into_one_graph(device, family):
    plain = build(family, device)
    model = converted(plain)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert_as_accurate(step(model), step(converted(plain, fuse=False)), step(plain))


@each(
    "model_type", ["vit", "bert", "whisper", "gpt2", "bloom", "cohere", "starcoder2", "qwen3_moe"]
)
def test_a_sample_of_the_sweep(model_type):
    result = check(model_type)
    assert result["fusion"].startswith(("whole", "partly"))
    assert result["loss"].startswith("absent" if model_type == "vit" else "fused")


def test_a_diffusion_transformer_is_right():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "axes_dims_rope": (8, 12, 12)}
    widths = {"in_channels": 16, "joint_attention_dim": 64, "pooled_projection_dim": 32}
    plain = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **widths)
    inputs = {
        "hidden_states": torch.randn(2, 24, 16),
        "encoder_hidden_states": torch.randn(2, 8, 64),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(24, 3),
        "txt_ids": torch.rand(8, 3),
    }

    def run(model):
        y = model(**inputs).sample
        y.backward(torch.linspace(-1, 1, y.numel()).view_as(y).mul(99).sin())
        weights = {name: p.grad for name, p in model.named_parameters() if p.dim() == 2}
        return {"y": y.detach(), **weights}

    assert_as_accurate(run(converted(plain)), run(converted(plain, fuse=False)), run(plain))
    assert any(row.fusions for row in octavo.report(converted(plain), inputs))


def test_recognition_names_no_family():
    package = Path(octavo.__file__).parent
    sources = [*(package / "nn").rglob("*.py"), *(package / "_models/convert").glob("*.py")]
    names = re.compile(r"llama|qwen|gemma|phi-?3|olmo|granite|glm-?4|smollm|neox", re.IGNORECASE)
    assert [path.name for path in sources if names.search(path.read_text())] == []


def test_a_mask_that_a_batch_shares_is_saved_once(device):
    options = {"sliding_window": 8, "num_hidden_layers": 2}
    plain = decoder("mistral", device, **options)
    sliding, causal = converted(plain), converted(decoder("mistral", device, num_hidden_layers=2))
    assert_as_accurate(step(sliding), step(converted(plain, fuse=False)), step(plain))
    one_mask, all_heads = 38 * 38 * 4, 2 * 76 * 32 * 4
    # With a mask, transformers also repeats k and v for all heads.
    assert saved_bytes(sliding, device) - saved_bytes(causal, device) < 2 * (
        all_heads + 1.5 * one_mask
    )
