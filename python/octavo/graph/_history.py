"""Reading and recording a history of amax.

Both are operators so that a compiled graph, which a checkpoint may run twice, decides as it runs
whether it is being recomputed. Neither touches the tensor that is scaled.
"""

import torch
from torch import Tensor

from octavo._operator import operator
from octavo.graph._calls import Calls, is_in_backward


@operator(
    "amax_history_peak(Tensor history, Tensor token, bool is_grad_enabled) -> Tensor",
    lambda history, *_: history.new_empty(()),
    one_device=False,
)
def read_peak(history: Tensor, token: Tensor, is_grad_enabled: bool) -> Tensor:
    """The largest entry, or in a recomputation what that was at the first run."""
    calls = Calls.of(token)
    if is_in_backward():
        recalled = calls.recall()
        return history.max() if recalled is None else recalled
    peak = history.max()
    calls.keep(peak, is_grad_enabled)
    return peak


# PyTorch 2.16 takes a checkpoint within another for one, which defeats DelayedScaling's way to
# have a compiler save the peak. But it never repeats an operator that has an effect.
if not torch.__version__.startswith("2.11."):
    torch.library._register_effectful_op(
        "octavo::amax_history_peak", torch._library.effects.EffectType.ORDERED
    )


@operator(
    "amax_history_record(Tensor(a!) history, Tensor token, Tensor amax, bool of_gradient) -> ()",
    lambda *_: None,
    one_device=False,
)
def record(history: Tensor, token: Tensor, amax: Tensor, of_gradient: bool) -> None:
    """Puts `amax` first and drops the last entry, unless it is 0 or the call is a recomputation."""
    if is_in_backward() and not of_gradient:
        return
    history.copy_(torch.where(amax > 0, torch.cat([amax.view(1), history[:-1]]), history))
    Calls.of(token).note_record(amax)
