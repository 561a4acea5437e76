"""nn.SparseMLP: its switch, what it reports, and its life among hooks, compilers and `convert`."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import emulation
import octavo
from octavo._layers import sparse_mlp
from octavo._layers.plain_sparsity import prune
from octavo.nn import SparseMLP
from passes import assert_same_results, run_model
from samples import each


def pruned(x):
    """By sorting, which none of Octavo's ways does."""
    groups = torch.nn.functional.pad(x, (0, -x.shape[-1] % 4)).unflatten(-1, (-1, 4))
    best = groups.abs().argsort(dim=-1, descending=True, stable=True)[..., :2]
    return (
        torch.zeros_like(groups)
        .scatter(-1, best, groups.gather(-1, best))
        .flatten(-2)[..., : x.shape[-1]]
    )


class OneByOne(torch.nn.ModuleDict):
    def __init__(self, mlp):
        super().__init__(copy.deepcopy(mlp).named_children())
        self.prune = pruned if mlp.sparse else lambda x: x

    def forward(self, x):
        return self.down_proj(self.prune(self.up_proj(x).relu()) ** 2)


def transparent(device="cpu", sparse=False):
    """Both of its weights are the identity."""
    mlp = SparseMLP(16, 16, device=device, sparse=sparse)
    for weight in mlp.parameters():
        torch.nn.init.eye_(weight)
    return mlp


def rows(*positives, device="cpu"):
    """A row for each count, in which every group of four has that many ones, and then -1."""
    groups = [[1.0] * count + [-1.0] * (4 - count) for count in positives]
    return torch.tensor(groups, device=device).repeat(1, 4)


def is_fused(mlp, x):
    with mock.patch.object(sparse_mlp, "relu2_mlp", wraps=sparse_mlp.relu2_mlp) as fused:
        mlp(x)
    return fused.called


@each("columns", [1, 6, 64])
def test_plain_pruning_keeps_what_sorting_does(device, columns):
    x = torch.randint(-2, 3, (3, 20, columns), device=device).float()
    assert torch.equal(prune(x), pruned(x))


def test_plain_pruning_keeps_what_is_not_finite():
    kept = prune(torch.tensor([5, 4, torch.nan, -torch.inf]))
    assert kept.isfinite().tolist() == [True, True, False, False]
    assert kept[:2].tolist() == [0, 0]


@each("sparse", [False, True])
@each(("hidden", "bias"), [(96, False), (77, True)])
def test_it_computes_its_layers_one_by_one(device, sparse, hidden, bias):
    mlp = SparseMLP(40, hidden, bias, device, sparse=sparse)
    x = torch.randn(3, 50, 40, device=device, requires_grad=True)
    assert is_fused(mlp, x)
    ours, unfused = run_model(mlp, x), run_model(OneByOne(mlp), x)
    for name, expected in unfused.items():
        # Half the activations aren't zero, so pruning along tokens drops a good part.
        least = 10 if sparse and name.endswith("weight") else 22
        assert emulation.signal_to_noise(ours[name].cpu(), expected.cpu().double()) > least, name


def test_the_switch_takes_effect_at_the_next_call(device):
    mlp, x = transparent(device), rows(4, device=device)
    assert mlp(x)[0, :4].tolist() == [1, 1, 1, 1]
    assert "sparse=False" in repr(mlp)
    mlp.sparse = True
    assert mlp(x)[0, :4].tolist() == [1, 1, 0, 0]
    assert "sparse=True" in repr(mlp)


@each("value", ["false", 1, None])
def test_the_switch_takes_only_a_bool(value):
    message = r"octavo\.nn\.SparseMLP: sparse is .*, but must be True or False"
    with pytest.raises(TypeError, match=message):
        SparseMLP(8, 8, sparse=value)
    with pytest.raises(TypeError, match=message):
        SparseMLP(8, 8).sparse = value


@each("sparse", [False, True])
@each("hooked", [False, True])
def test_the_dropped_share_is_of_the_last_call(device, sparse, hooked):
    mlp = transparent(device, sparse)
    if hooked:
        mlp.up_proj.register_forward_hook(lambda *_: None)
    assert mlp.dropped_share == 0.0
    for positives, share in ((4,), 0.5), ((1, 2, 3, 4), 0.3), ((0,), 0.0), ((3,), 1 / 3):
        mlp(rows(*positives, device=device))
        assert (type(mlp.dropped_share), mlp.dropped_share) == (float, share)
    mlp(torch.empty(0, 16, device=device))
    assert mlp.dropped_share == 0.0


def test_the_dropped_share_is_copied_but_is_no_state():
    mlp = transparent(sparse=True)
    mlp(rows(4, 1).requires_grad_())
    assert list(mlp.state_dict()) == ["up_proj.weight", "down_proj.weight"]
    assert not list(mlp.buffers())
    for other in copy.deepcopy(mlp), pickle.loads(pickle.dumps(mlp)), mlp.bfloat16():
        assert (other.sparse, other.dropped_share) == (True, 0.4)


