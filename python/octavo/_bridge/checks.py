"""Checks of what has to be right before outputs can be allocated. The core checks the rest."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch

from octavo._bridge.torch_internals import make_wrapper_subclass

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
INDEX_DTYPES = (torch.int32, torch.int64)
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
#: With it, a subclass's operations return plain tensors, as a parameter's do.
NO_TORCH_FUNCTION: Any = torch.nn.Parameter.__torch_function__


class LayerWeight(torch.Tensor):
    """A wrapper of Octavo's own, which the passes of a layer take as its weight."""

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def _wrapping(
        cls, inner: torch.Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: Any = 0
    ) -> Any:
        """A view of an ordinary tensor has to be an ordinary one, in inference mode too."""
        is_ordinary = torch.is_inference_mode_enabled() and not inner.is_inference()
        with torch.inference_mode(False) if is_ordinary else nullcontext():
            return make_wrapper_subclass(
                cls, shape, strides, offset, dtype=dtype, device=inner.device
            )


def one_of(choices: tuple[object, ...]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last


def wrong_type(operation: str, name: str, given: object, wanted: str) -> TypeError:
    kind = type(given).__name__
    return TypeError(f"octavo.{operation}: {name} is a {kind}, but must be {wanted}")


def check_choice(operation: str, name: str, choice: object, allowed: Collection[str]) -> None:
    if not isinstance(choice, str) or choice not in allowed:
        raise ValueError(
            f"octavo.{operation}: {name} is {choice!r}, but must be {one_of(tuple(allowed))}"
        )


def check_dtype(operation: str, name: str, dtype: object, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"octavo.{operation}: {name} is {dtype!r}, but must be {one_of(allowed)}")


def is_wrapper(kind: type) -> bool:
    """Such a subclass needs a rule for each operator. A collective's result unwraps itself."""
    return hasattr(kind, "__tensor_flatten__") and kind.__name__ != "AsyncCollectiveTensor"


def is_foreign(kind: type) -> bool:
    """Whether it is another library's wrapper subclass, which an FP8 layer can't read."""
    return kind not in PLAIN_TYPES and is_wrapper(kind) and not issubclass(kind, LayerWeight)


def is_dtensor(tensor: object) -> bool:
    """Without importing the class, which takes most of a second."""
    return type(tensor).__name__ == "DTensor"


def with_local(dtensor: Any, local: torch.Tensor) -> Any:
    """A DTensor that is laid out like `dtensor`, and holds `local` on this rank."""
    layout = {"shape": dtensor.shape, "stride": dtensor.stride()}
    return type(dtensor).from_local(local, dtensor.device_mesh, dtensor.placements, **layout)


def check_tensor(
    operation: str, name: str, tensor: object, allowed: tuple[torch.dtype, ...]
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise wrong_type(operation, name, tensor, "a tensor")
    if type(tensor) not in PLAIN_TYPES and is_wrapper(type(tensor)):
        raise TypeError(
            f"octavo.{operation}: {name} is a {type(tensor).__name__}, but must be a plain tensor; "
            "unwrap it (a DTensor has .to_local() and .full_tensor()), or leave this layer "
            "unconverted"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"octavo.{operation}: {name} is sparse or nested, but must be dense")
    check_dtype(operation, name, tensor.dtype, allowed)


def check_one_device(operation: str, *arguments: object) -> None:
    devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
    if len(devices) > 1:
        places = " and ".join(sorted(map(str, devices)))
        raise ValueError(
            f"octavo.{operation}: the tensors are on {places}; move them to one device"
        )


def check_matrices(operation: str, name: str, tensor: torch.Tensor) -> None:
    if tensor.dim() < 2:
        raise ValueError(
            f"octavo.{operation}: {name} has the shape {list(tensor.shape)}, but must be "
            "[..., rows, columns]; make it one row with .reshape(1, -1)"
        )


def check_bias(operation: str, bias: torch.Tensor | None, *shape: int) -> None:
    if bias is None:
        return
    check_tensor(operation, "bias", bias, FLOAT_DTYPES)
    if bias.shape != shape:
        raise ValueError(
            f"octavo.{operation}: bias has the shape {list(bias.shape)}, but must be {list(shape)}"
        )
