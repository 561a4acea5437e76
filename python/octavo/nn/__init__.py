"""Layers that compute in FP8."""

import torch

from octavo._bridge.checks import is_dtensor as _is_dtensor
from octavo._layers import fused, moe, sparse_mlp
from octavo._layers.linear import linear as _linear
from octavo._layers.plain_sparsity import prune as _prune
from octavo._layers.recipe import check_recipe as _check_recipe
from octavo._layers.weight import FrozenWeight as _FrozenWeight
from octavo._layers.weight import Weight as _Weight
from octavo.nn import _fusion_guards, _plain_experts
from octavo.nn._fusion import scope as _scope

__all__ = ["GatedExperts", "GatedMLP", "GroupedLinear", "Linear", "SparseMLP"]


def _check_count(operation: str, name: str, count: int) -> None:
    if not hasattr(count, "__index__") or isinstance(count, bool):
        raise TypeError(f"octavo.{operation}: {name} is {count!r}, but must be an integer")
    if not 1 <= count <= moe.MAX_EXPERTS:
        raise ValueError(
            f"octavo.{operation}: {name} is {count}, but must be 1 to {moe.MAX_EXPERTS}"
        )


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` whose products run in FP8. Its parameters and `state_dict` are the same.

    `recipe` is "rowwise", "tensorwise", "blockwise" or "backward".
    """

    recipe: str

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "rowwise",
    ) -> None:
        _check_recipe("nn.Linear", recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = recipe

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weight, self.bias
        y = _scope.fused_linear(self, input, weight, bias, self.recipe)
        return _linear(input, weight, bias, recipe=self.recipe) if y is None else y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"


_fusion_guards.KNOWN_FORWARDS[Linear] = Linear.forward


class GatedMLP(torch.nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` as one fused FP8 operation.

    `activation` is "silu", "gelu", "gelu_tanh", "relu" or "relu2". While a child is hooked,
    wrapped, reverted or of another recipe than the others, the three are called one by one.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
        recipe: str = "rowwise",
    ) -> None:
        _check_recipe("nn.GatedMLP", recipe)
        fused.check_activation("nn.GatedMLP", activation)
        super().__init__()
        self.activation = activation
        self.gate_proj = Linear(features, hidden_features, bias, device, dtype, recipe=recipe)
        self.up_proj = Linear(features, hidden_features, bias, device, dtype, recipe=recipe)
        self.down_proj = Linear(hidden_features, features, bias, device, dtype, recipe=recipe)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layers = self.gate_proj, self.up_proj, self.down_proj
        # A scope finds the block by itself, and takes in the norm and the residual sum too.
        parameters = None if _scope.is_recorded(self) else _fusion_guards.parameters_of(layers)
        if not _fusion_guards.runs_fused(self, parameters is not None) or parameters is None:
            activated = fused.ACTIVATIONS[self.activation](self.gate_proj(x))
            y: torch.Tensor = self.down_proj(activated * self.up_proj(x))
            return y
        weights, biases, recipe = parameters
        return fused.mlp(x, weights, biases, activation=self.activation, recipe=recipe)[0]

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class SparseMLP(torch.nn.Module):
    """`down_proj(relu(up_proj(x)) ** 2)` as one fused FP8 operation, with the "rowwise" recipe.

    While `sparse` is set, only the two largest of each four activations stay, and the products
    with them are 2:4 sparse. Set it once `dropped_share` is small, as it becomes in training.

    While a child is hooked, wrapped, reverted or of another recipe, the two are called one by
    one. The activation is then pruned all the same, but no product is sparse.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        self.sparse = sparse
        self.up_proj = Linear(features, hidden_features, bias, device, dtype)
        self.down_proj = Linear(hidden_features, features, bias, device, dtype)
        # Not a buffer, which `.to(dtype)` would round and DistributedDataParallel would broadcast.
        self._counts: torch.Tensor | None = None

    @property
    def sparse(self) -> bool:
        return self._sparse

    @sparse.setter
    def sparse(self, sparse: bool) -> None:
        if not isinstance(sparse, bool):
            raise TypeError(f"octavo.nn.SparseMLP: sparse is {sparse!r}, but must be True or False")
        self._sparse = sparse

    @property
    def dropped_share(self) -> float:
        """Of the last call's non-zero activations, those that 2:4 drops, or would if `sparse`.

        Reading it waits for the device.
        """
        non_zeros, dropped = self._totals()
        return dropped / non_zeros if non_zeros else 0.0

    def _totals(self) -> list[float]:
        """The last call's non-zero activations, and the dropped ones."""
        if self._counts is None or self._counts.is_meta:
            return [0.0, 0.0]
        return self._counts.sum(0, dtype=torch.float64).tolist()

    def _can_fuse(self, weights: list[_Weight], _: object, recipe: str) -> bool:
        up = weights[0]
        if isinstance(up, _FrozenWeight):
            # The sparse passes cast the weights again, by rows.
            is_taken = up.granularity == "row" if self.sparse else fused.can_fuse_gate(up.shape[0])
            return is_taken and recipe == sparse_mlp.RECIPE
        return recipe == sparse_mlp.RECIPE

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parameters = _fusion_guards.parameters_of((self.up_proj, self.down_proj))
        can_fuse = parameters is not None and self._can_fuse(*parameters)
        if _fusion_guards.runs_fused(self, can_fuse) and parameters is not None:
            y, counts = sparse_mlp.relu2_mlp(x, *parameters[:2], sparse=self.sparse)
        else:
            rectified = self.up_proj(x).relu()
            own = rectified.to_local() if _is_dtensor(rectified) else rectified
            counts = sparse_mlp.pruning_counts(own)
            kept = _prune(rectified) if self.sparse else rectified
            y = self.down_proj(kept * kept)
        _fusion_guards.record(self, "_counts", counts)
        return y

    def extra_repr(self) -> str:
        return f"sparse={self.sparse}"


