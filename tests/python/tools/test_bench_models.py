"""The `grid` and `model` suites of `octavo bench`. Nothing here asserts a speed."""

import json
from functools import partial

import pytest
import torch

from octavo import _core
from octavo._tools.bench.precisions import to_bf16, to_octavo
from octavo._tools.bench.saved_memory import saved_bytes
from octavo._tools.bench.suite import WrongResultError
from octavo._tools.bench.suites import grid, model
from test_bench import run

SMALL_LLAMA = (2, 16, 256, 128)


def test_saved_memory_counts_a_storage_once_and_no_parameter():
    weight = torch.nn.Parameter(torch.randn(8, 8))
    x = torch.randn(100, 8, requires_grad=True)
    # x is saved whole and by a view, and exp saves its result.
    assert saved_bytes(lambda: ((x @ weight.mT).exp(), x[:1].sin()), [weight]) == 2 * x.nbytes


def test_the_grid_puts_each_layer_where_the_cost_model_says():
    planned = [
        (case.shape, series.name == grid.TAKEN)
        for series in grid.SUITE.series[:2]
        for case in series.plan((), torch.device("cuda"))
    ]
    assert len(planned) == len(dict(planned)) == 48
    assert any(taken for _, taken in planned)
    rowwise = _core.Recipe.rowwise
    for (tokens, width, _), taken in planned:
        assert (
            _core.predict_projections(rowwise, tokens, width, [width], False, False).gains == taken
        )


def test_the_grid_times_a_forced_layer_and_an_mlp_that_is_left_alone(device):
    outcome = run("grid", "--shape", "64,32,32", "--device", device, "--json")
    assert outcome.exit_code == 0, outcome.stderr
    layer, mlp = json.loads(outcome.stdout)["suites"]["grid"]["cases"]
    assert (layer["series"], mlp["series"]) == ("forced", "two-layer MLP")
    assert layer["timings"]["octavo rowwise"]["signal_to_noise_db"]["Y"] < 30
    assert mlp["timings"]["octavo"]["signal_to_noise_db"]["Y"] > 40


def test_a_suite_without_its_package_says_what_to_install(uninstall):
    uninstall("transformers")
    outcome = run("model", "--device", "cpu")
    assert outcome.exit_code == 1
    assert "pip install transformers" in outcome.stderr


class TestModel:
    @pytest.fixture(autouse=True)
    def transformers(self):
        pytest.importorskip("transformers")

    def test_gives_times_and_saved_memory(self, device):
        shape = ",".join(map(str, SMALL_LLAMA))
        words = ["--without", "torchao", *["--without", "compiled"] * (device == "cuda")]
        outcome = run("model", "--shape", shape, *words, "--device", device, "--json")
        assert outcome.exit_code == 0, outcome.stderr
        assert "octavo eager beside bf16 eager" in outcome.stderr
        assert "MiB saved for backward" in outcome.stderr
        (case,) = json.loads(outcome.stdout)["suites"]["model"]["cases"]
        # In each of two layers: two norms and an MLP, at 8 bytes a feature, and attention.
        norms_and_mlps = 2 * 32 * 8 * (2 * 256 + 128)
        assert 1 < case["timings"]["bf16 eager"]["saved_bytes"] / norms_and_mlps < 1.6

    def test_the_check_sees_a_wrong_projection(self):
        def use_values_as_keys(stack):
            attention = stack[1].self_attn
            attention.k_proj.weight.data = attention.v_proj.weight.data.clone()
            return stack

        task = model.Task(SMALL_LLAMA, torch.device("cpu"), use_values_as_keys, 10)
        trial = model.trial(task, compiled=False)
        with pytest.raises(WrongResultError):
            trial.check(trial.calls[0]())

    def test_each_contender_compiles_once_for_both_layers_and_stays_compiled(self, monkeypatch):
        graphs = []

        def count(graph, *_):
            graphs.append(graph)
            return graph

        monkeypatch.setattr(torch._inductor, "compile", count)
        tasks = [
            model.Task(SMALL_LLAMA, torch.device("cpu"), adapt, 10)
            for adapt in (to_bf16, partial(to_octavo, "rowwise"))
        ]
        with torch._dynamo.config.patch(recompile_limit=1):
            for trial in [model.trial(task, compiled=True) for task in tasks]:
                trial.check(trial.calls[0]())
        assert len(graphs) == 2
