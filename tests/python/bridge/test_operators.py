"""The registered operators tell PyTorch's tracers the truth about their outputs."""

import math

import torch
from torch._subclasses import FakeTensorMode

import octavo
from blocks import BLOCKS, both_passes
from checks import assert_registered_well
from emulation import E4M3
from octavo._ops.dense_product import Arguments
from passes import Inputs, OperatorLog, run
from samples import RECIPES, each, uneven

operators = torch.ops.octavo


@each("granularity", ["tensor", "row", "column", "row_tile", "column_tile", "block"])
def test_quantize(granularity):
    x = uneven(2, 131, 141)
    assert_registered_well(operators.quantize, x, granularity, E4M3, False, None, math.inf)


def test_dequantize():
    a = octavo.quantize(uneven(17, 141), (1, 128))
    assert_registered_well(operators.dequantize, a.data, a.scale, "row_tile", torch.bfloat16)


def test_matmul():
    a, b = octavo.quantize(uneven(2, 17, 141)), octavo.quantize(uneven(24, 141)).mT
    scales = a.scale, "row", b.scale, "column"
    plain = Arguments(a.data, b.data, torch.bfloat16, *scales, torch.randn(24))
    fused = plain._replace(residual=uneven(2, 17, 24), activation="gelu", finds_amax=True)
    assert_registered_well(operators.matmul, *plain)
    assert_registered_well(operators.matmul, *fused)
    fp8 = fused._replace(out_dtype=E4M3, out_scale=torch.tensor(0.5))
    assert_registered_well(operators.matmul, *fp8)


def test_align_rows():
    assert_registered_well(operators.align_rows, torch.randn(2, 17, 141).to(E4M3).mT)


def calls_of(function, *arguments):
    """Each call of one of Octavo's operators, with its arguments."""
    with OperatorLog() as log:
        function(*arguments)
    return [(op, given) for op, given in log.calls if op.namespace == "octavo"]


@each("recipe", RECIPES)
def test_both_passes_of_each_block(recipe):
    calls = calls_of(run, Inputs.normal((3, 47), 48, 131), recipe)
    for block in BLOCKS:
        calls += calls_of(both_passes, block.fused, block.tensors((3, 7), 48), recipe)
    assert len(calls) == 6
    for operator, arguments in calls:
        detached = [each.detach() if torch.is_tensor(each) else each for each in arguments]
        # What a block saves has gaps.
        is_backward = operator.name().endswith("_backward")
        assert_registered_well(operator, *detached, writes_every_element=is_backward)


def layouts(tensors):
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def every_output(inputs):
    a, b = octavo.quantize(inputs.x, (1, 128)), octavo.quantize(inputs.weight)
    return [*run(inputs), a.data, a.scale, a.dequantize(), octavo.matmul(a, b.mT)]


def test_meta_tensors_get_the_layouts_of_real_ones():
    inputs = Inputs.normal((3, 7), 141, 24)
    assert layouts(every_output(inputs.to("meta"))) == layouts(every_output(inputs))


def test_fake_tensors_get_the_layouts_of_real_ones():
    inputs = Inputs.normal((3, 7), 141, 24)
    with FakeTensorMode() as mode:
        outputs = every_output(Inputs(*map(mode.from_tensor, inputs)))
    assert layouts(outputs) == layouts(every_output(inputs))
