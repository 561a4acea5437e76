"""`octavo train --graph`, and the example that trains with delayed scaling."""

import json
import re
from dataclasses import replace

import torch

import delayed_scaling
from octavo._tools.train import rewriting, run
from samples import each
from test_train_command import assert_fails, data, train  # noqa: F401
from test_train_run import SMALL


def test_both_precisions_start_from_the_same_model():
    settings = replace(SMALL, graph=True)
    plain, fp8 = (run.build_model(settings, p, torch.device("cpu")) for p in ("bf16", "FP8"))
    torch.testing.assert_close(dict(fp8.named_parameters()), dict(plain.named_parameters()))
    assert sum(name.endswith("amax_history") for name in fp8.state_dict()) == 7 * 3


def test_every_product_is_rewritten_and_the_loss_is_that_of_bf16(train, device, monkeypatch):  # noqa: F811
    if device == "cpu":  # Inductor's C++ would take minutes.
        monkeypatch.setattr(rewriting, "compile_layers", lambda model: None)
    result = train("--graph", "--layers", "2", "--steps", "10", "--device", device, "--json")
    document = json.loads(result.stdout)
    assert "compiled, with delayed scaling" in result.stderr
    assert (document["settings"]["graph"], document["settings"]["recipe"]) == (True, None)
    assert document["runs"]["bf16"]["products"] is None
    assert document["runs"]["fp8"]["products"] == {"of_linear_layers": 42, "rewritten": 42}
    assert 0 < abs(document["ratios"]["validation_loss"] - 1) < 0.01


@each("options", [("--recipe", "blockwise"), ("--experts", "2"), ("--mlp", "sparse")])
def test_it_refuses_what_only_convert_can_do(train, options):  # noqa: F811
    result = train("--graph", *options)
    assert_fails(result, "--graph")
    assert options[0] in result.stderr


def test_the_example_learns_with_every_product_in_fp8(device, monkeypatch, capsys):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    delayed_scaling.main()
    output = capsys.readouterr().out
    assert "Products rewritten: 5 of 5." in output
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 20
