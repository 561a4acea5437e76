"""The `optimizer` suite of `octavo bench`. Nothing here asserts a speed."""

import json

import pytest
import torch

from octavo._tools.bench.suite import WrongResultError
from octavo._tools.bench.suites import optimizer
from octavo.optim import AdamW
from test_bench import no_ceiling, run  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_ceiling")


def test_both_contenders_pass_their_checks(device):
    outcome = run("optimizer", "--shape", "1,128,256,64", "--device", device, "--json")
    assert outcome.exit_code == 0, outcome.stderr
    alone, beside = json.loads(outcome.stdout)["suites"]["optimizer"]["cases"]
    assert (set(alone["timings"]), set(beside["timings"])) == (
        {"octavo"},
        {"octavo", "torch fused"},
    )


def test_the_first_case_has_the_parameters_of_llama_3_8b():
    (case,) = optimizer.SUITE.series[0].plan([], torch.device("cuda"))
    assert case.work == pytest.approx(8_030_261_248 * (10 + 16 / 128), rel=1e-4)


def test_a_parameter_that_is_left_out_fails_the_check():
    def without_the_last(weights, lr):
        return AdamW(weights[:-1], lr)

    trial = optimizer._trial(without_the_last, (1, 128, 256, 64), torch.device("cpu"))
    with pytest.raises(WrongResultError):
        trial.check(trial.calls[0]())
