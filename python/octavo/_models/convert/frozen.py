"""Layers that keep their weights in FP8 alone. Like converted ones, they get another class."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from octavo._bridge.checks import is_dtensor
from octavo._bridge.frozen_codes import WAY_OUT, FrozenCodes, guard, refuse, unguard
from octavo._bridge.strides import as_padded_rows
from octavo._layers import moe
from octavo._layers.linear import frozen_linear
from octavo._layers.weight import FROZEN_DTYPE, FrozenWeight
from octavo._models import transformers_internals as internals
from octavo._models.convert import classes, dispatched, pretrained
from octavo._models.convert.adapters import refusal
from octavo._ops.granularities import Granularity
from octavo.nn import _fusion_guards, _plain_experts
from octavo.nn._fusion.scope import fused_linear, run_unrecorded


class Layout(NamedTuple):
    """How a layer holds one of its weights."""

    granularity: Granularity
    parts: int = 1
    is_transposed: bool = False
    """Whether it is [in_features, out_features] in the `state_dict`, as its scale then is."""
    recipe: str | None = None
    """The recipe that rounds the weight, or that casts a frozen layer's input."""

    def transposed(self, tensor: Tensor) -> Tensor:
        """If `is_transposed`: a weight or a scale from the `state_dict` to [out, in], or back."""
        return tensor.mT if self.is_transposed and tensor.dim() > 0 else tensor


def scale_name(weight: str) -> str:
    return f"{weight}_scale"


def input_scale_name(weight: str) -> str:
    return "input_scale" if weight == "weight" else f"{weight}_input_scale"


def _refuse_fp8_input() -> NoReturn:
    raise TypeError(
        f"octavo.freeze: a frozen layer's input is {FROZEN_DTYPE}, but must be in a float dtype. "
        f"Other code has probably cast it to the dtype of a frozen weight; {WAY_OUT}"
    )


