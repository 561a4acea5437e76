"""Cross-entropy on a head's logits is fused however it is spelled, and a near miss runs plainly."""

import pytest
import torch
from torch.nn import functional as F

from checks import assert_equal, assert_same_bits
from fused_heads import (
    BATCH,
    LENGTH,
    VOCABULARY,
    Largest,
    assert_near_gradients,
    assert_near_loss,
    batch,
    flat_loss,
    fused_losses,
    gradients_of,
    pair,
)

V = VOCABULARY


def ramp(z):
    return torch.linspace(-2, 2, V, device=z.device)


def smoothed(z, y):
    negated = -F.log_softmax(z, dim=-1)
    own = negated.gather(dim=-1, index=y.clamp(min=0).unsqueeze(-1))
    own.masked_fill_(y.unsqueeze(-1) < 0, 0.0)
    return (
        0.7 * own.mean() + 0.3 * negated.sum(dim=-1, keepdim=True, dtype=torch.float32).mean() / V
    )


def scaled_in_place(z, y):
    loss = flat_loss(z, y)
    loss *= 3
    return loss


def masked_in_place(z, y):
    flat = z.view(-1, V)
    z[..., 7] = -9.0
    return F.cross_entropy(flat, y.flatten())


FUSED = {
    "view": lambda z, y: F.cross_entropy(z.view(-1, V), y.view(-1)),
    "float": lambda z, y: F.cross_entropy(z.float().flatten(0, 1), y.flatten()),
    "keywords": lambda z, y: F.cross_entropy(input=z.flatten(end_dim=-2), target=y.flatten()),
    "module": lambda z, y: torch.nn.CrossEntropyLoss(label_smoothing=0.2)(
        z.view(-1, V), y.view(-1)
    ),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "transposed copy": lambda z, y: F.cross_entropy(z.permute(0, 2, 1).contiguous().float(), y),
    "transposed, then sliced": lambda z, y: F.cross_entropy(z.movedim(-1, 1)[..., :-1], y[:, 1:]),
    "time first": lambda z, y: flat_loss(z.transpose(0, 1), y.t()),
    "shifted": lambda z, y: flat_loss(z[..., :-1, :].contiguous(), y[..., 1:]),
    "narrowed": lambda z, y: flat_loss(z.narrow(1, 3, 30).select(0, 2), y[2, 3:33]),
    "regrouped": lambda z, y: flat_loss(z.view(6, 20, -1)[1::2, None], y.view(6, 20)[1::2]),
    "masked rows": lambda z, y: F.cross_entropy(z[y > 60], y[y > 60]),
    "chosen rows": lambda z, y: flat_loss(z[:, y[1, :30] % LENGTH], y[:, :30]),
    "sum": lambda z, y: flat_loss(z, y, reduction="sum") / 77,
    "each token": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "another ignored label": lambda z, y: flat_loss(z, y.clamp(min=9), ignore_index=9),
    "scales": lambda z, y: flat_loss(3 * z / 4.0, y),
    "soft cap": lambda z, y: flat_loss(torch.tanh(z / 2.5) * 2.5, y),
    "scales around a cap": lambda z, y: flat_loss(F.tanh(z * 0.3).mul(4).float() / 0.8, y),
    "another bias": lambda z, y: flat_loss((z + ramp(z)[None]) * 0.5, y),
    "log-softmax": lambda z, y: F.nll_loss(F.log_softmax(z.view(-1, V), 1), y.view(-1)),
    "smoothed by hand": smoothed,
    "scaled in place": scaled_in_place,
}

