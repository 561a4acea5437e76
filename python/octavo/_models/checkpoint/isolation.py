"""Runs transformers' constructors under settings that no other thread sees."""

import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from octavo._models.checkpoint.errors import CheckpointError
from octavo._models.transformers_version import IMPORT_LOCK

MAX_TENSORS = 100_000

_CASTS = frozenset(("float", "double", "half", "bfloat16", "type"))
_RANDOM = frozenset(
    (
        *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "multinomial"),
        *("normal", "normal_", "uniform_", "kaiming_uniform_", "bernoulli", "bernoulli_"),
    )
)


def _gives_dtype(argument: object) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_gives_dtype, argument))
    if isinstance(argument, Tensor):
        return argument.is_floating_point() or argument.is_complex()
    return isinstance(argument, torch.dtype | np.ndarray | np.floating)


class ThreadDefaults(TorchFunctionMode):
    """A default dtype and a random generator for this thread. PyTorch's are the whole process's."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)
        self._created = itertools.count(1)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        # `init.eye_` would take the thread's device, and clash with a weight on the meta device.
        if name == "eye" and getattr(kwargs.get("out"), "is_meta", False):
            kwargs["device"] = "meta"
        if name in _RANDOM and kwargs.get("generator") is None:
            kwargs["generator"] = self._generator
        # `table.to(torch.get_default_dtype())` shows its meaning only in the caller's code.
        if name == "to" and "get_default_dtype" in sys._getframe(1).f_code.co_names:
            args = [self._dtype if each is torch.get_default_dtype() else each for each in args]
        result = function(*args, **kwargs)
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        if not is_float or name in _CASTS or _gives_dtype([*args, *kwargs.values()]):
            return result
        if next(self._created) > MAX_TENSORS:
            raise CheckpointError(f"its model has more than {MAX_TENSORS} tensors")
        return result.to(self._dtype)


class _OfflineHere:
    """The hub's offline flag: set for the thread that made this, and as it was for all others."""

    def __init__(self, usual: object) -> None:
        self._usual, self._thread = usual, threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread or bool(self._usual)


@contextmanager
def constructing(dtype: torch.dtype, is_offline: bool) -> Iterator[None]:
    """Allocates no tensor and, if `is_offline`, fetches nothing that a config names."""
    from huggingface_hub import constants

    with IMPORT_LOCK:
        flag: object = constants.HF_HUB_OFFLINE
        with (
            mock.patch.object(
                constants, "HF_HUB_OFFLINE", _OfflineHere(flag) if is_offline else flag
            ),
            torch.device("meta"),
            ThreadDefaults(dtype),
        ):
            yield
