"""Small ragged shapes of `rotate_heads` for compute-sanitizer, run as test_bounds.py is."""

import torch

from rotary import BF16, FORMS, assert_matches_plain, draw, moved
from samples import each


@each("dtype", [BF16, torch.float32])
@each("name", FORMS)
def test_each_form(device, name, dtype):
    assert_matches_plain(FORMS[name], moved(draw(FORMS[name], 1, 3, dtype), device))


@each("name", ["layer norm over all", "more than a warp"])
def test_barriers_in_runs_of_several_tokens(device, name):
    assert_matches_plain(FORMS[name], moved(draw(FORMS[name], 2, 201), device))
