"""`rewrite`: one function, without Inductor, and with a report."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from octavo._bridge.checks import wrong_type

if TYPE_CHECKING:
    from octavo.graph._tracing import Rewritten


def rewrite(
    function: Callable[..., Any], example_inputs: Sequence[Any] | Tensor, *, strict: bool = False
) -> "Rewritten":
    """Returns `function` with its products of dequantized FP8 as FP8 products, in both passes.

    The result's `.report` has a row for each product: whether it was rewritten, with which fusions,
    or why not. The rest runs as in eager mode; `torch.compile(backend="octavo")` compiles that too.

    Args:
        function: A function or a module that `torch.compile` can trace without a graph break.
        example_inputs: Its positional arguments. It is traced on them, but not run. For other
            shapes, dtypes or modes it is traced again.
        strict: Makes it a `ValueError` if a product with FP8 operands is left alone.
    """
    if not callable(function):
        raise wrong_type("graph.rewrite", "function", function, "callable")
    if isinstance(example_inputs, Tensor):
        example_inputs = (example_inputs,)
    if not isinstance(example_inputs, tuple | list):
        wanted = "a tuple of the function's positional arguments"
        raise wrong_type("graph.rewrite", "example_inputs", example_inputs, wanted)
    # Importing Octavo mustn't import the compiler.
    from octavo.graph._tracing import Rewritten

    return Rewritten(function, example_inputs, bool(strict))
