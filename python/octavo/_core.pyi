import enum
from types import ModuleType
from typing import TypeAlias

from torch import Tensor

class Granularity(enum.Enum):
    tensor = 0
    row = 1
    column = 2
    row_tile = 3
    column_tile = 4
    block = 5

class Recipe(enum.Enum):
    rowwise = 0
    tensorwise = 1
    blockwise = 2

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu2 = 3
    relu = 4

class SparseActivation(enum.Enum):
    identity = 0
    relu2 = 1

class Keep(enum.Enum):
    magnitude = 0
    value = 1

FUSED_WIDTH_MULTIPLE: int
MOST_NORM_FEATURES: int
MOST_GATED_FEATURES: int
MOST_GROUPS: int
SPARSE_GROUP: int
SPARSE_KEPT: int
SPARSE_STEP_LENGTH: int
STEP_METADATA_BYTES: int

_Maybe: TypeAlias = Tensor | None
# weight, epsilon, weight_offset, inverse_rms
_Norm: TypeAlias = tuple[Tensor, float, float, _Maybe]
# x, x_codes, x_scale, norm, (amax_limit, a given scale for x) if the layers are frozen
_ForwardInput: TypeAlias = tuple[Tensor, _Maybe, _Maybe, _Norm | None, tuple[float, _Maybe] | None]
# weight, bias, y, weight_scale
_ForwardLayer: TypeAlias = tuple[_Maybe, _Maybe, _Maybe, _Maybe]
# x_gradient, x_codes, x_scale, (norm, x, the gradient of the norm's weight)
_BackwardInput: TypeAlias = tuple[_Maybe, _Maybe, _Maybe, tuple[_Norm, Tensor, _Maybe] | None]
# weight, weight_scale, weight_gradient, bias_gradient
_BackwardLayer: TypeAlias = tuple[_Maybe, _Maybe, _Maybe, _Maybe]
# indices, weights (a vector), choices of a token, expert count
_Choices: TypeAlias = tuple[Tensor, Tensor, int, int]
# data, metadata, scale, columns
_Sparse: TypeAlias = tuple[Tensor, Tensor, Tensor, int]

