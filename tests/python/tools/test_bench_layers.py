"""The `layers` suite of `octavo bench`. Nothing here asserts a speed."""

import json
import pickle

import pytest
import torch

from octavo._tools.bench import llama
from octavo._tools.bench.results import Result, Timing
from octavo._tools.bench.suite import Case, Contender
from octavo._tools.bench.suites import layers
from samples import each
from test_bench import run

pytest.importorskip("transformers")

META = torch.device("meta")


def test_gives_times_and_saved_memory_of_a_chosen_model(device):
    words = ["--series", "gemma-3-1b", *["--without", "compiled"] * (device == "cuda")]
    outcome = run("layers", "--shape", "2,16,64,128", *words, "--device", device, "--json")
    assert outcome.exit_code == 0, outcome.stderr
    assert "octavo's ratio" in outcome.stderr
    suite = json.loads(outcome.stdout)["suites"]["layers"]
    (case,) = suite["cases"]
    assert case["series"] == "gemma-3-1b"
    assert all(case["timings"][name]["saved_bytes"] for name in ("octavo eager", "bf16 eager"))
    assert [row["peer"] for row in suite["comparisons"] if row["worst"]] == ["bf16 eager"]


@each("name", layers.MODELS)
def test_the_layers_have_the_weights_whose_products_are_counted(name):
    architecture, shape = layers.MODELS[name]
    stack, inputs = llama.build(shape, META, layers.LAYERS, architecture)
    weights = sum(weight.numel() for weight in stack.parameters() if weight.dim() == 2)
    tokens = shape[0] * shape[1]
    assert llama.operations(shape, layers.LAYERS, architecture) == 6 * tokens * weights
    assert inputs.cos.shape[-1] == (96 if name == "phi-4-mini" else architecture.head_size)
    assert llama.forward(stack, inputs).shape == inputs.x.shape


def test_gemmas_layers_attend_to_their_window():
    architecture, _ = layers.MODELS["gemma-3-1b"]
    stack, inputs = llama.build((2, 600, 8, 8), torch.device("cpu"), layers.LAYERS, architecture)
    assert all(layer.self_attn.is_sliding for layer in stack)
    assert inputs.mask[1, 0, 599].nonzero().flatten().tolist() == list(range(88, 600))


def test_a_worker_can_take_each_compilation():
    cases = [case for one in layers.SUITE.series for case in one.plan([], torch.device("cuda"))]
    jobs = [job for case in cases for one in case.contenders for job in one.precompilations]
    shapes = [job.args[0].shape for job in pickle.loads(pickle.dumps(jobs))]
    assert shapes == [shape for _, shape in layers.MODELS.values() for _ in range(2)]


def test_the_ratio_is_to_the_fastest_compiled_peer_that_ran():
    seconds = {"octavo compiled": 1, "bf16 eager": 2, "bf16 compiled": 5, "torchao compiled": 4}
    case = Case((1,), 1, [Contender(name, list, "octavo" not in name) for name in seconds])
    timings = {name: Timing([time], {}) for name, time in seconds.items()}
    for name, ratio in [(None, 4), ("torchao compiled", 5), ("bf16 compiled", None)]:
        timings.pop(name, None)
        assert Result(case, timings, {}).ratio("octavo compiled", "fastest compiled") == ratio
