"""How the fused operators' arguments and results are laid out.

Autograd takes no list with a gap in it, so they are flat, with None for whatever is absent.
Projections and the gated MLP share them: an activation makes the third layer the MLP's `down`.
Under "relu2", which isn't gated, the second is absent.
"""

from typing import NamedTuple

MOST_LAYERS = 3

# The differentiable inputs. Their gradients, and the dtypes of those, come in the same order.
X, NORM_WEIGHT, WEIGHTS, BIASES = 0, 1, slice(2, 5), slice(5, 8)
INPUT_COUNT = 8
# The forward pass's settings follow, then the output's dtype, `saves_input`, and the scales of
# weights that are frozen: all or none.
SETTINGS, DTYPE, SAVES_INPUT, FROZEN_SCALES = slice(8, 13), 13, 14, slice(15, 18)


class Settings(NamedTuple):
    recipe: str
    activation: str | None
    epsilon: float
    weight_offset: float
    amax_limit: float | None = None


SETTINGS_SCHEMA = (
    "str recipe, str? activation, float epsilon, float weight_offset, float? amax_limit"
)


def for_each_layer(declaration: str) -> str:
    return ", ".join(f"{declaration}_{layer}" for layer in range(MOST_LAYERS))
