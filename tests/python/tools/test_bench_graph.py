"""The `graph` suite of `octavo bench`. Nothing here asserts a speed."""

import json

import pytest
import torch

from octavo._ops import dense_product
from octavo._tools.bench.suite import WrongResultError
from octavo._tools.bench.suites import graph_epilogues, graph_mlp, graph_passes
from octavo.graph import _delayed_scaling
from samples import each
from test_bench import run

CPU = torch.device("cpu")


def cases_of(device, series, shape):
    outcome = run("graph", "--series", series, "--shape", shape, "--device", device, "--json")
    assert outcome.exit_code == 0, outcome.stderr
    cases = json.loads(outcome.stdout)["suites"]["graph"]["cases"]
    assert not any(case["left_out"] for case in cases), outcome.stderr
    return cases


def checked(trial):
    return trial.check(trial.calls[0]())


def test_the_mlp_is_as_accurate_rewritten_as_it_is_written(device):
    (case,) = cases_of(device, "mlp", "128,64,256")
    ours, inductor, bf16 = (case["timings"][name] for name in ("octavo", "inductor", "bf16"))
    assert ours["signal_to_noise_db"] == pytest.approx(inductor["signal_to_noise_db"], abs=3)
    assert ours["signal_to_noise_db"]["Y"] < 30 < bf16["signal_to_noise_db"]["Y"]
    assert ours["rate"] * 1e12 * ours["median_seconds"] == pytest.approx(12 * 128 * 64 * 256)


def test_the_mlps_check_sees_a_scale_that_saturates(monkeypatch):
    monkeypatch.setattr(_delayed_scaling, "_finite_amax", lambda x: x.abs().max().float() / 4)
    with pytest.raises(WrongResultError):
        checked(graph_mlp.trial(graph_mlp.INDUCTOR, (128, 64, 256), CPU))


@each("shape", ["64,128,256", "1,1,1"])
def test_each_epilogue_is_timed_fused_and_unfused(device, shape):
    cases = cases_of(device, "epilogues", shape)
    assert [case["variant"] for case in cases[:7]] == [
        *("bias", "residual", "relu", "gelu", "silu", "fp8", "amax")
    ]
    assert all(list(case["timings"]) == ["octavo fused", "unfused"] for case in cases)


@each("part", ["bias", "residual", "gelu", "fp8", "amax"])
def test_the_check_sees_an_epilogue_that_is_off(monkeypatch, part):
    def off(*arguments, multiply=dense_product.multiply):
        given = dense_product.Arguments(*arguments)
        scale = None if given.out_scale is None else given.out_scale * 2
        outputs = multiply(
            *given._replace(bias=None, residual=None, activation=None, out_scale=scale)
        )
        return [outputs[0], *(amax * 1.1 for amax in outputs[1:])]

    monkeypatch.setattr(dense_product, "multiply", off)
    with pytest.raises(WrongResultError):
        checked(graph_epilogues.trial(graph_epilogues.FUSED, (part,), (64, 128, 256), CPU))


def test_the_passes_are_timed_by_their_nodes():
    (case,) = cases_of("cpu", "passes", "200,4")
    assert case["unit"] == "nodes/ms"
    for timing in case["timings"].values():
        assert timing["rate"] * 1e3 * timing["median_seconds"] == pytest.approx(200)
    lengths = [len(graph_passes.chain(layers).nodes()) for layers in (1, 2)]
    assert lengths[1] - lengths[0] == graph_passes.NODES_IN_A_LAYER
