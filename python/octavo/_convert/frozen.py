"""Layers that keep their weights in FP8 alone. Like converted ones, they get another class."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from octavo import _bypass, _experts, _plain_experts
from octavo._convert import adapters, classes, dispatched
from octavo._granularity import Granularity
from octavo._layout import empty_codes, has_padded_rows
from octavo._linear import frozen_linear
from octavo._weight import FROZEN_DTYPE, FrozenWeight


class Layout(NamedTuple):
    """How a layer holds one of its weights."""

    granularity: Granularity
    parts: int = 1
    is_transposed: bool = False
    """Whether it is [in_features, out_features] in the `state_dict`, as its scale then is."""

    def turned(self, tensor: Tensor) -> Tensor:
        """From the layer's view of a weight or a scale to the passes', or back."""
        return tensor.mT if self.is_transposed and tensor.dim() > 0 else tensor


def scale_name(weight: str) -> str:
    return f"{weight}_scale"


def input_scale_name(weight: str) -> str:
    return "input_scale" if weight == "weight" else f"{weight}_input_scale"


class Frozen(torch.nn.Module):
    #: `convert` has no say here.
    recipe = None
    #: What the weights were, or have been asked to become. peft gives its adapters this dtype.
    compute_dtype: torch.dtype
    _layouts: dict[str, Layout]
    _amax_limit: float | None

    def _weight(self, name: str = "weight") -> FrozenWeight:
        # A module's attributes take several times as long to find.
        codes, buffers = self._parameters.get(name), self._buffers
        if codes is None:
            codes = self._codes_without_parameter(name)
        if codes.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"octavo.freeze: {name} requires a gradient, but it is frozen in FP8; call "
                "requires_grad_(False) on it, and train adapters such as LoRA's"
            )
        layout = self._layouts[name]
        return FrozenWeight(
            layout.turned(codes),
            layout.turned(buffers[scale_name(name)]),  # type: ignore[arg-type]
            layout.granularity,
            layout.parts,
            self._amax_limit,
            buffers.get(input_scale_name(name)),
        )

    def _codes_without_parameter(self, name: str) -> Any:
        """FSDP1 leaves only an attribute of a parameter."""
        if parametrize.is_parametrized(self, name):
            raise adapters.refusal(name)
        return getattr(self, name)

    def _scale_names(self) -> list[str]:
        names = (name(each) for each in self._layouts for name in (scale_name, input_scale_name))
        return [name for name in names if name in self._buffers]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Codes and scales follow the model's device, but not its dtype."""
        fixed = {id(getattr(self, name)) for name in (*self._layouts, *self._scale_names())}

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if id(tensor) not in fixed:
                return fn(tensor)
            # Asked of an empty tensor, so that no weight is ever widened.
            wanted = fn(tensor.new_empty(0))
            return fn(tensor) if wanted.dtype == tensor.dtype else tensor.to(wanted.device)

        some_weight = getattr(self, next(iter(self._layouts)))
        self.compute_dtype = fn(some_weight.new_empty(0, dtype=self.compute_dtype)).dtype
        super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]
        self._lay_out_weights()
        return self

    def _lay_out_weights(self) -> None:
        """A move or a copy closes the gaps between rows, and each product would then copy them."""
        for name, layout in self._layouts.items():
            weight = getattr(self, name)
            codes = layout.turned(weight.detach())
            if type(codes) is Tensor and not has_padded_rows(codes):
                weight.data = layout.turned(
                    empty_codes(codes, codes.shape, codes.dtype).copy_(codes)
                )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """PyTorch would round a float weight to codes that no scale belongs to."""
        for name in self._layouts:
            dtype = getattr(state_dict.get(prefix + name), "dtype", FROZEN_DTYPE)
            if dtype != FROZEN_DTYPE:
                raise TypeError(
                    f"octavo.freeze: {prefix}{name} is {dtype} in the state_dict, but the layer is "
                    "frozen; load such weights first, and freeze the model then"
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._lay_out_weights()

    def extra_repr(self) -> str:
        granularity = next(iter(self._layouts.values())).granularity
        return ", ".join(filter(None, (super().extra_repr(), f"frozen={granularity!r}")))


class _Linear(Frozen):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, _bypass.Projected):
            return input.output_of(self)
        return frozen_linear(input, self._weight(), self.bias)


class _Conv1D(Frozen):
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return frozen_linear(x, self._weight(), self.bias)

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, {self.extra_repr()})"


class _GroupedLinear(Frozen):
    bias: Tensor | None

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        return _experts.apply_grouped(x, self._weight(), offsets, self.bias)


class _GatedExperts(Frozen):
    activation: str

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down = self._weight("gate_up_proj"), self._weight("down_proj")
        return _experts.gated_experts(
            x, gate_up, down, top_k_index, top_k_weights, activation=self.activation
        )


class _Experts(Frozen):
    parametrizations: Any

    def _codes_without_parameter(self, name: str) -> Any:
        is_adapted = adapters.update_of(self, name) is not None
        return self.parametrizations[name].original if is_adapted else getattr(self, name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        names = dispatched.weight_names(self)
        up, down = map(self._weight, names)
        updates = {
            name: self._layouts[name].turned(update)
            for name in names
            if name not in self._parameters
            and (update := adapters.update_of(self, name)) is not None
        }
        return dispatched.forward_with(
            self, up, down, hidden_states, top_k_index, top_k_weights, updates=updates
        )


_KINDS: dict[type, type] = {
    torch.nn.Linear: _Linear,
    _plain_experts.GroupedLinear: _GroupedLinear,
    _plain_experts.GatedExperts: _GatedExperts,
}


@functools.cache
def frozen_class(original: type) -> type:
    kind = next((kind for plain, kind in _KINDS.items() if issubclass(original, plain)), None)
    if kind is None:
        kind = _Experts if hasattr(original, "_apply_gate") else _Conv1D
        # This may be a process that only unpickles the module.
        dispatched.recognize()
    frozen: Any = classes.derive(original, (kind, original), frozen_class, {})
    if original is torch.nn.Linear:
        _bypass.KNOWN_FORWARDS[frozen] = frozen.forward
    return frozen  # type: ignore[no-any-return]
