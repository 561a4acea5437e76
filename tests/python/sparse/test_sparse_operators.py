"""Sparse operands under tracers, torch.compile and CUDA graphs."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import octavo
from checks import assert_registered_well
from octavo.sparse import sparsify
from passes import assert_same_results
from pruning import assert_same_sparse
from samples import each, uneven

operators = torch.ops.octavo


def every_operation(x, weight, bias):
    sparse = sparsify(x, activation="relu2")
    return {
        "data": sparse.data,
        "metadata": sparse.metadata,
        "scale": sparse.scale,
        "values": sparsify(x, keep="value", scale=0.5).mT.dequantize(),
        "product": octavo.matmul(sparse, octavo.quantize(weight).mT, bias),
        "transposed": octavo.matmul(octavo.quantize(x), sparsify(weight).mT, bias),
    }


def arguments(*leading, device="cpu", k=300, n=24):
    return uneven(*leading, k).to(device), uneven(n, k).to(device), torch.randn(n, device=device)


def test_registration():
    x, dense = uneven(2, 17, 160), octavo.quantize(uneven(24, 160)).mT
    assert_registered_well(operators.sparsify, x, "relu2", "value", None)
    sparse = sparsify(x)
    parts = sparse.data, sparse.metadata, sparse.scale, 160
    assert_registered_well(operators.sparse_dequantize, *parts, torch.bfloat16)
    options = "column", False, torch.randn(24), torch.bfloat16, False
    assert_registered_well(operators.sparse_matmul, *parts, dense.data, dense.scale, *options)


def test_meta_and_fake_tensors_get_the_layouts_of_real_ones():
    def layouts(tensors):
        return {
            name: (t.shape, t.stride(), t.dtype) for name, t in every_operation(*tensors).items()
        }

    real = arguments(3, 7)
    expected = layouts(real)
    assert layouts(tensor.to("meta") for tensor in real) == expected
    with FakeTensorMode() as mode:
        assert layouts(map(mode.from_tensor, real)) == expected


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)


def test_a_row_count_that_changes_compiles_once():
    function = compiled(every_operation)
    for turn, rows in enumerate((16, 17, 33, 250)):
        tensors = arguments(rows)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same_results(function(*tensors), every_operation(*tensors))


def test_a_sparse_goes_into_and_comes_out_of_a_compiled_function():
    def there_and_back(sparse, weight):
        return sparsify(octavo.matmul(octavo.quantize(sparse.dequantize()), weight))

    function, weight = compiled(there_and_back), sparsify(uneven(24, 300)).mT
    for turn, rows in enumerate((16, 17, 33, 250)):
        sparse = sparsify(uneven(rows, 300))
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same_sparse(function(sparse, weight), there_and_back(sparse, weight))


@pytest.mark.gpu
@each("rows, k, n", [(17, 300, 24), (4200, 1100, 2056)])
def test_a_graph_replayed_with_new_data(rows, k, n):
    static, fresh = (arguments(rows, device="cuda", k=k, n=n) for _ in range(2))
    expected = every_operation(*fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = every_operation(*static)
    for tensor, source in zip(static, fresh, strict=True):
        tensor.copy_(source)
    for _ in range(2):
        graph.replay()
        assert_same_results(results, expected)