PLAIN = {
    "class weights": lambda z, y: flat_loss(z, y, weight=ramp(z).abs().to(z.dtype)),
    "probabilities": lambda z, y: F.cross_entropy(z[0], ramp(z).softmax(0).expand(LENGTH, V)),
    "over the tokens": lambda z, y: F.cross_entropy(
        z, y[:, :1].clamp(0, 9).expand(BATCH, V), reduction="none"
    ),
    "another width": lambda z, y: F.cross_entropy(z.view(-1, 2 * V), y.flatten()[::2]),
    "some classes": lambda z, y: flat_loss(z[..., :200], y.clamp(max=199)),
    "flipped classes": lambda z, y: flat_loss(z[..., torch.arange(V - 1, -1, -1)], y),
    "negative scale": lambda z, y: flat_loss(z * -1.0, y),
    "a scale for each class": lambda z, y: flat_loss(z * ramp(z), y),
    "a bias for each token": lambda z, y: flat_loss(z + (y[..., None] * ramp(z) / V), y),
    "a bias after a scale": lambda z, y: flat_loss(z * 2 + ramp(z), y),
    "twice itself": lambda z, y: flat_loss(z + z, y),
    "two caps": lambda z, y: flat_loss(z.tanh().tanh(), y),
    "rounded quotient": lambda z, y: flat_loss(z + z.div(2, rounding_mode="floor"), y),
    "no log-softmax": lambda z, y: F.nll_loss(z.view(-1, V), y.view(-1)),
    "log-softmax of tokens": lambda z, y: F.nll_loss(z.view(-1, V).log_softmax(0), y.view(-1)),
    "log-probabilities": lambda z, y: z.log_softmax(-1).gather(-1, y.abs()[..., None]).sum(),
    "float64": lambda z, y: flat_loss(z.to(torch.float64), y),
    "one token": lambda z, y: F.cross_entropy(z[1, 1], y[1, 1]),
    "bytes": lambda z, y: F.cross_entropy(z[1], y[1].byte()),
    "a write in place": masked_in_place,
    "chunks": lambda z, y: sum(map(flat_loss, z.chunk(4, 1), y.chunk(4, 1))),
}


def run(model, spelling, device, autocast=None):
    ids, labels = batch(device)
    with torch.autocast(device, autocast, enabled=autocast is not None):
        loss = spelling(model(ids), labels)
    loss.backward(torch.linspace(1, 2, loss.numel(), device=device).view(loss.shape).to(loss.dtype))
    return loss.detach(), gradients_of(model)


@pytest.mark.parametrize("name", FUSED)
def test_a_spelling_is_fused_and_stores_no_logits(device, name):
    model, plain = pair(device, bias=True)
    with Largest() as largest:
        loss, gradients = run(model, FUSED[name], device)
    with Largest() as plain_largest:
        exact, exact_gradients = run(plain, FUSED[name], device)
    assert largest.size <= model.output.weight.numel() < plain_largest.size
    assert_near_loss(loss, exact)
    assert_near_gradients(gradients, exact_gradients)


@pytest.mark.parametrize("name", ["view", "float", "soft cap", "log-softmax", "smoothed by hand"])
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [
        (torch.bfloat16, None),
        (torch.float16, None),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
    ],
)
def test_the_loss_has_the_plain_dtype(device, name, dtype, autocast):
    model, plain = pair(device, dtype, tied=True)
    with fused_losses() as calls:
        loss, gradients = run(model, FUSED[name], device, autocast)
    exact, exact_gradients = run(plain, FUSED[name], device, autocast)
    assert calls.called
    assert_near_loss(loss, exact)
    assert_near_gradients(gradients, exact_gradients)


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_near_miss_gives_the_plain_bits(device, name, autocast):
    model, plain = pair(device)
    with fused_losses() as calls:
        loss, gradients = run(model, PLAIN[name], device, autocast)
    exact, exact_gradients = run(plain, PLAIN[name], device, autocast)
    assert not calls.called
    assert_equal(loss, exact)
    assert_same_bits(gradients["output.weight"], exact_gradients["output.weight"])
    assert_same_bits(gradients["norm.weight"], exact_gradients["norm.weight"])


def test_a_loss_for_each_sequence_keeps_few_gradients_of_the_weight(device):
    def each(z, y):
        return sum(F.cross_entropy(z[i, j::2], y[i, j::2]) for i in range(BATCH) for j in (0, 1))

    model, plain = pair(device)
    with fused_losses() as calls:
        loss, gradients = run(model, each, device)
    exact, exact_gradients = run(plain, each, device)
    assert calls.call_count == 2
    assert_near_loss(loss, exact)
    assert_near_gradients(gradients, exact_gradients)


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda z, y: F.cross_entropy(z.view(-1, V), y[0]), ValueError),
        (lambda z, y: flat_loss(z, y.int()), RuntimeError),
        (lambda z, y: flat_loss(z, y, reduction="most"), ValueError),
        (lambda z, y: flat_loss(z, y, label_smoothing=2.0), RuntimeError),
        (lambda z, y: z[:, :-1].view(-1, V), RuntimeError),
        (lambda z, y: z[BATCH], IndexError),
    ],
)
def test_a_mistake_raises_as_in_plain_code(mistake, error):
    for model in pair():
        with pytest.raises(error):
            run(model, mistake, "cpu")
