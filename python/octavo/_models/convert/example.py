"""Calls a model once on a user's example, and leaves no trace of that in either."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from octavo._bridge import torch_internals
from octavo._bridge.checks import wrong_type
from octavo._models.convert import selection

Example = Tensor | tuple[Any, ...] | dict[str, Any]
Watcher = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any], Any], None]


def _call_of(operation: str, example: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Tensor):
        return (example,), {}
    if isinstance(example, tuple):
        return example, {}
    # A tokenizer's result is a mapping, but no dict.
    if hasattr(example, "keys"):
        return (), dict(example)  # type: ignore[call-overload]
    wanted = "a tensor, a tuple of arguments or a dict of keyword arguments"
    raise wrong_type(operation, "example", example, wanted)


class _CloningTensors(TorchFunctionMode):
    """`deepcopy` refuses a tensor with a history, which a KV cache may hold."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__:
            return arguments[0].detach().clone()
        return function(*arguments, **(options or {}))


def _own_call(model: torch.nn.Module, call: Any) -> Any:
    """With copies of its arguments, since a pass appends to a KV cache, and may write to others."""
    shared: dict[int, Any] = {id(each): each for each in (*model.modules(), *model.parameters())}

    def own(argument: object) -> object:
        try:
            return copy.deepcopy(argument, shared)
        # Such as a process group or a lock, each with its own error. They hold no state of a call.
        except Exception:
            return argument

    with _CloningTensors():
        return tuple(map(own, call[0])), {name: own(each) for name, each in call[1].items()}


def _copies(model: torch.nn.Module) -> dict[str, Tensor]:
    """Of the tensors that a forward pass may write to."""
    copies = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for name, module in model.named_modules():
        if getattr(module, "max_norm", None) is not None:
            copies |= {key: each.clone() for key, each in module.named_parameters(name, False)}
    return copies


@contextlib.contextmanager
def _restoring(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what modules cache in their attributes."""
    tables = [
        each for module in model.modules() for each in torch_internals.attribute_tables(module)
    ]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)


@contextlib.contextmanager
def _watching(layers: Iterable[torch.nn.Module], watcher: Watcher) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(watcher, with_kwargs=True))
        yield


def run(
    operation: str,
    model: torch.nn.Module,
    example: object,
    layers: Iterable[torch.nn.Module] = (),
    watcher: Watcher = lambda *_: None,
) -> None:
    """One forward pass, in which `watcher` is a forward hook of `layers`."""
    call = _own_call(model, _call_of(operation, example))
    given = [each for each in torch_internals.tree_leaves(call) if isinstance(each, Tensor)]
    tensors = [*given, *model.parameters()]
    is_meta = any(tensor.is_meta for tensor in tensors)
    gpus = [] if is_meta else {tensor.device for tensor in tensors if tensor.is_cuda}
    with (
        _restoring(model),
        torch.no_grad(),
        torch.random.fork_rng(gpus),
        _watching(layers, watcher),
    ):
        if not is_meta:
            torch.func.functional_call(model, _copies(model), *call)
            return
        # Models skip their checks of values for fake tensors, which meta tensors would fail.
        mode, device = torch_internals.fake_tensors(), tensors[-1].device
        state = itertools.chain(model.named_parameters(), model.named_buffers())
        fakes = {name: mode.from_tensor(tensor) for name, tensor in state}
        with mode:
            call = torch_internals.tree_map_only(
                Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), call
            )
            torch.func.functional_call(model, fakes, *call)


def count_tokens(
    operation: str, model: torch.nn.Module, example: object, watcher: Watcher = lambda *_: None
) -> dict[torch.nn.Module, int]:
    """The rows of each layer's largest call. A layer that is never called isn't there."""
    tokens: dict[torch.nn.Module, int] = {}

    def count(layer: torch.nn.Module, arguments: Any, options: Any, result: object) -> None:
        x = next(each for each in (*arguments, *options.values()) if isinstance(each, Tensor))
        tokens[layer] = max(tokens.get(layer, 1), x.numel() // max(1, x.shape[-1]))
        watcher(layer, arguments, options, result)

    run(operation, model, example, [layer for _, layer, _ in selection.layers(model)], count)
    return tokens


def tokens_of(
    operation: str, model: torch.nn.Module, example: object
) -> dict[torch.nn.Module, int] | None:
    return None if example is None else count_tokens(operation, model, example)
