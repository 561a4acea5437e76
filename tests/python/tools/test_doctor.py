"""`octavo doctor`, with a stand-in for NVIDIA's libraries."""

import ctypes
import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import octavo
from octavo import _core
from octavo._tools.cli import app
from octavo._tools.doctor import examination
from octavo._tools.doctor.product import MAX_ERROR, check_product

H100, A100, B200 = ("NVIDIA H100", 9, 0), ("NVIDIA A100", 8, 0), ("NVIDIA B200", 10, 0)
STUB_LIBRARY, NO_DEVICE = 34, 100


def store(reference, value):
    getattr(reference, "_obj", reference).value = value
    return 0


@dataclass
class Nvidia:
    """Both libcuda and NVML."""

    gpus: list = field(default_factory=lambda: [H100])
    cuda: int = 13000
    status: int = 0
    installed: tuple = ("libcuda.so.1", "libnvidia-ml.so.1")

    def load(self, name):
        if name not in self.installed:
            raise OSError(f"{name}: cannot open shared object file")
        return self

    def nvmlInit_v2(self):
        return 0

    nvmlShutdown = nvmlInit_v2

    def nvmlSystemGetDriverVersion(self, text, size):
        return store(text, b"580.65.06")

    def cuInit(self, flags):
        return self.status if self.gpus else NO_DEVICE

    def cuDriverGetVersion(self, number):
        return self.status if self.status == STUB_LIBRARY else store(number, self.cuda)

    def cuDeviceGetCount(self, number):
        return store(number, len(self.gpus))

    def cuDeviceGet(self, device, index):
        return store(device, index)

    def cuDeviceGetName(self, text, size, device):
        return store(text, self.gpus[device][0].encode())

    def cuDeviceGetAttribute(self, number, attribute, device):
        return store(number, self.gpus[device][{75: 1, 76: 2}[attribute]])


@pytest.fixture
def nvidia(monkeypatch):
    """A healthy machine, whose GPUs multiply on the CPU."""
    libraries = Nvidia()
    monkeypatch.setattr(ctypes, "CDLL", libraries.load)
    monkeypatch.setattr(_core, "built_with_cuda", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(
        examination, "check_product", lambda device: replace(check_product("cpu"), device=device)
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return libraries


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)


def rows(result, label):
    lines = (line.split(maxsplit=1) for line in result.stdout.splitlines() if line)
    return [text for first, text in lines if first == label]


def assert_one_problem(what, remedy, *, products=("cpu",)):
    result = doctor()
    assert (result.exit_code, result.stderr) == (1, "")
    assert [what in row for row in rows(result, "problem")] == [True], result.stdout
    assert [remedy in row for row in rows(result, "remedy")] == [True], result.stdout
    assert [row.split(",")[0] for row in rows(result, "product")] == [f"on {d}" for d in products]
    assert result.stdout.endswith("\n1 problem.\n")


def test_a_healthy_machine(nvidia):
    result = doctor()
    assert (result.exit_code, result.stderr) == (0, "")
    assert rows(result, "Octavo")[0] == f"{octavo.__version__}, in {Path(octavo.__file__).parent}"
    assert rows(result, "build") == ["with the Hopper kernels"]
    assert rows(result, "PyTorch") == [f"{torch.__version__}, for CUDA 13.0"]
    assert rows(result, "driver") == ["580.65.06, up to CUDA 13.0"]
    assert rows(result, "cuda:0") == ["NVIDIA H100, compute capability 9.0"]
    assert len(rows(result, "product")) == 2
    assert result.stdout.endswith("\nOctavo is ready.\n")


def test_another_gpu_beside_hopper_is_no_problem(nvidia):
    nvidia.gpus, nvidia.installed = [A100, H100, H100], ("libcuda.so.1",)
    assert rows(doctor(), "cuda:0") == ["NVIDIA A100, compute capability 8.0, not Hopper"]
    result = doctor("--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["problems"], found["driver"]["release"]) == (0, [], None)
    assert [check["device"] for check in found["products"]] == ["cpu", "cuda:1", "cuda:2"]


@pytest.mark.parametrize(
    ("machine", "what", "remedy"),
    [
        ({"installed": ()}, "no NVIDIA driver", "install driver 580"),
        ({"gpus": []}, "finds no GPU.", "--gpus all"),
        ({"gpus": [A100]}, "NVIDIA A100 has compute capability 8.0", "H100 or H200"),
        ({"gpus": [B200]}, "NVIDIA B200 has compute capability 10.0", "H100 or H200"),
        ({"cuda": 12080}, "runs CUDA 12.8 at most", "Update it to 580"),
        ({"status": STUB_LIBRARY}, "CUDA error 34", "LD_LIBRARY_PATH"),
        ({"status": 802}, "CUDA error 802", "nvidia-fabricmanager"),
        ({"status": 803}, "CUDA error 803", "reboot"),
        ({"status": 999}, "CUDA error 999", "nvidia-smi"),
    ],
)
def test_a_problem_of_the_machine(nvidia, machine, what, remedy):
    vars(nvidia).update(machine)
    assert_one_problem(what, remedy)


def test_hidden_gpus(nvidia, monkeypatch):
    nvidia.gpus = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "[7]\x1b")
    assert_one_problem(r"CUDA_VISIBLE_DEVICES is '[7]\x1b'", "Unset it")


def test_a_cpu_only_build(nvidia, monkeypatch):
    monkeypatch.setattr(_core, "built_with_cuda", lambda: False)
    assert_one_problem("Octavo is CPU-only", "nvcc")


def test_pytorch_without_cuda(nvidia, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert_one_problem("PyTorch has no CUDA", "pip install")


def exhausted(result):
    raise torch.OutOfMemoryError("CUDA out of memory.\nA page of advice.")


@pytest.mark.parametrize(
    ("damage", "what", "remedy"),
    [
        (lambda result: result * 1.01, "on cuda:0 is off by 1.0e-02", "Don't train"),
        (lambda result: result * math.nan, "not finite", "report it"),
        (exhausted, "on cuda:0 failed: CUDA out of memory.", "free memory"),
    ],
)
def test_a_bad_product(nvidia, monkeypatch, damage, what, remedy):
    matmul, damages = octavo.matmul, iter([torch.clone, damage] * 2)
    monkeypatch.setattr(octavo, "matmul", lambda *a, **k: next(damages)(matmul(*a, **k)))
    assert_one_problem(what, remedy, products=("cpu", "cuda:0"))
    assert what in json.loads(doctor("--json").stdout)["problems"][0]["what"]


def test_all_problems_come_in_one_run(nvidia, monkeypatch):
    nvidia.gpus, nvidia.cuda = [A100], 12020
    monkeypatch.setattr(_core, "built_with_cuda", lambda: False)
    result = doctor()
    assert len(rows(result, "problem")) == len(rows(result, "remedy")) == 3
    assert result.stdout.endswith("\n3 problems.\n")


@pytest.mark.gpu
def test_the_real_gpu():
    result = doctor("--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["problems"]) == (0, [])
    assert found["driver"]["gpus"][0] == {
        "name": torch.cuda.get_device_name(0),
        "capability": [9, 0],
    }
    assert int(found["driver"]["release"].split(".")[0]) > 500
    errors = {check["device"]: check["error"] for check in found["products"]}
    assert errors["cuda:0"] <= MAX_ERROR
