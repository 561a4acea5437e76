"""The norms and the rotary embedding of q and k, in plain PyTorch and by Octavo."""

from dataclasses import dataclass, replace

import torch

from checks import assert_within, rounding_error
from octavo._layers.fused import Norm
from octavo._layers.rotary import rotate_heads

BF16 = torch.bfloat16
# Of float32 arithmetic, beside the largest value of a result: a few dozen roundings.
_ARITHMETIC_ERROR = 2.0**-19


@dataclass(frozen=True)
class Form:
    size: int = 32
    rotary_size: int | None = None
    """By default the whole head."""
    heads: tuple[int, ...] = (3, 2)
    pairs: bool = False
    half_tables: bool = False
    norms: tuple[bool, ...] = (False, False)
    weight: str | None = "shared"
    """As the bias: "shared" by all heads, or "own" to each."""
    bias: str | None = None
    weight_offset: float = 0.0
    is_centered: bool = False
    over_all_heads: bool = False
    epsilon: float = 1e-5


BOTH = (True, True)
LAYER_NORM = Form(norms=BOTH, bias="shared", is_centered=True)
FORMS = {
    "llama": Form(64),
    "qwen3": Form(128, norms=BOTH),
    "gemma3": Form(256, heads=(4, 1), norms=BOTH, weight_offset=1.0),
    "phi4": Form(128, 96),
    "olmo2": Form(128, heads=(5, 5), norms=BOTH, weight="own", over_all_heads=True),
    "olmo2, grouped": Form(16, heads=(6, 2), norms=BOTH, weight="own", over_all_heads=True),
    "neox": Form(80, 20),
    "glm4": Form(128, 64, pairs=True),
    "torchtitan": Form(64, pairs=True, half_tables=True, norms=BOTH),
    "nanogpt": Form(96, half_tables=True, norms=BOTH, weight=None),
    "no rotation": Form(72, 0, norms=BOTH),
    "layer norm": LAYER_NORM,
    "layer norm by head": replace(LAYER_NORM, size=40, rotary_size=16, weight="own", bias="own"),
    "layer norm over all": replace(
        LAYER_NORM, heads=(40, 3), weight="own", bias="own", over_all_heads=True
    ),
    "norm of k alone": Form(norms=(False, True)),
    "q alone": Form(heads=(3,), norms=(True,)),
    "ragged halves": replace(LAYER_NORM, size=27, rotary_size=18),
    "ragged pairs": replace(LAYER_NORM, size=27, rotary_size=22, pairs=True),
    "ragged half tables": Form(24, 6, pairs=True, half_tables=True, norms=BOTH),
    "more than a warp": replace(LAYER_NORM, size=512, rotary_size=20, heads=(2, 1)),
}


def draw(form, batch=2, tokens=7, dtype=BF16):
    """Tensors by name. The tables hold no real angles, so that an entry taken amiss shows."""
    tensors = {}
    for name, heads, has_norm in zip("qk", form.heads, form.norms, strict=False):
        sizes = torch.randn(batch, tokens, heads, 1).exp2()
        tensors[name] = (torch.randn(batch, tokens, heads, form.size) + 0.5) * sizes
        own = (heads * form.size,) if form.over_all_heads else (heads, form.size)
        for part, kind in (("weight", form.weight), ("bias", form.bias)):
            if has_norm and kind:
                tensors[f"{name} {part}"] = torch.randn(own if kind == "own" else form.size)
    if rotary_size := form.size if form.rotary_size is None else form.rotary_size:
        for name in ("cos", "sin"):
            tensors[name] = torch.randn(batch, tokens, rotary_size // (1 + form.half_tables))
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def moved(tensors, *place):
    return {name: tensor.to(*place) for name, tensor in tensors.items()}


def fused(form, tensors, dtype=None):
    names = "qk"[: len(form.heads)]
    norms = [
        Norm(
            tensors.get(f"{name} weight"),
            form.epsilon,
            form.weight_offset,
            tensors.get(f"{name} bias"),
            form.is_centered,
        )
        if form.norms[i]
        else None
        for i, name in enumerate(names)
    ]
    return rotate_heads(
        [tensors[name] for name in names],
        tensors.get("cos"),
        tensors.get("sin"),
        norms=norms,
        over_all_heads=form.over_all_heads,
        pairs=form.pairs,
        half_tables=form.half_tables,
        dtype=dtype,
    )


def _normalized(form, x, weight, bias):
    n = x.flatten(2) if form.over_all_heads else x
    if form.is_centered:
        n = n - n.mean(-1, keepdim=True)
    n = n * (n.square().mean(-1, keepdim=True) + form.epsilon).rsqrt()
    if weight is not None:
        n = n * (form.weight_offset + weight)
    return (n if bias is None else n + bias).view_as(x)


def _rotated(form, x, cos, sin):
    if form.half_tables:
        cos, sin = (t.repeat_interleave(2, -1) if form.pairs else t.tile(2) for t in (cos, sin))
    x, rest = x.tensor_split([cos.shape[-1]], -1)
    if form.pairs:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.cat([x * cos[:, :, None] + turned * sin[:, :, None], rest], -1)


def plain(form, tensors):
    ys = []
    for name, _, has_norm in zip("qk", form.heads, form.norms, strict=False):
        y = tensors[name]
        if has_norm:
            y = _normalized(form, y, tensors.get(f"{name} weight"), tensors.get(f"{name} bias"))
        ys.append(_rotated(form, y, tensors["cos"], tensors["sin"]) if "cos" in tensors else y)
    return tuple(ys)


def draw_gradients(tensors, dtype=None):
    xs = [tensors[name] for name in "qk" if name in tensors]
    return [torch.randn(x.shape).to(x.device, dtype or x.dtype) for x in xs]


def both_passes(function, tensors, gradients, trained=None):
    """The results and the gradients, by name. A result whose gradient is None isn't used."""
    trained = [name for name in tensors if name[0] in "qk"] if trained is None else trained
    leaves = {name: each.detach().requires_grad_(name in trained) for name, each in tensors.items()}
    ys = function(leaves)
    used = [(y, g) for y, g in zip(ys, gradients, strict=True) if g is not None and y.requires_grad]
    torch.autograd.backward(*zip(*used, strict=True))
    results = {f"rotated {name}": y.detach() for name, y in zip("qk", ys, strict=False)}
    return results | {name: each.grad for name, each in leaves.items() if each.grad is not None}


def assert_matches_plain(form, tensors, gradients=None, trained=None, dtype=None):
    """Holds each element to one rounding of what float64 gives. Returns Octavo's results."""
    gradients = gradients or draw_gradients(tensors, dtype)
    actual = both_passes(lambda given: fused(form, given, dtype), tensors, gradients, trained)
    wide = [None if each is None else each.to("cpu", torch.float64) for each in gradients]
    expected = both_passes(
        lambda given: plain(form, given), moved(tensors, "cpu", torch.float64), wide, trained
    )
    assert actual.keys() == expected.keys()
    for name, exact in expected.items():
        result = actual[name]
        assert result.dtype == (
            tensors[name].dtype if name in tensors else dtype or tensors["q"].dtype
        )
        error = _ARITHMETIC_ERROR * exact.abs().max() if exact.numel() else 0
        bound = error + rounding_error(exact.abs() + error, result.dtype)
        assert_within(result, exact, bound, name)
    return actual
