import enum
from types import ModuleType
from typing import Any, TypeAlias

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
    backward = 3

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu2 = 3
    relu = 4

class MlpForm(enum.Enum):
    gated = 0
    plain = 1
    gate_up = 2
    up_gate = 3

class SparseActivation(enum.Enum):
    identity = 0
    relu2 = 1

class Keep(enum.Enum):
    magnitude = 0
    value = 1

MAX_PROJECTIONS: int
FUSED_WIDTH_MULTIPLE: int
MAX_NORM_FEATURES: int
MAX_GATED_FEATURES: int
MAX_GROUPS: int
SPARSE_GROUP: int
SPARSE_KEPT: int

_Maybe: TypeAlias = Tensor | None
_Size: TypeAlias = int  # or a SymInt
# a BlockShape, codes, scales
_Saved: TypeAlias = tuple[tuple[object, ...], _Maybe, _Maybe]
# weight, bias, epsilon, weight_offset, is_centered
_Norm: TypeAlias = tuple[_Maybe, _Maybe, float, float, bool]
# the residual, and the multiplier of what is added to it
_Residual: TypeAlias = tuple[Tensor, float]
# activation, form, gate's output or the joined one, up's
_Gate: TypeAlias = tuple[Activation, MlpForm, _Maybe, _Maybe]
# x, norm, and for frozen layers a bound on the amax of x and a given scale for it
_ForwardInput: TypeAlias = tuple[Tensor, _Norm | None, float | None, _Maybe]
# first, second, seed, scale, dropout, the gradients of first and second
_Adapter: TypeAlias = tuple[Tensor, Tensor, _Maybe, float, float, _Maybe, _Maybe]
_Layer: TypeAlias = (
    tuple[_Maybe, _Maybe, _Maybe, _Maybe] | tuple[_Maybe, _Maybe, _Maybe, _Maybe, _Adapter]
)
# weight, its scale if it is FP8, bias, y, and any adapter
_ForwardLayer: TypeAlias = _Layer
# x_gradient, (x, norm, the gradients of its weight and its bias, the skip gradient)
_BackwardInput: TypeAlias = tuple[
    _Maybe, tuple[Tensor, _Norm | None, _Maybe, _Maybe, _Maybe] | None
]
# weight, its scale if it is FP8, weight_gradient, bias_gradient, and any adapter
_BackwardLayer: TypeAlias = _Layer
# indices and weights, each evenly spaced, and the choices of a token
_Choices: TypeAlias = tuple[Tensor, Tensor, int]
# x, weight, bias, target, ignore_index, label_smoothing, logit_scale, softcap, whether in float16
_Head: TypeAlias = tuple[Tensor, Tensor, _Maybe, Tensor, int, float, float, float | None, bool]
# of x, the weight and the bias
_HeadGradients: TypeAlias = tuple[_Maybe, _Maybe, _Maybe]
# data, metadata, scale, columns
_Sparse: TypeAlias = tuple[Tensor, Tensor, Tensor, int]

class Snapshot:
    values: tuple[Any, ...]
    def __init__(self, getters: tuple[object, ...], /) -> None: ...
    def is_current(self) -> bool: ...

class Recorder:
    trace: Any
    def __init__(
        self,
        tape: object,
        rules: tuple[object, ...],
        regime: Snapshot,
        trace: object,
        tables: tuple[dict[int, Any], ...],
        /,
    ) -> None: ...
    def take(self, find: object, key: tuple[object, ...], event: object) -> Any: ...
    def operation(
        self, function: object, arguments: tuple[object, ...], options: dict[str, Any], /
    ) -> Any: ...
    def apply(
        self, find: object, layer: object, x: object, settings: object, parameters: tuple[Any, ...]
    ) -> Tensor | None: ...
    def held(self) -> tuple[int, ...]: ...
    @staticmethod
    def keep_as_spare(node: object, tensor: Tensor, /) -> None: ...

