"""The runs of `octavo train` with squared ReLU, dense and sparse."""

from dataclasses import replace

import pytest
import torch

import octavo
from octavo._tools.train import pruning, run
from samples import each
from test_nn_sparse_mlp import rows, transparent
from test_train_run import COUNTING, SMALL, corpus_of


@each("width", [3, 32])
def test_both_precisions_start_from_the_same_model(device, width):
    settings = replace(SMALL, width=width, mlp="sparse", recipe="blockwise")
    plain, fp8 = (run.build_model(settings, p, torch.device(device)) for p in ("bf16", "FP8"))
    torch.testing.assert_close(fp8.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert sum(p.numel() for p in fp8.parameters() if p.requires_grad) == settings.parameters
    layer = fp8.layers[0]
    assert (type(layer.mlp), layer.mlp.sparse) == (octavo.nn.SparseMLP, False)
    assert (layer.mlp.up_proj.recipe, layer.self_attn.o_proj.recipe) == ("rowwise", "blockwise")
    assert not any(isinstance(module, octavo.nn.Linear) for module in plain.modules())


def test_a_sparse_model_learns_as_the_dense_one_does(device):
    settings = replace(SMALL, mlp="sparse")
    corpus = corpus_of(COUNTING * 4, settings, device)
    bf16, fp8 = (run.train(corpus, settings, p, lambda *_: None) for p in ("bf16", "FP8"))
    assert fp8.validation_loss < 0.8 * fp8.training_losses[0]
    assert fp8.validation_loss == pytest.approx(bf16.validation_loss, rel=0.05)


def test_the_dropped_share_pools_calls_and_layers(device):
    model = torch.nn.ModuleList(transparent(device) for _ in range(3))
    with pruning.counting(model) as totals:
        for layer, positives in (0, 4), (0, 1), (1, 3), (2, 0):
            model[layer](rows(positives, device=device))
    model[0](rows(4, device=device))
    assert pruning.dropped_share(totals) == pruning.DroppedShare(3 / 8, [2 / 5, 1 / 3, 0.0])
