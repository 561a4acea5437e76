"""A linear layer as users of the rewriter write it, for `octavo train` and `octavo bench`."""

from torch import Tensor, nn

from octavo.graph import DelayedScaling

PRODUCTS_IN_A_STEP = 3


class DelayedLinear(nn.Module):
    """Takes over the parameters of `plain`, and rounds the operands of all three products."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias
        self.round_input = DelayedScaling()
        self.round_weight = DelayedScaling()
        self.round_gradient = DelayedScaling(gradient=True)
        self.to(plain.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        y = nn.functional.linear(self.round_input(x), self.round_weight(self.weight), self.bias)
        same: Tensor = self.round_gradient(y)
        return same


def use_delayed_linears(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, DelayedLinear(child))