def test_a_call_on_the_meta_device_drops_nothing():
    mlp = SparseMLP(16, 32, device="meta", sparse=True)
    assert mlp(torch.empty(5, 16, device="meta")).shape == (5, 16)
    assert mlp.dropped_share == 0.0


@pytest.mark.gpu
@each("sparse", [False, True])
def test_a_captured_call_reports_each_replay(sparse):
    mlp, x = transparent("cuda", sparse), rows(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        mlp(x)
        with torch.cuda.graph(graph):
            mlp(x)
    x.copy_(rows(3))
    graph.replay()
    assert mlp.dropped_share == 1 / 3


@each("reentrant", [False, True])
def test_a_checkpoints_second_run_is_no_call(device, reentrant):
    mlp = transparent(device, sparse=True)
    x = rows(4, device=device).requires_grad_()
    y = checkpoint(lambda x: mlp(x).square(), x, use_reentrant=reentrant)
    mlp(rows(3, device=device))
    y.sum().backward()
    assert x.grad[0, :4].tolist() == [4, 4, 0, 0]
    assert mlp.dropped_share == 1 / 3


@each("checkpointed", [False, True])
def test_it_compiles_to_the_bits_of_eager_mode_and_follows_the_switch(device, checkpointed):
    torch.compiler.reset()
    eager = SparseMLP(40, 96, True, device, torch.bfloat16)
    mlp = copy.deepcopy(eager)
    call = (lambda x: checkpoint(mlp, x, use_reentrant=False)) if checkpointed else mlp
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for sparse, tokens, stance in (
        (False, 17, "default"),
        (True, 17, "default"),
        (True, 33, "fail_on_recompile"),
    ):
        eager.sparse = mlp.sparse = sparse
        x = torch.randn(tokens, 40, device=device, dtype=torch.bfloat16, requires_grad=True)
        with torch.compiler.set_stance(stance):
            y, expected = compiled(x), eager(x)
        assert torch.equal(y, expected)
        assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in (y, expected)))
        assert mlp.dropped_share == eager.dropped_share > 0


def test_exporting_is_no_call():
    mlp, x = transparent(sparse=True), rows(4, 3)
    exported = torch.export.export(mlp, (x,)).module()
    assert mlp.dropped_share == 0.0
    assert torch.equal(exported(x), mlp(x))


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora_A = torch.nn.Linear(base.in_features, 4, bias=False)
        self.lora_B = torch.nn.Linear(4, base.out_features, bias=False)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


CHANGES = {
    "hooked": lambda mlp: mlp.up_proj.register_forward_hook(lambda _, __, y: -y),
    "prehooked": lambda mlp: mlp.down_proj.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "adapted": lambda mlp: setattr(mlp, "down_proj", Adapted(mlp.down_proj)),
    "parametrized": lambda mlp: parametrize.register_parametrization(
        mlp.up_proj, "weight", torch.nn.Tanh()
    ),
    "one reverted": lambda mlp: octavo.revert(mlp.down_proj),
    "all reverted": octavo.revert,
    "other recipes": lambda mlp: [octavo.convert(layer, "blockwise") for layer in mlp.children()],
}


@each("sparse", [False, True])
@each("change", CHANGES)
def test_it_calls_children_that_have_changed_and_prunes_all_the_same(change, sparse):
    mlp = SparseMLP(40, 94, sparse=sparse)
    CHANGES[change](mlp)
    x = torch.randn(5, 40, requires_grad=True)
    assert not is_fused(mlp, x)
    assert_same_results(run_model(mlp, x), run_model(OneByOne(mlp), x))


@each("recipe", ["rowwise", "tensorwise", "blockwise"])
@each("reverted", [False, True])
def test_convert_leaves_it_fused_and_sparse_under_any_recipe(recipe, reverted):
    mlp, x = SparseMLP(40, 96, sparse=True), torch.randn(5, 40)
    expected = mlp(x)
    octavo.convert(octavo.revert(mlp) if reverted else mlp, recipe, force=reverted)
    assert is_fused(mlp, x)
    assert torch.equal(mlp(x), expected)


def test_advise_names_its_recipe():
    advice = octavo.advise(SparseMLP(4096, 16384, device="meta"), "blockwise")
    assert [(row.convert, row.recipe) for row in advice] == [(True, "rowwise")] * 2
    assert "The layers of a SparseMLP have no blockwise recipe, and take rowwise." in repr(advice)


def test_convert_takes_both_layers_or_neither():
    def taken(model):
        return [row.convert for row in octavo.advise(model, tokens=16384)]

    mlp = octavo.revert(SparseMLP(4096, 16384, device="meta"))
    assert taken(mlp) == [True, True]
    mlp.down_proj = torch.nn.Linear(16384, 1, device="meta")
    assert taken(torch.nn.Sequential(*mlp.children())) == [True, False]
    assert taken(mlp) == [False, False]
