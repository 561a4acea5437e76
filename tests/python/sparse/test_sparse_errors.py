"""A sparse operand that is wrong, or wrongly paired, is an error before any launch."""

from dataclasses import replace

import pytest
import torch

import octavo
from checks import pattern
from emulation import E5M2
from octavo import matmul, quantize
from octavo._layers.sparse_mlp import relu2_mlp
from octavo.sparse import Sparse, sparsify
from samples import each, has_sparsity
from views import every_second_column, one_element_in, slice_of_columns

X, W = torch.ones(4, 6), torch.ones(5, 6)
S, B = sparsify(X), quantize(W).mT


def mlp(x=X, up=W, down=W.T, biases=(None, None), sparse=True):
    return relu2_mlp(x, (up, down), biases, sparse=sparse)


# In a message, … stands for any text.
TYPE_ERRORS = {
    "sparse.sparsify: x is a list, but must be a tensor": lambda: sparsify([[1.0]]),
    "sparse.sparsify: x is torch.float64, …bfloat16": lambda: sparsify(X.double()),
    "sparse.sparsify: scale is torch.float16": lambda: sparsify(X, scale=X[0, 0].half()),
    "sparse.Sparse: metadata is torch.int8, …uint8": lambda: replace(S, metadata=S.metadata.char()),
    "sparse.Sparse: metadata is a NoneType": lambda: replace(S, metadata=None),
    "sparse.Sparse: data is torch.float8_e5m2": lambda: replace(S, data=S.data.view(E5M2)),
    "sparse.Sparse: scale is torch.float64": lambda: replace(S, scale=S.scale.double()),
    "sparse.Sparse: shape is a int, …torch.Size": lambda: Sparse(S.data, S.metadata, S.scale, 6),
    "dequantize: dtype is torch.int32": lambda: S.dequantize(torch.int32),
    "matmul: a and b are both Sparse, …octavo.quantize": lambda: matmul(S, sparsify(W).mT),
    "matmul: b is a Tensor, …octavo.quantize makes one": lambda: matmul(S, W.T),
    "matmul: a is a Tensor, …octavo.quantize makes one": lambda: matmul(W, S.mT),
    "matmul: out_dtype is torch.float64": lambda: matmul(S, B, out_dtype=torch.float64),
    "nn.SparseMLP: x is torch.int64": lambda: mlp(x=X.long()),
    "nn.SparseMLP: weight is torch.float64": lambda: mlp(down=W.T.double()),
}

VALUE_ERRORS = {
    "sparse.sparsify: x has the shape [6], ….reshape(1, -1)": lambda: sparsify(X[0]),
    "sparse.sparsify: activation is 'relu', …'identity' or 'relu2'": lambda: sparsify(
        X, activation="relu"
    ),
    "sparse.sparsify: keep is None, …'magnitude' or 'value'": lambda: sparsify(X, keep=None),
    "sparse.sparsify: scale is 0, but must be positive": lambda: sparsify(X, scale=0),
    "sparse.sparsify: scale has the shape [4], …[4, 1]": lambda: sparsify(X, scale=X[:, 0]),
    "sparse.Sparse: metadata has the shape [127], …needs [128]": lambda: replace(
        S, metadata=S.metadata[1:]
    ),
    "sparse.Sparse: metadata has the shape [256], …needs [128]": lambda: Sparse(
        S.data, S.metadata.repeat(2), S.scale, S.shape
    ),
    "sparse.Sparse: data has the shape [3, 4], …needs [4, 4]": lambda: replace(S, data=S.data[1:]),
    "sparse.Sparse: data has …a Sparse of [4, 9]": lambda: replace(S, shape=torch.Size([4, 9])),
    "sparse.Sparse: shape is [6], …[..., rows, columns]": lambda: replace(S, shape=X[0].shape),
    "sparse.Sparse: scale has the shape [4, 1], …[1, 4]": lambda: replace(S.mT, scale=S.scale),
    "matmul: a is a transposed Sparse, …sparsify(x.mT)": lambda: matmul(
        S.mT, quantize(X, "tensor")
    ),
    "matmul: b is sparse along N, …sparsify(weight).mT": lambda: matmul(quantize(X), sparsify(W.T)),
    "matmul: a is [4, 6] and b is [5, 6], …weight.mT": lambda: matmul(S, quantize(W, "column")),
    "matmul: a is [4, 6] and b is [2, 6, 5], …leading": lambda: matmul(
        quantize(X), sparsify(W.expand(2, 5, 6)).mT
    ),
    "matmul: b has granularity 'row'; quantize b by": lambda: matmul(S, quantize(W.T)),
    "matmul: a has granularity (1, 128), …'tensor', 'row' or (128, 128)": lambda: matmul(
        quantize(W, (1, 128)), S.mT
    ),
    "matmul: a has granularity 'column', …'row'": lambda: matmul(
        quantize(W.expand(2, 5, 6), "column"), S.mT
    ),
    "matmul: bias has the shape [5], but must be [4]": lambda: matmul(quantize(W), S.mT, W[:, 0]),
    "nn.SparseMLP: x is [4, 6] and weight is [6, 5]": lambda: mlp(up=W.T),
    "nn.SparseMLP: up's weight is [5, 6] and down's is [5, 6], …[out_features, 5]": lambda: mlp(
        down=W
    ),
    "nn.SparseMLP: bias has the shape [5], but must be [6]": lambda: mlp(biases=(None, W[:, 0])),
    "nn.GatedMLP: activation is 'tanh'": lambda: octavo.nn.GatedMLP(8, 8, activation="tanh"),
}

