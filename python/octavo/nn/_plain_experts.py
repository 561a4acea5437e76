"""Grouped layers in plain PyTorch: what `revert` makes of the FP8 ones, and their bf16 baseline.

In bf16 on a Hopper GPU, nothing here waits for the host.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from octavo._bridge.autograd import output_dtype
from octavo._layers.fused import ACTIVATIONS
from octavo._layers.moe import check_grouped, routed

MAX_GROUPS_ON_GPU = 1023
"""PyTorch's own limit."""
_ROW_ALIGNMENT_BYTES = 16


def _grouped_product(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Leaves the rows past the last offset unwritten, in the output and in the gradient of `x`."""
    # Autocast has no rule for this operator.
    dtype = output_dtype(x)
    x, weight = x.to(dtype).contiguous(), weight.to(dtype)
    out_features, in_features = weight.shape[1:]
    multiple = _ROW_ALIGNMENT_BYTES // dtype.itemsize
    more_in, more_out = -in_features % multiple, -out_features % multiple
    if not more_in and not more_out:
        return functional.grouped_mm(x, weight.mT, offs=offsets)
    x, weight = functional.pad(x, (0, more_in)), functional.pad(weight, (0, more_in, 0, more_out))
    return functional.grouped_mm(x, weight.mT, offs=offsets)[:, :out_features]


def _checked_ends(offsets: Tensor, rows: int) -> Tensor:
    """Clamped as the FP8 layer does it. PyTorch's product would follow them out of the tensors."""
    ends = offsets.clamp(0, rows).cummax(0).values
    if offsets.is_cpu and not torch.compiler.is_compiling() and not ends.equal(offsets):
        group = int((ends != offsets).nonzero()[0])
        raise ValueError(
            f"octavo.grouped_linear: offsets[{group}] is {int(offsets[group])}, but offsets are "
            f"where the groups end, so they can't be negative, fall or pass the {rows} rows"
        )
    return ends.int()


def _draw_as_linear(parameter: Tensor, in_features: int) -> None:
    bound = 1 / math.sqrt(in_features) if in_features else 0
    torch.nn.init.uniform_(parameter, -bound, bound)


class GroupedLinear(torch.nn.Module):
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.groups = groups
        self.in_features = in_features
        self.out_features = out_features
        weight = torch.empty(groups, out_features, in_features, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.register_parameter(
            "bias", torch.nn.Parameter(weight.new_empty(groups, out_features)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _draw_as_linear(self.weight, self.in_features)
        if self.bias is not None:
            _draw_as_linear(self.bias, self.in_features)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        # Each is read once, because a parametrization computes it at each read.
        weight, bias = self.weight, self.bias
        check_grouped(x, weight, offsets, bias)
        ends = _checked_ends(offsets, x.shape[0])
        rows = torch.arange(x.shape[0], device=x.device)
        group_of_row = torch.searchsorted(ends, rows, right=True)
        is_spare = (group_of_row == self.groups)[:, None]
        y = _grouped_product(x.masked_fill(is_spare, 0), weight, ends)
        if bias is not None:
            # Its gradient is then summed in float32.
            biases = bias.float()[group_of_row.clamp(max=self.groups - 1)]
            y = (y + biases).to(y.dtype)
        return y.masked_fill(is_spare, 0)

    def extra_repr(self) -> str:
        return (
            f"groups={self.groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )


class GatedExperts(torch.nn.Module):
    def __init__(
        self,
        experts: int,
        features: int,
        hidden_features: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
    ) -> None:
        super().__init__()
        self.experts = experts
        self.features = features
        self.hidden_features = hidden_features
        self.activation = activation
        gate_up = torch.empty(experts, 2 * hidden_features, features, device=device, dtype=dtype)
        self.gate_up_proj = torch.nn.Parameter(gate_up)
        self.down_proj = torch.nn.Parameter(gate_up.new_empty(experts, features, hidden_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _draw_as_linear(self.gate_up_proj, self.features)
        _draw_as_linear(self.down_proj, self.hidden_features)

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def experts(rows: Tensor, offsets: Tensor) -> Tensor:
            gate, up = _grouped_product(rows, self.gate_up_proj, offsets).chunk(2, dim=1)
            hidden = ACTIVATIONS[self.activation](gate) * up
            return _grouped_product(hidden, self.down_proj, offsets)

        # Float32 routing weights would widen every expert's output before the sum.
        dtype = output_dtype(x)
        return routed(x.to(dtype), top_k_index, top_k_weights.to(dtype), self.experts, experts)

    def extra_repr(self) -> str:
        return (
            f"experts={self.experts}, features={self.features}, "
            f"hidden_features={self.hidden_features}, activation={self.activation!r}"
        )
