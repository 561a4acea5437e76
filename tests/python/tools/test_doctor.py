"""`octavo doctor`, with a stand-in for NVIDIA's libraries."""

import itertools
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import octavo
from drivers import A100, B200, H100, RTX_4070, RTX_4090, RTX_5090, SPARK, STUB_LIBRARY, Nvidia
from octavo import _core
from octavo._tools.cli import app
from octavo._tools.doctor import examination, families
from octavo._tools.doctor.families import FAMILIES, Family, check_families
from octavo._tools.doctor.product import MAX_ERROR, check_product
from samples import has_sparsity


def normal(inputs):
    yield inputs.normal(3)


@pytest.fixture
def nvidia(monkeypatch):
    """A healthy machine, whose GPUs compute on the CPU. Of the families it keeps two small ones."""
    libraries = Nvidia().install(monkeypatch)

    def properties(index):
        return _core.card_named("H100" if libraries.gpus[index].major == 9 else "L40S").properties

    def check_on_the_cpu(device, has_hopper_kernels):
        return [replace(each, device=device) for each in check_families("cpu", has_hopper_kernels)]

    monkeypatch.setattr(_core, "device_properties", properties)
    monkeypatch.setattr(examination, "check_families", check_on_the_cpu)
    small = [Family(name, normal, 1e-2, name == "sparsity") for name in ("casts", "sparsity")]
    monkeypatch.setattr(families, "FAMILIES", small)
    monkeypatch.setattr(_core, "built_with_cuda", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(
        examination, "check_product", lambda device: replace(check_product("cpu"), device=device)
    )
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
    assert rows(result, "build") == ["with the GPU kernels"]
    assert rows(result, "PyTorch") == [f"{torch.__version__}, for CUDA 13.0"]
    assert rows(result, "driver") == ["580.65.06, up to CUDA 13.0"]
    assert rows(result, "cuda:0") == ["NVIDIA H100 80GB HBM3, compute capability 9.0"]
    assert rows(result, "convert") == ["chooses layers for the H100 SXM"]
    assert (len(rows(result, "kernels")), rows(result, "speed")) == (2, [])
    assert len(rows(result, "product")) == 2
    assert result.stdout.endswith("\nOctavo is ready.\n")


def test_another_gpu_beside_hopper_is_no_problem(nvidia):
    nvidia.gpus, nvidia.installed = [A100, H100, H100], ("libcuda.so.1",)
    assert rows(doctor(), "cuda:0") == ["NVIDIA A100, compute capability 8.0, not supported"]
    result = doctor("--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["problems"], found["driver"]["release"]) == (0, [], None)
    assert [check["device"] for check in found["products"]] == ["cpu", "cuda:1", "cuda:2"]


@pytest.mark.parametrize(
    ("machine", "what", "remedy"),
    [
        ({"installed": ()}, "no NVIDIA driver", "install driver 580"),
        ({"gpus": []}, "finds no GPU.", "--gpus all"),
        ({"gpus": [A100]}, "NVIDIA A100 has compute capability 8.0", "RTX 4090"),
        ({"gpus": [B200]}, "NVIDIA B200 has compute capability 10.0", "RTX 4090"),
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


@pytest.mark.parametrize(
    ("gpu", "source"),
    [(RTX_4090, "its"), (RTX_5090, "its"), (SPARK, "its"), (RTX_4070, "a similar GPU's")],
)
def test_ada_and_rtx_blackwell_are_ready_but_unmeasured(nvidia, gpu, source):
    nvidia.gpus = [gpu]
    result = doctor()
    assert result.exit_code == 0
    assert [f"from {source} data sheet" in row for row in rows(result, "speed")] == [True]
    assert rows(result, "kernels") == ["for casts on cuda:0, off by 0.0e+00 from the CPU"]


def test_an_unknown_card_in_the_environment(nvidia, monkeypatch):
    monkeypatch.setenv("OCTAVO_GPU", "B200")
    assert_one_problem("OCTAVO_GPU is 'B200'", "unset", products=("cpu", "cuda:0"))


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


@pytest.mark.parametrize(
    ("damage", "what"),
    [
        (lambda x: x.index_fill(0, torch.tensor(500), 1.5), "are off by 5.0e-01"),
        (
            lambda x: x.index_fill(0, torch.tensor(500), math.nan),
            "failed: the result is not finite",
        ),
        (exhausted, "failed: CUDA out of memory."),
    ],
)
def test_a_family_with_one_wrong_element(nvidia, monkeypatch, damage, what):
    runs = itertools.count()

    def run(_):
        yield torch.ones(3)
        yield damage(torch.ones(1000)) if next(runs) == 0 else torch.ones(1000)

    families.FAMILIES.append(Family("experts", run, 0.1))
    assert_one_problem(f"for experts on cuda:0 {what}", "Don't train", products=("cpu", "cuda:0"))


def test_each_family_runs(device):
    checks = check_families(device, has_sparsity(device))
    assert len(checks) == len(FAMILIES) - (not has_sparsity(device))
    assert [each for each in checks if not each.passed] == []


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
    gpu = found["driver"]["gpus"][0]
    assert gpu["name"] == torch.cuda.get_device_name(0)
    assert tuple(gpu["capability"]) == torch.cuda.get_device_capability(0)
    assert int(found["driver"]["release"].split(".")[0]) > 500
    errors = {check["device"]: check["error"] for check in found["products"]}
    assert errors["cuda:0"] <= MAX_ERROR
