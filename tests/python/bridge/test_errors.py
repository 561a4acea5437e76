"""An error names the operation, the argument, what came, what was wanted, and any way out."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import octavo
from checks import pattern
from emulation import E4M3, E5M2
from octavo import Quantized, convert, linear, matmul, quantize, revert
from samples import each, mlp

X, W = torch.ones(4, 6), torch.ones(5, 6)
CODES = X.to(E4M3)
A, B = quantize(X), quantize(W).mT
A_ADVICE = "quantize a by 'tensor', 'row', (1, 128) or (128, 128)"
B_ADVICE = "quantize b by 'tensor', 'column' or (128, 128)"
FLOATS = "but must be torch.float32, torch.float16 or torch.bfloat16"

# In a message, … stands for any text.
TYPE_ERRORS = {
    "quantize: x is a list, but must be a tensor": lambda: quantize([[1.0]]),
    f"quantize: x is torch.float64, {FLOATS}": lambda: quantize(X.double()),
    "quantize: x is torch.float8_e4m3fn": lambda: quantize(CODES),
    "quantize: x is sparse or nested, but must be dense": lambda: quantize(X.to_sparse()),
    "quantize: dtype is torch.int8, …e4m3fn or …e5m2": lambda: quantize(X, dtype=torch.int8),
    "quantize: scale is torch.float16, …float32": lambda: quantize(X, scale=X[0, 0].half()),
    "quantize: amax_limit is a str, …number": lambda: quantize(X, amax_limit="1"),
    "Quantized: data is torch.float32, …e4m3fn": lambda: Quantized(X, A.scale, "row"),
    "Quantized: scale is a float, but must be a tensor": lambda: Quantized(CODES, 1.0, "tensor"),
    f"dequantize: dtype is torch.int32, {FLOATS}": lambda: A.dequantize(torch.int32),
    "matmul: a is a Tensor, …octavo.quantize makes one": lambda: matmul(X, B),
    "matmul: b is a Tensor, …octavo.quantize makes one": lambda: matmul(A, W),
    f"matmul: bias is torch.int64, {FLOATS}": lambda: matmul(A, B, torch.arange(5)),
    "matmul: out_dtype is torch.int8, …bfloat16, …e5m2": lambda: matmul(A, B, out_dtype=torch.int8),
    "matmul: out_scale is a str": lambda: matmul(A, B, out_dtype=E4M3, out_scale="1"),
    f"linear: x is torch.int64, {FLOATS}": lambda: linear(X.long(), W),
    f"linear: weight is torch.float64, {FLOATS}": lambda: linear(X, W.double()),
    "linear: bias is a float, but must be a tensor": lambda: linear(X, W, 1.0),
    "convert: model is a dict, but must be a torch.nn.Module": lambda: convert({}),
    "convert: filter is a list, …function(module, name)": lambda: convert(mlp(), filter=["0"]),
    "convert: tokens is 1.5, but must be an integer": lambda: convert(mlp(), tokens=1.5),
    "revert: model is a Tensor, but must be a torch.nn.Module": lambda: revert(X),
}

VALUE_ERRORS = {
    "quantize: x has the shape [6], ….reshape(1, -1)": lambda: quantize(X[0]),
    "quantize: granularity is 'rows', …'row', …(128, 128)": lambda: quantize(X, "rows"),
    "quantize: granularity is (1, 32), …(1, 128)": lambda: quantize(X, (1, 32)),
    "quantize: granularity is [[1], [128]]": lambda: quantize(X, [[1], [128]]),
    "quantize: scale is 0, but must be positive": lambda: quantize(X, scale=0),
    "quantize: scale is nan, but must be positive": lambda: quantize(X, scale=torch.nan),
    "quantize: scale has the shape [4], …needs [4, 1]": lambda: quantize(X, scale=X[:, 0]),
    "quantize: amax_limit is -1, but must be positive": lambda: quantize(X, amax_limit=-1),
    "quantize: amax_limit is nan, but must be positive": lambda: quantize(X, amax_limit=torch.nan),
    "quantize: a given scale …power_of_two": lambda: quantize(X, scale=1, power_of_two=True),
    "quantize: a given scale …amax_limit": lambda: quantize(X, scale=1, amax_limit=2),
    "Quantized: scale has the shape [4, 1], …needs [1, 6]": lambda: Quantized(
        CODES, A.scale, "column"
    ),
    "matmul: a is [4, 6] and b is [5, 6], …weight.mT": lambda: matmul(A, quantize(W, "column")),
    "matmul: a is [4, 6] and b is [2, 6, 5], …leading": lambda: matmul(
        A, quantize(W.expand(2, 5, 6)).mT
    ),
    f"matmul: a has granularity 'column'…{A_ADVICE}": lambda: matmul(quantize(X, "column"), B),
    f"matmul: a has granularity (128, 1)…{A_ADVICE}": lambda: matmul(quantize(X, (128, 1)), B),
    f"matmul: b has granularity 'row'…{B_ADVICE}": lambda: matmul(A, quantize(W.T)),
    f"matmul: b has granularity (1, 128)…{B_ADVICE}": lambda: matmul(A, quantize(W.T, (1, 128))),
    f"matmul: b has granularity (128, 1)…{B_ADVICE}": lambda: matmul(A, quantize(W.T, (128, 1))),
    "matmul: out_dtype is …e4m3fn, which needs an out_scale": lambda: matmul(A, B, out_dtype=E4M3),
    "matmul: an out_scale is given, but out_dtype is …bfloat16": lambda: matmul(A, B, out_scale=1),
    "matmul: out_scale is 0, …positive": lambda: matmul(A, B, out_dtype=E4M3, out_scale=0),
    "matmul: out_scale has the shape [6]": lambda: matmul(A, B, out_dtype=E4M3, out_scale=X[0]),
    "matmul: a and b are both float8_e5m2; quantize one of them to float8_e4m3fn": lambda: matmul(
        quantize(X, dtype=E5M2), quantize(W, dtype=E5M2).mT
    ),
    "matmul: bias has the shape [6], but must be [5]": lambda: matmul(A, B, X[0]),
    "linear: x is [4, 6] and weight is [6, 5], …[out_features, in_features]": lambda: linear(
        X, W.T
    ),
    "linear: x is [] and weight is [5, 6]": lambda: linear(X[0, 0], W),
    "linear: x is [4, 6] and weight is [6]": lambda: linear(X, W[0]),
    "linear: bias has the shape [1, 5], but must be [5]": lambda: linear(X, W, torch.ones(1, 5)),
    "linear: recipe is 'row', …'rowwise'…'tensorwise'": lambda: linear(X, W, recipe="row"),
    "nn.Linear: recipe is None, …'rowwise'": lambda: octavo.nn.Linear(2, 2, recipe=None),
    "convert: recipe is 'fp8', …'rowwise'": lambda: convert(mlp(), "fp8"),
    "convert: tokens is 0, but must be 1 to": lambda: convert(mlp(), tokens=0),
}

ON_TWO_DEVICES = {
    "quantize": lambda far: quantize(X.to(far), scale=A.scale),
    "Quantized": lambda far: Quantized(CODES.to(far), A.scale, "row"),
    "matmul with b": lambda far: matmul(quantize(X.to(far)), B),
    "matmul with bias": lambda far: matmul(A, B, W[:, 0].to(far)),
    "linear with x": lambda far: linear(X.to(far), W),
    "linear with weight": lambda far: linear(X, W.to(far)),
    "linear with bias": lambda far: linear(X.to(far), W.to(far), W[:, 0]),
}


@each("message", TYPE_ERRORS)
def test_type_errors(message):
    with pytest.raises(TypeError, match=pattern(message)):
        TYPE_ERRORS[message]()


@each("message", VALUE_ERRORS)
def test_value_errors(message):
    with pytest.raises(ValueError, match=pattern(message)):
        VALUE_ERRORS[message]()


@pytest.mark.parametrize("mode", [torch.device("meta"), FakeTensorMode()], ids=["meta", "fake"])
def test_matmul_checks_k_on_tensors_without_data(mode):
    with mode:
        a, b = quantize(torch.ones(4, 6)), quantize(torch.ones(5, 7)).mT
        with pytest.raises(ValueError, match=pattern("matmul: a is [4, 6] and b is [7, 5], …rows")):
            matmul(a, b)


@each("far", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@each("name", ON_TWO_DEVICES)
def test_tensors_on_two_devices(name, far):
    message = f"{name.split()[0]}: …{far}…; move them to one device"
    with pytest.raises(ValueError, match=pattern(message)):
        ON_TWO_DEVICES[name](far)


@each("transform", [torch.func.grad, torch.func.vmap])
def test_linear_under_a_function_transform(transform):
    with pytest.raises(RuntimeError, match=pattern("linear: …torch.func…use torch.autograd")):
        transform(lambda x: linear(x, W).sum())(X)