def built_with_cuda() -> bool: ...
def can_read(types: tuple[type, ...], tensors: list[object], /) -> bool: ...
def quantize(
    host: ModuleType,
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    granularity: Granularity,
    power_of_two: bool,
    amax_limit: float,
    scale_is_given: bool,
    /,
) -> None: ...
def dequantize(
    host: ModuleType, data: Tensor, scale: Tensor, granularity: Granularity, out: Tensor, /
) -> None: ...
def encode(host: ModuleType, x: Tensor, payload: Tensor, backward: bool, /) -> None: ...
def decode(host: ModuleType, payload: Tensor, out: Tensor, backward: bool, /) -> None: ...
def encode_padded(
    host: ModuleType, x: Tensor, payload: Tensor, backward: bool, row_dim: int, /
) -> None: ...
def decode_padded(
    host: ModuleType, payload: Tensor, out: Tensor, backward: bool, row_dim: int, /
) -> None: ...
def matmul(
    host: ModuleType,
    a_data: Tensor,
    a_scale: Tensor,
    a_granularity: Granularity,
    b_data: Tensor,
    b_scale: Tensor,
    b_granularity: Granularity,
    bias: Tensor | None,
    out: Tensor,
    fast_accumulation: bool,
    residual: Tensor | None,
    activation: Activation | None,
    out_scale: Tensor | None,
    amax: Tensor | None,
    saturates_infinities: bool,
) -> None: ...
def copy_codes(host: ModuleType, codes: Tensor, out: Tensor, /) -> None: ...
def sparsify(
    host: ModuleType,
    x: Tensor,
    out: _Sparse,
    activation: SparseActivation,
    keep: Keep,
    scale_is_given: bool,
    /,
) -> None: ...
def dequantize_sparse(host: ModuleType, x: _Sparse, out: Tensor, /) -> None: ...
def matmul_sparse(
    host: ModuleType,
    sparse: _Sparse,
    dense: tuple[Tensor, Tensor, Granularity],
    is_transposed: bool,
    bias: _Maybe,
    out: Tensor,
    fast_accumulation: bool,
) -> None: ...
def project_forward(
    host: ModuleType,
    recipe: Recipe,
    input: _ForwardInput,
    layers: tuple[_ForwardLayer, ...],
    offsets: _Maybe = None,
) -> None: ...
def project_backward(
    host: ModuleType,
    recipe: Recipe,
    input: _BackwardInput,
    layers: tuple[_BackwardLayer, ...],
    gradients: tuple[Tensor, ...],
    offsets: _Maybe = None,
) -> None: ...
def gated_mlp_forward(
    host: ModuleType,
    recipe: Recipe,
    input: _ForwardInput,
    layers: tuple[_ForwardLayer, ...],
    product: tuple[Activation, _Maybe],  # and its scale
    choices: _Choices | None = None,
    counts: _Maybe = None,
) -> None: ...
def gated_mlp_backward(
    host: ModuleType,
    recipe: Recipe,
    input: _BackwardInput,
    layers: tuple[_BackwardLayer, ...],
    product: tuple[Activation, _Maybe, _Maybe, _Maybe],  # and its scale, gate's and up's outputs
    gradient: Tensor,
    choices: _Choices | None = None,
    choice_weight_gradient: _Maybe = None,
) -> None: ...
def sparse_mlp_forward(
    host: ModuleType,
    input: _ForwardInput,
    layers: tuple[_ForwardLayer, _ForwardLayer],
    activation: _Sparse,
    counts: Tensor,
    /,
) -> None: ...
def sparse_mlp_backward(
    host: ModuleType,
    input: _BackwardInput,
    layers: tuple[_BackwardLayer, _BackwardLayer],
    activation: _Sparse | None,
    gradient: Tensor,
) -> None: ...
def cast_gradient(
    host: ModuleType,
    gradient: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    row_codes: Tensor,
    row_scales: Tensor,
    column_codes: Tensor,
    column_scales: Tensor,
    /,
) -> None: ...
def multiply_grouped(
    host: ModuleType,
    x_codes: Tensor,
    x_scale: Tensor,
    weight_codes: Tensor,
    weight_scale: Tensor,
    offsets: Tensor,
    y: Tensor,
    /,
) -> None: ...

class Prediction:
    speedup: float
    gains: bool
    bf16_seconds: float
    fp8_seconds: float
    bf16_saved_bytes: int
    fp8_saved_bytes: int

def predict_projections(
    recipe: Recipe,
    tokens: int,
    in_features: int,
    out_features: list[int],
    normalized: bool,
    input_is_kept: bool,
) -> Prediction: ...
def predict_gated_mlp(
    recipe: Recipe, tokens: int, features: int, hidden_features: int, normalized: bool
) -> Prediction: ...
def predict_grouped_layer(
    recipe: Recipe, rows: int, groups: int, in_features: int, out_features: int
) -> Prediction: ...
def predict_experts(
    recipe: Recipe,
    tokens: int,
    experts: int,
    experts_per_token: int,
    features: int,
    hidden_features: int,
    gated: bool,
    fused: bool,
) -> Prediction: ...
def calibration_cards() -> list[str]: ...
def expert_calibration_cards() -> list[str]: ...

class StepWork:
    device: dict[str, float]
    host: dict[str, float]
    def seconds(self, device: dict[str, float], host: dict[str, float], /) -> float: ...

def projections_work(
    recipe: Recipe | None, tokens: int, in_features: int, out_features: list[int], normalized: bool
) -> StepWork: ...
def gated_mlp_work(
    recipe: Recipe | None, tokens: int, features: int, hidden_features: int, normalized: bool
) -> StepWork: ...
def grouped_layer_work(
    recipe: Recipe | None, rows: int, groups: int, in_features: int, out_features: int
) -> StepWork: ...
def experts_work(
    recipe: Recipe | None,
    tokens: int,
    experts: int,
    experts_per_token: int,
    features: int,
    hidden_features: int,
    gated: bool,
    fused: bool,
) -> StepWork: ...

