"""Transformer blocks as people write them without a library."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, HEAD = 128, 4, 32


class OptionalBiasNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(WIDTH)), None

    def forward(self, x):
        return functional.layer_norm(x, self.gain.shape, self.gain, self.shift, 1e-5)


class JoinedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x):
        batch, length, width = x.size()
        parts = self.into(x).split(width, dim=2)
        q, k, v = (part.view(batch, length, HEADS, HEAD).transpose(1, 2) for part in parts)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.dropout(self.out(y.transpose(1, 2).contiguous().view(batch, length, width)))


class GptBlock(nn.Module):
    """In the style of nanoGPT: LayerNorm, one weight for q, k and v, and a plain MLP."""

    def __init__(self):
        super().__init__()
        self.first, self.second = OptionalBiasNorm(), OptionalBiasNorm()
        self.attention = JoinedAttention()
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.0)
        )

    def forward(self, x, _):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def rotated(x, table):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    turned = pairs * table.view(1, -1, 1, HEAD // 2)
    return torch.view_as_real(turned).flatten(3).type_as(x)


class ComplexAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x, table):
        batch, length, _ = x.shape
        q, k, v = self.a(x), self.b(x), self.c(x)
        q, k, v = (each.view(batch, length, -1, HEAD) for each in (q, k, v))
        q, k = rotated(q, table), rotated(k, table)
        heads = (each.transpose(1, 2) for each in (q, k, v))
        y = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.d(y.transpose(1, 2).contiguous().view(batch, length, -1))


class SwiGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1 = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.w2 = nn.Linear(3 * WIDTH, WIDTH, bias=False)
        self.w3 = nn.Linear(WIDTH, 3 * WIDTH, bias=False)

    def forward(self, x):
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class TitanBlock(nn.Module):
    """In the style of torchtitan: PyTorch's RMSNorm, and a rotation by complex numbers."""

    def __init__(self):
        super().__init__()
        self.attention, self.feed_forward = ComplexAttention(), SwiGlu()
        self.first, self.second = nn.RMSNorm(WIDTH, eps=1e-5), nn.RMSNorm(WIDTH, eps=1e-5)

    def forward(self, x, table):
        h = x + self.attention(self.first(x), table)
        return h + self.feed_forward(self.second(h))


class LanguageModel(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.layers = nn.ModuleList(block() for _ in range(2))

    def forward(self, ids, use_cache=False):
        positions = torch.arange(ids.shape[1], device=ids.device)
        angles = torch.outer(positions, 0.7 ** torch.arange(HEAD // 2, device=ids.device))
        x, table = self.embedding(ids), torch.polar(torch.ones_like(angles), angles)
        for layer in self.layers:
            x = layer(x, table)
        return self.head(x)
