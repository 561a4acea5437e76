"""The forwards of fused modules. Each runs its family's own forward on stand-ins for tensors.

So nothing here depends on that forward's other arguments. Each takes the family's forward, and
whether the module is still to fuse, before the module's own arguments.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from octavo import _fused
from octavo._bypass import Projected, can_feed, can_skip, parameters_of, runs_fused
from octavo._checks import is_wrapper
from octavo._convert import families

Forward = Callable[..., Any]

FUSED = "_octavo_fused"
"""An attribute that is false on a fused class, and true on an instance while it is to fuse."""


class _Unnormalized:
    """Stands in for the output of a norm that has not been called."""

    def __init__(self, norm: Any, x: Tensor) -> None:
        self.norm = norm
        self.x = x


class _LayerWithDeferredNorms:
    """A decoder layer as its own forward sees it."""

    # In transformers, only the wrapper that is `type(self).forward` takes a gradient checkpoint.
    # The fused class's has taken it already.
    forward = None

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        for name, consumer_name in families.CONSUMERS.items():
            norm, consumer = layer._modules.get(name), layer._modules.get(consumer_name)
            is_known = type(norm) in families.NORMS and hasattr(type(consumer), FUSED)
            if is_known and runs_fused(norm, can_skip(norm) and can_feed(consumer)):
                setattr(self, name, partial(_Unnormalized, norm))
                # Found sooner here than through the layer.
                setattr(self, consumer_name, consumer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _normalized(value: Tensor | _Unnormalized) -> Tensor:
    return value.norm(value.x) if isinstance(value, _Unnormalized) else value


def _input_and_norm(value: Tensor | _Unnormalized) -> tuple[Tensor, _fused.Norm | None]:
    if isinstance(value, _Unnormalized):
        # Quicker than the attribute, which is all that FSDP1 leaves of a parameter.
        weight = value.norm._parameters.get("weight")
        if weight is None:
            weight = value.norm.weight
        if not is_wrapper(type(weight)) and _fused.can_fuse_norm(value.x, weight):
            family = families.NORMS[type(value.norm)]
            epsilon = getattr(value.norm, family.epsilon)
            return value.x, _fused.Norm(weight, epsilon, family.weight_offset)
    return _normalized(value), None


def projections(module: Any, part: str) -> list[Any]:
    # A module's attributes take several times as long to find.
    return [module._modules.get(name) for name in families.PROJECTIONS[part]]


def attention(
    original: Forward, fuses: bool, module: Any, /, hidden_states: Any, *args: Any, **kwargs: Any
) -> Any:
    layers = projections(module, families.ATTENTION)
    parameters = parameters_of(layers) if fuses else None
    if not runs_fused(module, parameters is not None) or parameters is None:
        return original(module, _normalized(hidden_states), *args, **kwargs)
    weights, biases, recipe = parameters
    x, norm = _input_and_norm(hidden_states)
    outputs = _fused.project(x, weights, biases, norm=norm, recipe=recipe)
    return original(module, Projected(x.shape, layers, outputs), *args, **kwargs)


def mlp(original: Forward, fuses: bool, module: Any, /, x: Any, *args: Any, **kwargs: Any) -> Any:
    act_fn = module._modules.get("act_fn")
    fuses = fuses and type(act_fn) in families.ACTIVATIONS and can_skip(act_fn)
    parameters = parameters_of(projections(module, families.MLP)) if fuses else None
    if not runs_fused(module, parameters is not None) or parameters is None:
        return original(module, _normalized(x), *args, **kwargs)
    weights, biases, recipe = parameters
    x, norm = _input_and_norm(x)
    activation = families.ACTIVATIONS[type(act_fn)]
    return _fused.gated_mlp(x, weights, biases, norm=norm, activation=activation, recipe=recipe)


def decoder_layer(original: Forward, fuses: bool, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(_LayerWithDeferredNorms(module) if fuses else module, *args, **kwargs)
