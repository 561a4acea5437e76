"""Every private name of PyTorch's compiler. Only compiling a graph imports this."""

# ruff: noqa: F401

from importlib import import_module
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.exc import Unsupported
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._sympy.functions import CeilToInt, FloorDiv, IntTrueDiv, Max
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

GROUPED_MM, TRILINEAR = torch.ops.aten._grouped_mm, torch.ops.aten._trilinear
ADDMM_ACTIVATION = torch.ops.aten._addmm_activation


def schema_name(operator: OpOverload) -> str:
    return operator._schema.name


def tensor_metadata(value: torch.Tensor) -> Any:
    """Without contiguity: to ask that of padded rows would guard on the token count."""
    return _extract_tensor_metadata(value, include_contiguity=False)


def evaluate(expression: Any, symbols: dict[Any, Any]) -> Any:
    return sympy_interp(PythonReferenceAnalysis, symbols, expression)


def inductor_settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Checks them as the default backend does."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


# These parts of Inductor take seconds to import, and `graph.rewrite` needs none of them.
def compile_fx(*arguments: Any, **options: Any) -> Any:
    return import_module("torch._inductor.compile_fx").compile_fx(*arguments, **options)


def decomposition_table() -> Any:
    return import_module("torch._inductor.decomposition").select_decomp_table()


def reset_cuda_graphs() -> None:
    import_module("torch._inductor.cudagraph_trees").reset_cudagraph_trees()