ON_TWO_DEVICES = {
    "sparse.sparsify": lambda far: sparsify(X.to(far), scale=S.scale),
    "sparse.Sparse with metadata": lambda far: replace(S, metadata=S.metadata.to(far)),
    "sparse.Sparse with data": lambda far: replace(S, data=S.data.to(far)),
    "matmul with b": lambda far: matmul(sparsify(X.to(far)), B),
    "matmul with a": lambda far: matmul(quantize(W.to(far)), S.mT),
    "matmul with bias": lambda far: matmul(S, B, W[:, 0].to(far)),
    "nn.SparseMLP": lambda far: mlp(down=W.T.to(far)),
}


@each("message", TYPE_ERRORS)
def test_type_errors(message):
    with pytest.raises(TypeError, match=pattern(message)):
        TYPE_ERRORS[message]()


@each("message", VALUE_ERRORS)
def test_value_errors(message):
    with pytest.raises(ValueError, match=pattern(message)):
        VALUE_ERRORS[message]()


@each("far", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@each("name", ON_TWO_DEVICES)
def test_tensors_on_two_devices(name, far):
    message = f"{name.split()[0]}: …{far}…; move them to one device"
    with pytest.raises(ValueError, match=pattern(message)):
        ON_TWO_DEVICES[name](far)


def assert_unusable(sparse, message):
    dense = quantize(torch.ones(5, 64, device=sparse.data.device))
    for use in (
        sparse.dequantize,
        lambda: matmul(sparse, dense.mT),
        lambda: matmul(dense, sparse.mT),
    ):
        with pytest.raises(ValueError, match=pattern(message)):
            use()


@each("view", [one_element_in, every_second_column, slice_of_columns])
@each("part", ["data", "metadata"])
def test_a_part_that_is_misaligned_or_scattered(device, part, view):
    sparse = sparsify(torch.ones(4, 64, device=device))
    assert_unusable(replace(sparse, **{part: view(getattr(sparse, part))}), f"…{part}…contiguous")


def test_metadata_that_shrinks_afterwards(device):
    sparse = sparsify(torch.ones(4, 64, device=device))
    sparse.metadata.resize_(64)
    assert_unusable(sparse, "…metadata…64…needs")


def test_the_mlp_has_no_second_derivative_and_no_function_transforms():
    x = X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match=pattern("nn.SparseMLP: …create_graph=True")):
        torch.autograd.grad(mlp(x)[0].sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=pattern("nn.SparseMLP: …torch.func")):
        torch.func.grad(lambda x: mlp(x)[0].sum())(X)


@pytest.mark.gpu
def test_the_portable_kernels_refuse_sparsity():
    if has_sparsity("cuda"):
        pytest.skip("needs another GPU than Hopper, or OCTAVO_PORTABLE=1")
    with pytest.raises(RuntimeError, match="sparsify: 2:4 sparsity needs a Hopper GPU"):
        sparsify(X.cuda())
    with pytest.raises(RuntimeError, match="2:4 sparsity needs a Hopper GPU"):
        mlp(X.cuda(), W.cuda(), W.T.cuda())
