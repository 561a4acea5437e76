import enum
from types import ModuleType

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

def built_with_cuda() -> bool: ...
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
) -> None: ...
def linear_forward(
    host: ModuleType,
    recipe: Recipe,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    x_codes: Tensor | None,
    x_scale: Tensor | None,
    weight_scale: Tensor,
) -> None: ...
def linear_backward(
    host: ModuleType,
    recipe: Recipe,
    gradient: Tensor,
    weight: Tensor | None,
    weight_scale: Tensor | None,
    x_codes: Tensor | None,
    x_scale: Tensor | None,
    x_gradient: Tensor | None,
    weight_gradient: Tensor | None,
    bias_gradient: Tensor | None,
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
def predict_linear_speedup(
    recipe: Recipe, tokens: int, in_features: int, out_features: int, /
) -> float: ...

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
def calibration_cards() -> list[str]: ...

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