class GroupedLinear(_plain_experts.GroupedLinear):
    """A linear layer for each group of rows, in FP8. Each starts as a `torch.nn.Linear` does.

    `weight` is [groups, out_features, in_features]. `recipe` is any but "tensorwise".
    """

    recipe: str

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "rowwise",
    ) -> None:
        moe.check_recipe("nn.GroupedLinear", recipe)
        _check_count("nn.GroupedLinear", "groups", groups)
        super().__init__(groups, in_features, out_features, bias, device, dtype)
        self.recipe = recipe

    def forward(self, x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """`x` is [rows, in_features], and `offsets[i]` is where the rows of group i end."""
        return _scope.run_unrecorded(
            moe.grouped_linear, x, self.weight, offsets, self.bias, recipe=self.recipe
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"


class GatedExperts(_plain_experts.GatedExperts):
    """Gated MLPs, of which each token takes a weighted sum, as one fused FP8 operation.

    As in transformers, `gate_up_proj` is [experts, 2 * hidden_features, features] with the gate
    first, and `down_proj` is [experts, features, hidden_features]. `activation` is as for
    `GatedMLP`, and `recipe` is "rowwise", "blockwise" or "backward".
    """

    recipe: str

    def __init__(
        self,
        experts: int,
        features: int,
        hidden_features: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
        recipe: str = "rowwise",
    ) -> None:
        moe.check_recipe("nn.GatedExperts", recipe)
        _check_count("nn.GatedExperts", "experts", experts)
        fused.check_activation("nn.GatedExperts", activation)
        super().__init__(experts, features, hidden_features, device, dtype, activation=activation)
        self.recipe = recipe

    def forward(
        self, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """`x` is [tokens, features], the others [tokens, k]. An index of no expert adds nothing."""
        return _scope.run_unrecorded(
            moe.gated_experts,
            x,
            self.gate_up_proj,
            self.down_proj,
            top_k_index,
            top_k_weights,
            activation=self.activation,
            recipe=self.recipe,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"
