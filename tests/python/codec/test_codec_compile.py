"""The codec under PyTorch's tracers."""

import pytest
import torch

from checks import assert_same_bits
from octavo import codec
from samples import each, uneven


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def every_output(x):
    plain, padded = codec.encode(x, backward=True), codec.encode_padded(x, 8)
    values = codec.decode(plain, backward=True, dtype=torch.bfloat16)
    return plain, padded, values, codec.decode_padded(padded, 8, columns=x.shape[-1])


def assert_same_outputs(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same_bits(one, other)


def test_shapes_that_change_compile_once():
    function = compiled(every_output, dynamic=True)
    first, *others = (uneven(*shape) for shape in [(5, 19), (33, 40), (21, 131)])
    assert_same_outputs(function(first), every_output(first))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in others:
            assert_same_outputs(function(x), every_output(x))


def test_a_width_from_the_tags_compiles():
    payload = codec.encode_padded(uneven(3, 21), 8)
    assert_same_bits(compiled(codec.decode_padded)(payload, 8), codec.decode_padded(payload, 8))


def test_a_comm_codec_compiles():
    comm = codec.CommCodec(8)

    def round_trip(x):
        ctx = comm.create_context()
        return comm.decode(comm.encode(x, ctx), ctx)

    x = uneven(3, 16)
    assert_same_bits(compiled(round_trip)(x), round_trip(x))


@each("shape", [(19,), (0, 19), (3, 0), (2, 3, 19)])
def test_meta_tensors_get_the_layouts_of_real_ones(shape):
    def layouts(device):
        outputs = every_output(torch.ones(shape, device=device))
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in outputs]

    assert layouts("meta") == layouts("cpu")


def test_the_operators_are_registered_well():
    x = uneven(2, 3, 19)
    operators = torch.ops.octavo
    plain, padded = codec.encode(x), codec.encode_padded(x, 8)
    torch.library.opcheck(operators.encode, (x, False))
    torch.library.opcheck(operators.decode, (plain, False, torch.float16))
    torch.library.opcheck(operators.encode_padded, (x, False, 8))
    torch.library.opcheck(operators.decode_padded, (padded, False, 8, 19, torch.float16))