def recorded_method(function: object, plain: object, /) -> Any: ...
def any_part_has(root: object, children: str, attributes: tuple[str, ...], /) -> bool: ...
def settings_of(
    owner: object, ignored: frozenset[str], types: frozenset[object], /
) -> tuple[tuple[str, Any], ...] | None: ...
def built_with_cuda() -> bool: ...
def signature(types: tuple[type, ...], tensors: tuple[object, ...], /) -> bytes | None: ...
def replay(
    function: object,
    pattern: tuple[object, ...],
    allocators: tuple[object, ...],
    like: int,
    tensors: tuple[object, ...],
    /,
) -> tuple[Any, ...]: ...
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
def max_single_span(features: int, /) -> int: ...
def token_losses(host: ModuleType, head: _Head, losses: Tensor, /) -> None: ...
def token_losses_backward(
    host: ModuleType, head: _Head, incoming: Tensor, gradients: _HeadGradients, /
) -> None: ...
def reduced_loss(
    host: ModuleType,
    head: _Head,
    is_mean: bool,
    loss: Tensor,
    of_sum: _HeadGradients,
    gradient_factor: Tensor,
    /,
) -> None: ...
def reduced_loss_backward(
    host: ModuleType,
    of_sum: _HeadGradients,
    gradient_factor: Tensor,
    incoming: Tensor,
    gradients: _HeadGradients,
    /,
) -> None: ...
def sparse_sizes(rows: _Size, columns: _Size, /) -> tuple[int, int]: ...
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
def saved_sizes(block: tuple[object, ...], is_symbolic: bool, /) -> tuple[int, int]: ...
def project_forward(
    host: ModuleType,
    saved: _Saved,
    input: _ForwardInput,
    layers: tuple[_ForwardLayer, ...],
    offsets: _Maybe = None,
    residual: _Residual | None = None,  # of the first layer
) -> None: ...
def project_backward(
    host: ModuleType,
    saved: _Saved,
    input: _BackwardInput,
    layers: tuple[_BackwardLayer, ...],
    gradients: tuple[_Maybe, ...],
    offsets: _Maybe = None,
    multiplier: float = 1.0,
) -> None: ...
def gated_mlp_forward(
    host: ModuleType,
    saved: _Saved,
    input: _ForwardInput,
    layers: tuple[_ForwardLayer, ...],
    activation: Activation,
    choices: _Choices | None = None,
    counts: _Maybe = None,
    form: MlpForm = MlpForm.gated,
    residual: _Residual | None = None,
) -> None: ...
def gated_mlp_backward(
    host: ModuleType,
    saved: _Saved,
    input: _BackwardInput,
    layers: tuple[_BackwardLayer, ...],
    product: _Gate,
    gradient: Tensor,
    choices: _Choices | None = None,
    choice_weight_gradient: _Maybe = None,
    multiplier: float = 1.0,
) -> None: ...
def norm_forward(
    host: ModuleType,
    x: Tensor,
    norm: _Norm,
    statistics: Tensor,
    residual: _Residual | None,
    y: Tensor,
) -> None: ...
def norm_backward(
    host: ModuleType,
    x: Tensor,
    norm: _Norm,
    statistics: Tensor,
    incoming: tuple[Tensor, float, _Maybe],  # the gradient, its multiplier, the skip gradient
    gradients: tuple[_Maybe, _Maybe, _Maybe],  # of x, the weight and the bias
    /,
) -> None: ...
def gate_forward(host: ModuleType, gate: _Gate, y: Tensor, /) -> None: ...
def gate_backward(
    host: ModuleType, gate: _Gate, gradient: Tensor, gradients: tuple[_Maybe, _Maybe], /
) -> None: ...
def sparse_mlp_forward(
    host: ModuleType,
    saved: _Saved,
    input: _ForwardInput,
    layers: tuple[_ForwardLayer, _ForwardLayer],
    activation: _Sparse,
    counts: Tensor,
    /,
) -> None: ...
def sparse_mlp_backward(
    host: ModuleType,
    saved: _Saved,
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

# weight, bias, epsilon, weight_offset, is_centered
_HeadNorm: TypeAlias = tuple[_Maybe, _Maybe, float, float, bool]
# cos, sin, pairs, half_tables
_Rotation: TypeAlias = tuple[Tensor, Tensor, bool, bool]
# x, its norm, y
_ForwardHeads: TypeAlias = tuple[Tensor, _HeadNorm | None, Tensor]
# x, its norm, the gradient of y, and the gradients of x, the weight and the bias
_BackwardHeads: TypeAlias = tuple[_Maybe, _HeadNorm | None, Tensor, _Maybe, _Maybe, _Maybe]
# the rotation, over_all_heads, the size of joined heads or 0, heads_first
_RotaryOptions: TypeAlias = tuple[_Rotation | None, bool, int, bool]

def can_rotate(head_size: int, rotary_size: int, heads: int, over_all_heads: bool, /) -> bool: ...
def rotary_forward(
    host: ModuleType, tensors: tuple[_ForwardHeads, ...], options: _RotaryOptions, /
) -> None: ...
def rotary_backward(
    host: ModuleType, tensors: tuple[_BackwardHeads, ...], options: _RotaryOptions, /
) -> None: ...

# The learning rate, both betas, epsilon, the weight decay and the seed.
_AdamWSettings: TypeAlias = tuple[float | Tensor, float, float, float, float, int]
# The step count and both moments, then their scales if they are codes.
_AdamWState: TypeAlias = tuple[Tensor, Tensor, Tensor, _Maybe, _Maybe]
# A shard's first row and column in the whole parameter, and the columns of that.
_ShardOrigin: TypeAlias = tuple[int, int, int]
# The weight, its gradient, and its number among the optimizer's parameters come first.
_AdamWParameter: TypeAlias = tuple[
    Tensor, Tensor, int, _AdamWState, _AdamWSettings, _ShardOrigin | None
]

def step_adamw(
    host: ModuleType,
    parameters: list[_AdamWParameter],
    gradient_scale: _Maybe,
    found_infinity: _Maybe,
    /,
) -> None: ...

class DeviceProperties:
    multiprocessors: int
    bf16_operations_per_second: float
    has_hopper_kernels: bool
    is_calibrated: bool

class Architecture(enum.Enum):
    ada = 0
    hopper = 1
    rtx_blackwell = 2

class Figures(enum.Enum):
    measured = 0
    data_sheet = 1
    scaled = 2

class Card:
    name: str
    memory_bytes: int
    figures: Figures
    properties: DeviceProperties

def calibrated_gpu() -> DeviceProperties: ...
def device_properties(gpu: int) -> DeviceProperties: ...
def architecture_of(major: int, minor: int) -> Architecture | None: ...
def supported_gpus() -> str: ...
def known_cards() -> list[Card]: ...
def card_named(name: str) -> Card | None: ...
def identify_card(
    name: str, architecture: Architecture, multiprocessors: int, memory_bytes: int
) -> Card: ...

class Weights(enum.Enum):
    trained = 0
    fixed = 1
    frozen = 2

class Cost:
    seconds: float
    device_seconds: float
    host_seconds: float
    saved_bytes: int
    def __init__(self) -> None: ...
    def __add__(self, other: Cost, /) -> Cost: ...

class Prediction:
    speedup: float
    gains: bool
    kernels_gain: bool
    bf16: Cost
    fp8: Cost

def predict_projections(
    recipe: Recipe,
    tokens: int,
    in_features: int,
    out_features: list[int],
    normalized: bool,
    input_is_kept: bool,
    weights: Weights = Weights.trained,
    gpu: DeviceProperties = ...,
) -> Prediction: ...
def predict_gated_mlp(
    recipe: Recipe,
    tokens: int,
    features: int,
    hidden_features: int,
    normalized: bool,
    is_gated: bool = True,
    weights: Weights = Weights.trained,
    gpu: DeviceProperties = ...,
) -> Prediction: ...
def predict_grouped_layer(
    recipe: Recipe,
    rows: int,
    groups: int,
    in_features: int,
    out_features: int,
    weights: Weights = Weights.trained,
    gpu: DeviceProperties = ...,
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
    weights: Weights = Weights.trained,
    gpu: DeviceProperties = ...,
) -> Prediction: ...
def predict_head(
    tokens: int,
    features: int,
    vocabulary: int,
    weights: Weights = Weights.trained,
    softcapped: bool = False,
    gpu: DeviceProperties = ...,
) -> Prediction: ...
def calibration_cards() -> list[str]: ...
def expert_calibration_cards() -> list[str]: ...

class NormCode(enum.Enum):
    native = 0
    spelled_out = 1
    weighted_wide = 2

class AttentionKernel(enum.Enum):
    flash = 0
    masked = 1
    materialized = 2

class NormShape:
    def __init__(
        self,
        rows: int,
        features: int,
        code: NormCode,
        is_trained: bool,
        is_float32: bool,
        is_in_rotation: bool,
    ) -> None: ...

class GateShape:
    def __init__(self, rows: int, hidden_features: int, is_gated: bool) -> None: ...

class ResidualShape:
    def __init__(self, rows: int, features: int) -> None: ...

class AutocastShape:
    def __init__(self, rows: int, columns: int) -> None: ...

class AdapterShape:
    def __init__(
        self,
        tokens: int,
        in_features: int,
        out_features: int,
        rank: int,
        is_float32: bool,
        has_dropout: bool,
        input_is_kept: bool,
        is_in_block: bool,
    ) -> None: ...

class AttentionShape:
    def __init__(
        self,
        tokens: int,
        length: int,
        window: int,
        query_features: int,
        key_features: int,
        head_features: int,
        kernel: AttentionKernel,
        is_causal: bool,
        is_rotated: bool,
        is_joined: bool,
    ) -> None: ...

def predict_surrounding(
    shape: NormShape | GateShape | ResidualShape | AutocastShape | AdapterShape | AttentionShape,
    is_fused: bool,
    gpu: DeviceProperties = ...,
) -> Cost: ...
def gains_in_scope(with_bf16: Cost, with_fp8: Cost, gpu: DeviceProperties = ...) -> bool: ...

class Optimizer(enum.Enum):
    torch_adamw = 0
    octavo_adamw = 1
    octavo_in_backward = 2

class Stage:
    def __init__(
        self,
        cost: Cost,
        is_fused: bool,
        weight_bytes: float,
        trained_parameters: float,
        gradient_bytes: float,
        tied_gradient_bytes: float,
        is_checkpointed: bool,
        input_bytes: float,
        is_head: bool,
    ) -> None: ...

class TrainingStep:
    seconds: float
    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    logits: int

def predict_step(
    stages: list[Stage], optimizer: Optimizer, gpu: DeviceProperties = ...
) -> TrainingStep: ...

class StepWork:
    device: dict[str, float]
    host: dict[str, float]
    def seconds(self, device: dict[str, float], host: dict[str, float], /) -> float: ...

def projections_work(
    recipe: Recipe | None, tokens: int, in_features: int, out_features: list[int], normalized: bool
) -> StepWork: ...
def gated_mlp_work(
    recipe: Recipe | None,
    tokens: int,
    features: int,
    hidden_features: int,
    normalized: bool,
    is_gated: bool = True,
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
