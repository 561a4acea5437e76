"""The layers and models whose files are in stored/.

Run as a program, it writes those files. They are the work of release d66b164, and stay as they are:
a later release that adds a format writes a folder of its own.

Usage: stored_models.py FOLDER
"""

import sys
from pathlib import Path

import torch

import octavo

GRANULARITIES = {"tensor": "tensor", "row": "row", "block": (128, 128)}
LAYERS = {
    # Two blocks each way, with a partial one at the edge.
    "linear": lambda: torch.nn.Linear(130, 129),
    "experts": lambda: octavo.nn.GatedExperts(2, 32, 16),
}
FORMATS = ["compressed-tensors", "fp8"]
FAMILIES = {"llama": {}, "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2}}
ROW_DIM = 8


def _arguments(kind):
    if kind == "linear":
        return (torch.randn(2, 130),)
    return torch.randn(3, 32), torch.tensor([[0, 1], [1, 0], [0, 1]]), torch.rand(3, 2)


def _frozen_layer(kind, granularity):
    layer = LAYERS[kind]()
    for parameter in layer.parameters():
        # Rows differ in size, so that a scale that is read from the wrong place shows.
        parameter.normal_(std=0.1).mul_(torch.rand(*parameter.shape[:-1], 1) + 0.5)
    octavo.freeze(layer, granularity)
    arguments = _arguments(kind)
    return {"state": layer.state_dict(), "arguments": arguments, "y": layer(*arguments)}


def _delayed_scaling():
    layer, x = octavo.graph.DelayedScaling(history=4), torch.randn(3, 5)
    for size in (1, 3, 2):
        layer(x * size)
    return {"state": layer.state_dict(), "x": x, "y": layer.eval()(x)}


def _quantized(granularity):
    quantized = octavo.quantize(torch.randn(3, 130), granularity=granularity)
    return {"quantized": quantized, "values": quantized.dequantize()}


def _payloads(backward):
    x = torch.randn(3, 21)
    plain = octavo.codec.encode(x, backward=backward)
    padded = octavo.codec.encode_padded(x, ROW_DIM, backward=backward)
    return {
        "plain": plain,
        "plain values": octavo.codec.decode(plain, backward=backward),
        "padded": padded,
        "padded values": octavo.codec.decode_padded(padded, ROW_DIM, backward=backward),
    }


def _write_checkpoint(folder, family, format):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        family, initializer_range=0.1, **sizes, **heads, **FAMILIES[family]
    )
    octavo.save(AutoModelForCausalLM.from_config(config), folder, format=format)
    tokens = torch.randint(16, (1, 8))
    return {"tokens": tokens, "logits": octavo.load(folder)(tokens).logits}


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    files = {
        "frozen": {
            (kind, name): _frozen_layer(kind, granularity)
            for kind in LAYERS
            for name, granularity in GRANULARITIES.items()
        },
        "delayed_scaling": _delayed_scaling(),
        "quantized": {name: _quantized(each) for name, each in GRANULARITIES.items()},
        "payloads": {backward: _payloads(backward) for backward in (False, True)},
        "logits": {
            (family, format): _write_checkpoint(folder / f"{family}-{format}", family, format)
            for family in FAMILIES
            for format in FORMATS
        },
    }
    for name, content in files.items():
        torch.save(content, folder / f"{name}.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
