"""What a tape has recorded. A node holds no tensor, so all calls that run alike share it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from octavo.nn._fusion import expressions, patterns
from octavo.nn._fusion.expressions import Expression


class Node:
    expression: Expression | None = None
    is_given = False
    #: Whether it ends so long a chain of open nodes that it is computed at once.
    is_deep = False
    #: Known only of an ordinary tensor.
    requires_grad = False

    def __init__(
        self, index: int, operands: tuple["Node", ...], shape: torch.Size, dtype: torch.dtype
    ) -> None:
        #: Where a tape keeps its value.
        self.index = index
        self.operands, self.shape, self.dtype = operands, shape, dtype
        #: The node that each leaf of its expression stands for.
        self.leaves: dict[Expression, Node] = {}
        #: Deferred tensors of its shape that no program holds any more, for the next tape.
        self.spares: list[Any] = []

    @property
    def source(self) -> Any:
        return self.operands[0]

    @property
    def is_leaf(self) -> bool:
        """Whether the expressions that read it start from it. A residual sum is complete."""
        return self.expression is None or bool(patterns.sums(self.expression))

    @functools.cached_property
    def as_operand(self) -> Expression | None:
        rank = len(self.shape) - 1
        if not self.is_leaf:
            return self.expression
        if not 0 < rank <= len(expressions.LEADING):
            return None
        return expressions.leaf(self.index, rank, self.shape[-1:], self.dtype, is_given=False)


class Given(Node):
    """An ordinary tensor."""

    is_given = True


class Call(Node):
    """A call of one of PyTorch's functions, with nodes among its arguments."""

    function: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Normalization(Node):
    """Its tape keeps its parameters."""

    form: Any
    """Makes a `Norm` of those."""


class Product(Node):
    """A linear layer. Its tape keeps the module, and its weight and bias."""

    recipe: str | None
    """None for one that stays in PyTorch."""
    input_rule: object
    """Layers share a cast of their input only if this is the same."""


def within(node: Node) -> Iterator[Node]:
    """The nodes of a node's expression, with its leaves."""
    return reached([node], lambda each: each is node or not each.is_leaf)


def reached(nodes: Iterable[Node], is_entered: Callable[[Node], bool]) -> Iterator[Node]:
    """`nodes`, the operands of those that are entered, and so on. Each comes once."""
    stack, seen = [*nodes], set()
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            if is_entered(node):
                stack += reversed(node.operands)