class graph:
    """A submodule, which mirrors src/graph."""

    NO_ORIGIN: int

    class DType(enum.Enum):
        float32 = 0
        float16 = 1
        bfloat16 = 2
        e4m3 = 3
        e5m2 = 4

    class Term:
        factor: int
        symbols: list[int]
        divisor: int

    class Length:
        factor: int
        terms: list[graph.Term]
        def __init__(self, number: int, /) -> None: ...
        @staticmethod
        def symbol(index: int, /) -> graph.Length: ...
        def ceil_divided_by(self, divisor: int, /) -> graph.Length | None: ...
        def __mul__(self, other: graph.Length, /) -> graph.Length: ...

    class Type:
        dtype: graph.DType
        shape: list[graph.Length]
        strides: list[graph.Length]
        def __init__(
            self, dtype: graph.DType, shape: list[graph.Length], strides: list[graph.Length], /
        ) -> None: ...
        @staticmethod
        def contiguous(dtype: graph.DType, shape: list[graph.Length], /) -> graph.Type: ...
        def lies_like(self, other: graph.Type, /) -> bool: ...
        def has_aligned_rows(self) -> bool: ...

    class _Operation: ...

    class Outside(_Operation):
        def __init__(self, name: str, consumes_fp8: bool, /) -> None: ...

    class Constant(_Operation):
        value: float
        def __init__(self, value: float, /) -> None: ...

    class Transpose(_Operation):
        axes: list[int]
        def __init__(self, axes: list[int], /) -> None: ...

    class Slice(_Operation):
        axis: int
        start: graph.Length
        step: int
        def __init__(self, axis: int, start: graph.Length, step: int, /) -> None: ...

    class ArithmeticKind(enum.Enum):
        add = 0
        multiply = 1
        divide = 2

    class Arithmetic(_Operation):
        kind: graph.ArithmeticKind
        def __init__(self, kind: graph.ArithmeticKind, /) -> None: ...

    class Clamp(_Operation):
        low: float
        high: float
        def __init__(self, low: float, high: float, /) -> None: ...

    class Activate(_Operation):
        kind: Activation
        def __init__(self, kind: Activation, /) -> None: ...

    class Dequantize(_Operation):
        runs: list[list[int]]

    class ScaledProduct(_Operation):
        a_granularity: Granularity
        b_granularity: Granularity
        has_bias: bool
        has_residual: bool
        activation: Activation | None
        has_out_scale: bool
        saturates_infinities: bool

    class Reshape(_Operation): ...
    class Broadcast(_Operation): ...
    class Copy(_Operation): ...
    class Cast(_Operation): ...
    class MarkInfinities(_Operation): ...
    class Abs(_Operation): ...
    class Max(_Operation): ...
    class Product(_Operation): ...
    class ProductAmax(_Operation): ...

    class Node:
        operation: graph._Operation
        operands: list[int]
        type: graph.Type | None
        origin: int
        is_view: bool
        def computes(self, operation: graph._Operation, /) -> bool: ...

    class Graph:
        def add(
            self,
            operation: graph._Operation,
            operands: list[int],
            type: graph.Type | None,
            origin: int,
        ) -> int: ...
        def nodes(self) -> list[graph.Node]: ...

    class ProductReport:
        origin: int
        rewritten: bool
        has_fp8_operand: bool
        reason: str
        fusions: list[str]

    class Rewritten:
        products: list[graph.ProductReport]
        graph: graph.Graph

    @staticmethod
    def can_express(
        operation: graph._Operation, operands: list[graph.Type], result: graph.Type, /
    ) -> bool: ...
    @staticmethod
    def rewrite(given: graph.Graph, /) -> graph.Rewritten: ...
