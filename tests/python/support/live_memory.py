"""The peak memory of a forward and a backward pass, from the events of the CPU's allocator."""

import itertools

import torch


def peak_of_passes(model, ids, autocast=False):
    """The bytes beyond the weights, with the core's workspace."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        with torch.autocast("cpu", torch.bfloat16, autocast):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        model.zero_grad()
    events = (each for each in profile.kineto_results.events() if each.name() == "[memory]")
    in_order = sorted(events, key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in in_order))
