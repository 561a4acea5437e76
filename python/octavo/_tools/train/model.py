"""A Llama-style language model over bytes, in plain PyTorch, to be run under bf16 autocast."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from octavo._layers.plain_sparsity import SquaredReluMLP
from octavo._tools.train.rotary import rotate, rotation_table
from octavo._tools.train.settings import VOCABULARY, Settings
from octavo.nn._plain_experts import GatedExperts

OnImbalance = Callable[[Tensor], None] | None
"""Is given a layer's balancing loss. FSDP would hand the layer a copy of a list."""


class _RMSNorm(nn.RMSNorm):
    """Casts its output once, where autocast would cast it for each layer that reads it."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-5)

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y.bfloat16() if torch.is_autocast_enabled(x.device.type) else y


class _Attention(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.head_width = settings.head_width
        self.q_proj = nn.Linear(settings.width, settings.attention_width, bias=False)
        self.k_proj = nn.Linear(settings.width, settings.attention_width, bias=False)
        self.v_proj = nn.Linear(settings.width, settings.attention_width, bias=False)
        self.o_proj = nn.Linear(settings.attention_width, settings.width, bias=False)

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        heads, (cos, sin) = (-1, self.head_width), rotations
        q = rotate(self.q_proj(x).unflatten(-1, heads), cos, sin)
        k = rotate(self.k_proj(x).unflatten(-1, heads), cos, sin)
        v = self.v_proj(x).unflatten(-1, heads)
        mixed = functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
        )
        y: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return y


class _MLP(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(settings.width, settings.hidden_width, bias=False)
        self.up_proj = nn.Linear(settings.width, settings.hidden_width, bias=False)
        self.down_proj = nn.Linear(settings.hidden_width, settings.width, bias=False)
        self.act_fn = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return y


class _Mixture(nn.Module):
    """Sends each token to the experts that its router scores highest, as Mixtral does."""

    def __init__(self, settings: Settings, experts: int) -> None:
        super().__init__()
        self.top_k = settings.experts_per_token
        self.router = nn.Linear(settings.width, experts, bias=False)
        self.experts = GatedExperts(experts, settings.width, settings.expert_width)

    def forward(self, x: Tensor, on_imbalance: OnImbalance) -> Tensor:
        tokens = x.flatten(0, 1)
        probabilities = self.router(tokens).softmax(1, dtype=torch.float32)
        scores, choices = probabilities.topk(self.top_k)
        if on_imbalance is not None:
            # Switch Transformer's measure, which is 1 where all experts are chosen alike.
            shares = torch.zeros_like(probabilities).scatter_(1, choices, 1 / self.top_k).mean(0)
            on_imbalance(len(shares) * (shares * probabilities.mean(0)).sum())
        y: Tensor = self.experts(tokens, choices, scores / scores.sum(1, keepdim=True))
        return y.view(x.shape)


def _build_mlp(settings: Settings) -> nn.Module:
    if settings.experts:
        return _Mixture(settings, settings.experts)
    if settings.is_gated:
        return _MLP(settings)
    return SquaredReluMLP(settings.width, settings.hidden_width)


class _DecoderLayer(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.input_layernorm = _RMSNorm(settings.width)
        self.self_attn = _Attention(settings)
        self.post_attention_layernorm = _RMSNorm(settings.width)
        self.mlp = _build_mlp(settings)

    def forward(self, x: Tensor, rotations: Tensor, on_imbalance: OnImbalance) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotations)
        arguments = (on_imbalance,) if isinstance(self.mlp, _Mixture) else ()
        y: Tensor = x + self.mlp(self.post_attention_layernorm(x), *arguments)
        return y


class LanguageModel(nn.Module):
    """Takes [batch, context] bytes to the logits of each next byte.

    Parameters and the residual stream are float32. The initial weights follow from the seed.
    """

    rotations: Tensor

    def __init__(self, settings: Settings, device: torch.device) -> None:
        super().__init__()
        with device:
            self.embedding = nn.Embedding(VOCABULARY, settings.width)
            self.layers = nn.ModuleList(_DecoderLayer(settings) for _ in range(settings.layers))
            self.norm = _RMSNorm(settings.width)
            self.lm_head = nn.Linear(settings.width, VOCABULARY, bias=False)
        rotations = rotation_table(settings.context, settings.head_width)
        self.register_buffer("rotations", rotations.to(device, torch.bfloat16), persistent=False)
        self._draw_weights(settings, torch.Generator(device).manual_seed(settings.seed))

    def _draw_weights(self, settings: Settings, generator: torch.Generator) -> None:
        # An embedding of unit size isn't drowned by the layers' first updates.
        nn.init.normal_(self.embedding.weight, generator=generator)
        # What all the branches add to the residual stream is the same at every depth.
        branch_std = settings.weight_std / math.sqrt(2 * settings.layers)
        for name, weight in self.named_parameters():
            if weight.dim() > 1 and weight is not self.embedding.weight:
                std = branch_std if "o_proj" in name or "down_proj" in name else settings.weight_std
                nn.init.normal_(weight, std=std, generator=generator)

    def forward(self, tokens: Tensor, on_imbalance: OnImbalance = None) -> Tensor:
        """Each layer of experts gives its balancing loss to `on_imbalance`."""
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, self.rotations, on_imbalance)
        logits: Tensor = self.lm_head(self.norm(x))
        return logits
