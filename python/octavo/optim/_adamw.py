"""The optimizer: it gathers each device's parameters for one call of the core."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from octavo import _core
from octavo._bridge import host
from octavo._bridge.checks import PLAIN_TYPES, is_dtensor
from octavo.optim import _groups, _in_backward, _layout, _state
from octavo.optim._groups import Group, Settings
from octavo.optim._layout import OPERATION, local_part

#: A parameter, its group, and its number among all of the optimizer's parameters.
Entry = tuple[Tensor, Group, int]


def _scalar_on(device: torch.device, value: Tensor | float | None) -> Tensor | None:
    if value is None:
        return None
    # A copy to the CPU has to be complete before the core reads it.
    return torch.as_tensor(value).to(device, torch.float32, non_blocking=device.type != "cpu")


class AdamW(torch.optim.Optimizer):
    """AdamW with FP8 moments, which trains 16-bit weights without a float32 copy.

    Moments and 16-bit weights are rounded at random, so that small updates aren't lost.

    Args:
        params: Tensors or DTensors in float32, bfloat16 or float16, or groups of them.
        lr: A number, or a tensor. A CUDA graph follows only a tensor on the GPU.
        betas: As in `torch.optim.AdamW`, as are `eps` and `weight_decay`.
        seed: Fixes the rounding. Give every rank the same.
        step_in_backward: Updates each weight as soon as its gradient is complete, and frees that.
            It excludes gradient accumulation, global clipping, `GradScaler` and several processes.
    """

    # With it, GradScaler sets `grad_scale` and `found_inf` around a step, and doesn't wait.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        seed: int = 0,
        step_in_backward: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"seed": seed, _groups.VERSION_KEY: _groups.VERSION}
        _groups.check_group(defaults)
        self._start(step_in_backward)
        super().__init__(params, defaults)

    def _start(self, step_in_backward: bool) -> None:
        self._origins: dict[Tensor, _layout.Origin] = {}
        self._numbers: dict[Tensor, int] = {}
        self._backward_steps = None
        if step_in_backward:
            _in_backward.check_one_process()
            self._backward_steps = _in_backward.BackwardSteps(self._update_one)

    @property
    def step_in_backward(self) -> bool:
        return self._backward_steps is not None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"step_in_backward": self.step_in_backward}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls it too, but without `step_in_backward`."""
        state = dict(state)
        step_in_backward = state.pop("step_in_backward", None)
        super().__setstate__(state)
        if step_in_backward is not None:
            self._start(step_in_backward)
            self._watch(parameter for parameter, _, _ in self._entries())

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            _groups.check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        parameters = param_group["params"]
        if len(set(parameters)) < len(parameters):
            self.param_groups.pop()
            raise ValueError(
                f"octavo.{OPERATION}: a group holds a parameter twice, but must hold each once; "
                "model.parameters() lists a tied weight once"
            )
        _in_backward.release(parameters)
        self._watch(parameters)

    def _watch(self, parameters: Iterable[Tensor]) -> None:
        if self._backward_steps is not None:
            for parameter in parameters:
                self._backward_steps.watch(parameter)

    def _entries(self) -> Iterator[Entry]:
        number = 0
        for group in self.param_groups:
            for parameter in group["params"]:
                yield parameter, group, number
                number += 1

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._update_all)()
        else:
            self._update_all()
        return loss

    def _update_all(self) -> None:
        entries = [entry for entry in self._entries() if entry[0].grad is not None]
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if self._backward_steps is not None:
            numbers = (number for _, _, number in entries)
            self._backward_steps.finish_step(numbers, is_scaled=scaling[1] is not None)
        self._update(entries, scaling)

    def _entry_at(self, number: int) -> Entry | None:
        index = number
        for group in self.param_groups:
            if index < len(group["params"]):
                return group["params"][index], group, number
            index -= len(group["params"])
        return None

    def _update_one(self, parameter: Tensor) -> int | None:
        """Returns its number, or None if a program has taken it out of `param_groups`."""
        entry = self._entry_at(self._numbers.get(parameter, 0))
        if entry is None or entry[0] is not parameter:
            self._numbers = {each: number for each, _, number in self._entries()}
            entry = self._entry_at(self._numbers[parameter]) if parameter in self._numbers else None
        if entry is None:
            return None
        self._update([entry], (None, None))
        return entry[2]

    @torch.no_grad()
    def _update(self, entries: Iterable[Entry], scaling: tuple[Any, Any]) -> None:
        calls: dict[torch.device, list[Any]] = {}
        settings: dict[tuple[int, torch.device], Settings] = {}
        copies, written = [], []
        for parameter, group, number in entries:
            weight, gradient, state, origin = self._operands(parameter, number)
            written.append(parameter)
            if weight is not parameter:
                written.append(weight)
            # The core reads a matrix with any strides.
            if not (weight.is_contiguous() and gradient.is_contiguous()) and weight.ndim > 2:
                gradient = gradient.contiguous()
                if not weight.is_contiguous():
                    copies.append((weight, weight.contiguous()))
                    weight = copies[-1][1]
            device = weight.device
            if (chosen := settings.get((id(group), device))) is None:
                chosen = settings[id(group), device] = _groups.settings_on(device, group)
            calls.setdefault(device, []).append((weight, gradient, number, state, chosen, origin))
        for device, parameters in calls.items():
            scale, found_infinity = (_scalar_on(device, value) for value in scaling)
            _core.step_adamw(host, parameters, scale, found_infinity)
        for weight, copy in copies:
            weight.copy_(copy)
        # So that autograd refuses a graph that has saved the old values.
        torch.autograd.graph.increment_version(written)

    def _operands(self, parameter: Any, number: int) -> tuple[Tensor, Tensor, Any, Any]:
        """This rank's weight, gradient and state as plain tensors, and where a shard lies."""
        gradient = parameter.grad
        if gradient.layout is not torch.strided:
            raise TypeError(
                f"octavo.{OPERATION}: the gradient of parameter {number} is sparse, but must be "
                "dense; make its embedding with sparse=False"
            )
        if not (state := self.state.get(parameter)):
            state = self.state[parameter] = _state.new_state(parameter, number)
        tensors: Any = _state.for_core(state)
        if type(parameter) in PLAIN_TYPES and type(gradient) is Tensor:
            return parameter, gradient, tensors, None
        origin = None
        if is_dtensor(parameter):
            if (origin := self._origins.get(parameter)) is None:
                origin = self._origins[parameter] = _layout.origin_of(parameter)
            gradient = _layout.placed_like(gradient, parameter)
            tensors = tuple(None if tensor is None else local_part(tensor) for tensor in tensors)
        return local_part(parameter), local_part(gradient), tensors, origin

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state of this optimizer, or converts that of `torch.optim.AdamW`."""
        saved: list[tuple[Tensor, int, Any, _state.State]] = []

        # PyTorch would cast the state to each parameter's dtype, so it gets only the groups. These
        # two run between the caller's hooks.
        def take_state(_: object, given: dict[str, Any]) -> dict[str, Any]:
            groups = given["param_groups"]
            sizes = [len(group["params"]) for group in groups]
            if sizes != (own_sizes := [len(group["params"]) for group in self.param_groups]):
                raise ValueError(
                    f"octavo.{OPERATION}: the saved groups have {sizes} parameters, but must have "
                    f"{own_sizes}, as this optimizer's do"
                )
            groups = list(map(_groups.adopted, groups, self.param_groups))
            keys = (key for group in groups for key in group["params"])
            for key, (parameter, _, number) in zip(keys, self._entries(), strict=True):
                if state := given["state"].get(key):
                    _state.check_saved(parameter, number, state)
                    saved.append((parameter, number, state, self.state.get(parameter, {})))
            return given | {"state": {}, "param_groups": groups}

        def put_state(_: object) -> None:
            # One at a time, so that each old state is freed as the new one is made.
            saved.reverse()
            while saved:
                parameter, number, state, current = saved.pop()
                self.state[parameter] = _state.restored(parameter, number, state, current)

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)
