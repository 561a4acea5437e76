"""Asks NVIDIA's driver itself. PyTorch names no GPU if it lacks CUDA or finds the driver old."""

import ctypes
from dataclasses import dataclass

HOPPER = (9, 0)

_NO_DEVICE = 100
_CAPABILITY_ATTRIBUTES = (75, 76)
_TEXT_BYTES = 256


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class Driver:
    release: str | None
    cuda: tuple[int, int] | None  # the newest CUDA that it runs
    gpus: tuple[Gpu, ...]
    error: int | None = None  # the CUresult that kept it from listing GPUs


class _DriverError(Exception):
    pass


def _load(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _release() -> str | None:
    management = _load("libnvidia-ml.so.1")
    if management is None or management.nvmlInit_v2() != 0:
        return None
    text = ctypes.create_string_buffer(_TEXT_BYTES)
    management.nvmlSystemGetDriverVersion(text, _TEXT_BYTES)
    management.nvmlShutdown()
    return text.value.decode(errors="replace") or None


def _check(status: int) -> None:
    if status != 0:
        raise _DriverError(status)


def _number(cuda: ctypes.CDLL, function: str, *arguments: int) -> int:
    number = ctypes.c_int()
    _check(getattr(cuda, function)(ctypes.byref(number), *arguments))
    return number.value


def _gpu(cuda: ctypes.CDLL, index: int) -> Gpu:
    device = _number(cuda, "cuDeviceGet", index)
    name = ctypes.create_string_buffer(_TEXT_BYTES)
    _check(cuda.cuDeviceGetName(name, _TEXT_BYTES, device))
    major, minor = (
        _number(cuda, "cuDeviceGetAttribute", attribute, device)
        for attribute in _CAPABILITY_ATTRIBUTES
    )
    return Gpu(name.value.decode(errors="replace"), (major, minor))


def _gpus(cuda: ctypes.CDLL) -> tuple[Gpu, ...]:
    status = cuda.cuInit(0)
    if status == _NO_DEVICE:
        return ()
    _check(status)
    return tuple(_gpu(cuda, index) for index in range(_number(cuda, "cuDeviceGetCount")))


def find_driver() -> Driver | None:
    """The driver, if any, with the GPUs that CUDA_VISIBLE_DEVICES leaves, in PyTorch's order."""
    cuda = _load("libcuda.so.1")
    if cuda is None:
        return None
    version = None
    try:
        number = _number(cuda, "cuDriverGetVersion")
        version = (number // 1000, number % 1000 // 10)
        return Driver(_release(), version, _gpus(cuda))
    except _DriverError as error:
        return Driver(_release(), version, (), error.args[0])