class Frozen(torch.nn.Module):
    #: `convert` has no say here.
    recipe = None
    #: What the weights were, or have been asked to become. peft gives its adapters this dtype.
    compute_dtype: torch.dtype
    _layouts: dict[str, Layout]
    _amax_limit: float | None
    #: The order of the parameters in the plain layer, which the `state_dict` keeps.
    _parameter_order: list[str]

    def _weight(self, name: str = "weight") -> FrozenWeight:
        # `Module.__getattr__` takes several times as long as these lookups.
        held, buffers = self._parameters.get(name), self._buffers
        if held is None:
            held = self._codes_without_parameter(name)
        if held.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"octavo.freeze: {name} requires a gradient, but it is frozen in FP8; call "
                "requires_grad_(False) on it and train adapters such as LoRA's, or call "
                "octavo.unfreeze(model) to train it"
            )
        layout = self._layouts[name]
        return FrozenWeight(
            layout.transposed(held.codes if isinstance(held, FrozenCodes) else held),
            layout.transposed(buffers[scale_name(name)]),  # type: ignore[arg-type]
            layout.granularity,
            layout.parts,
            self._amax_limit,
            buffers.get(input_scale_name(name)),
            layout.recipe == "tensorwise",
        )

    def _values(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """The weight as the plain layer would hold it."""
        with torch.no_grad():
            values = self._weight(name).dequantize(dtype or self.compute_dtype)
        return self._layouts[name].transposed(values).contiguous()

    def _codes_without_parameter(self, name: str) -> Any:
        """Wrappers of a module may leave only an attribute of a parameter."""
        if parametrize.is_parametrized(self, name):
            raise refusal(name)
        return getattr(self, name)

    def _scale_names(self) -> list[str]:
        names = (name(each) for each in self._layouts for name in (scale_name, input_scale_name))
        return [name for name in names if name in self._buffers]

    def _guarded(self) -> dict[str, FrozenCodes]:
        """The weights that are plain `FrozenCodes`: neither sharded nor parametrized."""
        parameters: Any = self._parameters.items()
        return {name: each for name, each in parameters if isinstance(each, FrozenCodes)}

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """A weight that is assigned has to belong to the layer's scales."""
        held = self._parameters.get(name)
        if isinstance(held, FrozenCodes) and not (held.fits(param) or is_dtensor(param)):
            refuse(f"assigning to {name}")
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Codes and scales follow the model's device, but not its dtype."""
        scales = [getattr(self, name) for name in self._scale_names()]

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if tensor.dtype != FROZEN_DTYPE and not any(tensor is each for each in scales):
                return fn(tensor)
            # `fn` is tried on an empty tensor, so that no weight is ever widened.
            wanted = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if wanted.dtype == tensor.dtype else tensor.to(wanted.device)

        self.compute_dtype = fn(scales[0].new_empty(0, dtype=self.compute_dtype)).dtype
        guarded = self._guarded()
        moved = {name: keeping_dtype(each.codes) for name, each in guarded.items()}
        # PyTorch would swap a wrapper, which fails once a compiler or a view refers to it.
        self._parameters.update(dict.fromkeys(guarded))
        try:
            super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(guarded)  # type: ignore[arg-type]
        for name, codes in moved.items():
            self._set_codes(name, codes)
        return self

    def _set_codes(self, name: str, codes: Tensor) -> None:
        """A move or a copy closes the gaps between rows, and each product would then copy them."""
        held, layout = self._guarded()[name], self._layouts[name]
        if type(codes) is Tensor:
            codes = layout.transposed(as_padded_rows(layout.transposed(codes)))
        if codes.is_meta == held.is_meta:
            held.data = guard(codes)
        else:
            setattr(self, name, FrozenCodes(codes, held.requires_grad, held.owner))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Ordinary tensors, which load without Octavo."""
        own: dict[str, Tensor] = {}
        super()._save_to_state_dict(own, "", keep_vars)
        for name in dict.fromkeys((*self._parameter_order, *own)):
            if name in own:
                is_weight = name in self._layouts
                destination[prefix + name] = unguard(own[name]) if is_weight else own[name]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """PyTorch would round a float weight to codes that no scale belongs to."""
        for name in self._layouts:
            if not isinstance(given := state_dict.get(key := prefix + name), Tensor):
                continue
            if given.dtype != FROZEN_DTYPE:
                raise TypeError(
                    f"octavo.freeze: {key} is {given.dtype} in the state_dict, but the layer is "
                    "frozen; call octavo.unfreeze(model), load the weights, and freeze it again"
                )
            # This dict is a copy of the caller's.
            state_dict[key] = guard(given, getattr(self._parameters.get(name), "owner", None))
        super()._load_from_state_dict(state_dict, prefix, *rest)
        for name, held in self._guarded().items():
            self._set_codes(name, held.codes)

    def extra_repr(self) -> str:
        granularity = next(iter(self._layouts.values())).granularity
        return ", ".join(filter(None, (super().extra_repr(), f"frozen={granularity!r}")))


def _linear(layer: Any, x: Tensor) -> Tensor:
    weight, bias = layer._weight(), layer.bias
    if (y := fused_linear(layer, x, weight, bias, weight.recipe)) is not None:
        return y
    if isinstance(x, Tensor) and x.dtype is FROZEN_DTYPE:
        _refuse_fp8_input()
    return frozen_linear(x, weight, bias)


class _Linear(Frozen):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return _linear(self, input)


class _Conv1D(Frozen):
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return _linear(self, x)

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, {self.extra_repr()})"


class _GroupedLinear(Frozen):
    bias: Tensor | None

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        return run_unrecorded(moe.apply_grouped, x, self._weight(), offsets, self.bias)


class _GatedExperts(Frozen):
    activation: str

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down = self._weight("gate_up_proj"), self._weight("down_proj")
        return run_unrecorded(
            moe.gated_experts,
            x,
            gate_up,
            down,
            top_k_index,
            top_k_weights,
            activation=self.activation,
        )


class _Experts(Frozen):
    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Any = ()
    ) -> Tensor:
        up, down = map(self._weight, dispatched.weight_names(self))
        routing = top_k_index, top_k_weights
        return dispatched.forward_with(self, up, down, hidden_states, *routing, "rowwise", adapters)


_KINDS: dict[type, type] = {
    torch.nn.Linear: _Linear,
    _plain_experts.GroupedLinear: _GroupedLinear,
    _plain_experts.GatedExperts: _GatedExperts,
}


@functools.cache
def frozen_class(original: type) -> type:
    pretrained.guard_saving()
    kind = next((kind for plain, kind in _KINDS.items() if issubclass(original, plain)), None)
    if kind is None:
        kind = _Experts if internals.has_gate_method(original) else _Conv1D
    if kind is _Experts:
        dispatched.prepare()
    frozen: Any = classes.derive(original, (kind, original), frozen_class, {})
    if original is torch.nn.Linear:
        _fusion_guards.KNOWN_FORWARDS[frozen] = frozen.forward
    return frozen  # type: ignore[no-any-return]
