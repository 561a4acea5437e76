"""Choosing layers takes time in proportion to their count."""

import time
from functools import partial

import torch

import octavo
from samples import each

LAYERS = {
    "linear": partial(torch.nn.Linear, 8, 8, device="meta"),
    "experts": partial(octavo.nn.GatedExperts, 1, 8, 8, device="meta"),
}
CALLS = {
    "convert": partial(octavo.convert, force=True),
    "advise": octavo.advise,
    "freeze": partial(octavo.freeze, filter=lambda _, name: name == "0"),
}


@each("call", CALLS)
@each("kind", LAYERS)
def test_twenty_times_the_layers_take_far_less_than_400_times_as_long(kind, call):
    def seconds(count):
        model = torch.nn.ModuleList(LAYERS[kind]() for _ in range(count))
        start = time.process_time()
        CALLS[call](model)
        return time.process_time() - start

    # A second try spares a run that a pass of the garbage collector fell into.
    limit = 80 * seconds(50)
    assert seconds(1000) < limit or seconds(1000) < limit
