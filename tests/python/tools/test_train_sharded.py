"""`octavo train` and the example for Accelerate, in several processes."""

import json
import os
import re
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import octavo
from octavo._tools.cli import app, terminal
from octavo._tools.cli.devices import choose_rank_device
from octavo._tools.train import memory, run, sharding
from octavo._tools.train.corpus import Corpus
from octavo._tools.train.settings import DEFAULTS, Settings
from octavo._tools.train.text import read_text
from parallel import gathered_bytes
from ranks import in_a_group
from samples import each
from test_train_command import SMALL, assert_fails, pretend_gpus

SETTINGS = Settings(width=32, layers=2, steps=3, batch=4, context=16, max_validation_tokens=64)
ON_A_GPU_TOO = [(2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)]
EXAMPLE = Path(__file__).parents[3] / "examples" / "train_with_accelerate.py"


@pytest.fixture
def data(tmp_path):
    file = tmp_path / "text.txt"
    file.write_text("the quick brown fox\n" * 50)
    return file


def torchrun(ranks, *arguments, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])
    # The package need not be installed.
    folders = os.pathsep.join([str(Path(octavo.__file__).parents[1]), *sys.path])
    environment |= {"PYTHONPATH": folders, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # NCCL logs to stdout, where the result is.
    environment["NCCL_DEBUG"] = "NONE"
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)
    process = subprocess.run(
        [*launcher, *address, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return process


def assert_close_losses(actual, expected):
    """The sharded model's parameters and residual stream are in bf16, whose step is 0.4%."""
    assert actual == pytest.approx(expected, rel=0.01)


@each(("ranks", "device"), ON_A_GPU_TOO)
def test_torchrun_prints_one_result_which_is_near_that_of_one_process(data, ranks, device):
    options = "train", "--data", str(data), "--device", device, *SMALL, "--json"
    process = torchrun(ranks, "-m", "octavo", *options)
    sharded, alone = json.loads(process.stdout), json.loads(CliRunner().invoke(app, options).stdout)
    assert process.stderr.count("Model:") == process.stderr.count("with FSDP2") == 1
    assert (sharded["settings"]["ranks"], alone["settings"]["ranks"]) == (ranks, None)
    for precision, result in sharded["runs"].items():
        assert (result["peak_memory_bytes"] is None) == (device == "cpu")
        for measure in ("training_losses", "validation_loss"):
            assert_close_losses(result[measure], alone["runs"][precision][measure])


def train(data, settings, precision="FP8"):
    corpus = Corpus(read_text(data), settings, torch.device("cpu"))
    return run.train(corpus, settings, precision, lambda *_: None)


@each("ranks", [3])
@each("changes", [{"experts": 4}, {"mlp": "sparse"}, {"recipe": "blockwise"}])
@in_a_group
def test_ranks_that_do_not_divide_the_batch_train_as_one_does(data, ranks, changes):
    settings = replace(SETTINGS, **changes)
    sharded, alone = train(data, replace(settings, ranks=ranks)), train(data, settings)
    assert_close_losses(sharded.training_losses, alone.training_losses)
    assert_close_losses(sharded.validation_loss, alone.validation_loss)


@each("ranks", [3])
@in_a_group
def test_uneven_parts_of_a_batch_are_weighted_to_give_its_mean(ranks):
    part, weight = sharding.own_part(torch.tensor([1.0, 10, 100, 1000]))
    assert sharding.mean_over_ranks(part.mean() * weight).item() == pytest.approx(1111 / 4)
    assert sharding.largest_over_ranks(len(part), part.device) == 2


@in_a_group
def test_the_fp8_run_gathers_in_fp8_and_keeps_the_balancing_loss(data):
    settings, sent = replace(SETTINGS, experts=4, ranks=2), {}
    for precision in ("bf16", "FP8"):
        with gathered_bytes() as sizes:
            usual = train(data, settings, precision).training_losses
        # The last is a decoder layer's.
        sent[precision] = sizes[-1]
    assert sent["FP8"] < 0.55 * sent["bf16"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "_BALANCING_WEIGHT", 100)
        heavy = train(data, settings).training_losses
    assert usual[0] == heavy[0]
    assert usual[1] != heavy[1]


@pytest.fixture
def as_rank(monkeypatch, data):
    """Runs the command as one of three processes. It must fail before it joins the others."""

    def invoke(rank, *options):
        numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3}
        environment = {name: str(number) for name, number in numbers.items()}
        arguments = ["train", "--data", str(data), "--device", "cpu", *SMALL, *options]
        return CliRunner().invoke(app, arguments, env=environment | {"TORCHELASTIC_RUN_ID": "0"})

    monkeypatch.setattr(terminal, "_SECONDS_FOR_FIRST_RANK", 0)
    return invoke


def test_failures_under_torchrun(as_rank, monkeypatch):
    assert_fails(as_rank(0), "--batch is 2, but must be at least the 3 processes")
    assert_fails(as_rank(2), "on rank 2, --batch is 2")
    assert_fails(as_rank(0, "--graph"), "--graph runs in one process")
    assert_fails(as_rank(0, "--device", "cuda:1"), "under torchrun it must be cpu or cuda")
    pretend_gpus(monkeypatch, [(9, 0)] * 2)
    assert choose_rank_device("train", None, 1) == torch.device("cuda", 1)
    assert_fails(as_rank(2, "--device", "cuda"), "needs cuda:2, but the last GPU is cuda:1")


def test_a_rank_is_expected_to_need_less_memory():
    settings = replace(DEFAULTS["cuda"], layers=32)
    assert memory.needed_bytes(replace(settings, ranks=8)) < memory.needed_bytes(settings) / 4


@each(("ranks", "device"), ON_A_GPU_TOO)
def test_the_example_for_accelerate_learns(ranks, device):
    """Accelerate offers FSDP only on GPUs. On CPUs it takes DDP."""
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    fsdp = {"FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
    switch = "ACCELERATE_USE_FSDP" if device == "cuda" else "ACCELERATE_USE_CPU"
    process = torchrun(ranks, EXAMPLE, "--width", 32, "--steps", 20, **fsdp, **{switch: "true"})
    (first, last), *others = re.findall(r"first: (\S+)\. After 20 steps: (\S+)", process.stdout)
    assert not others
    assert float(last) < float(first) - 1
