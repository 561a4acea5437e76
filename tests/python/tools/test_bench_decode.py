"""The `decode` suite of `octavo bench`. Nothing here asserts a speed."""

import json

import pytest
import torch

import octavo
from octavo._tools.bench.suite import WrongResultError
from octavo._tools.bench.suites import decode
from samples import each
from test_bench import no_ceiling, run  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_ceiling")

SHAPES = {"layer": "3,256,128", "forward": "1,32,256,256", "lora": "1,32,256,256"}
# Of two Llama layers' weights, and 32 tokens.
OPERATIONS = 2 * 2 * (2 * 256 * (256 + 64) + 3 * 256 * 256) * 32
WORK = {"layer": 256 * 128 / 1e9, "forward": OPERATIONS / 1e12, "lora": 2 * OPERATIONS / 1e12}


@each("series", list(SHAPES))
def test_every_contender_passes_its_check_and_does_the_same_work(device, series):
    pytest.importorskip({"layer": "torch", "forward": "transformers", "lora": "peft"}[series])
    options = "--series", series, "--shape", SHAPES[series], "--device", device, "--json"
    outcome = run("decode", *options)
    assert outcome.exit_code == 0, outcome.stderr
    (case,) = json.loads(outcome.stdout)["suites"]["decode"]["cases"]
    assert not case["left_out"]
    for timing in case["timings"].values():
        assert timing["rate"] * timing["median_seconds"] == pytest.approx(WORK[series])


def test_a_layer_with_wrong_scales_fails_its_check():
    def spoiled(layer):
        octavo.freeze(layer).weight_scale.mul_(1.1)
        return layer

    trial = decode._layer_trial(spoiled, 27, (3, 256, 128), torch.device("cpu"))
    with pytest.raises(WrongResultError):
        trial.check(trial.calls[0]())
