"""Small ragged shapes of `optim.AdamW` for compute-sanitizer, run as test_bounds.py is."""

import torch

from optimizers import assert_as_on_the_cpu, parameter
from samples import FLOAT_DTYPES, each

SHAPES = [(), (0, 8), (131,), (33, 136), (67, 67), (1, 4099), (513, 8), (4097, 1), (7, 5, 129)]
VIEWS = {
    "transposed": lambda draw: draw(136, 40).T,
    "one past aligned": lambda draw: draw(40 * 136 + 1)[1:].view(40, 136),
    "some columns": lambda draw: draw(40, 160)[:, 8:144],
    "every other element": lambda draw: draw(80, 272)[::2, ::2],
    "a long vector's every other element": lambda draw: draw(2**17 + 1)[::2],
    "small and transposed": lambda draw: draw(9, 7).T,
    "channels last": lambda draw: draw(32, 3, 3, 24).permute(0, 3, 1, 2),
    "a transposed stack": lambda draw: draw(3, 128, 20).mT,
}


@each("dtype", FLOAT_DTYPES)
def test_ragged_shapes(device, dtype):
    assert_as_on_the_cpu([parameter(*shape, dtype=dtype, device=device) for shape in SHAPES])


@each("name", VIEWS)
def test_a_view_steps_as_its_copy_and_nothing_around_it_changes(device, name):
    bases = []

    def draw(*shape):
        bases.append(parameter(*shape, device=device).detach())
        return bases[0]

    view = VIEWS[name](draw)
    before, own = bases[0].clone(), view.clone()
    assert_as_on_the_cpu([torch.nn.Parameter(view)])
    view.copy_(own)
    assert torch.equal(bases[0], before)
