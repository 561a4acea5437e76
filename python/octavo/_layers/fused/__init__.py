"""Several layers, and the norms, gates and sums around them, in one call of the core a pass."""

from octavo._layers.fused.adapter import Adapted, can_fuse_adapter, draw_seed
from octavo._layers.fused.feed_forward import mlp, squared_relu_mlp
from octavo._layers.fused.gate import ACTIVATIONS, activate, can_fuse_gate, check_activation
from octavo._layers.fused.normalization import normalize
from octavo._layers.fused.operands import Norm, Residual, can_fuse_norm, can_fuse_rows
from octavo._layers.fused.projections import MAX_LAYERS, project

__all__ = [
    "ACTIVATIONS",
    "MAX_LAYERS",
    "Adapted",
    "Norm",
    "Residual",
    "activate",
    "can_fuse_adapter",
    "can_fuse_gate",
    "can_fuse_norm",
    "can_fuse_rows",
    "check_activation",
    "draw_seed",
    "mlp",
    "normalize",
    "project",
    "squared_relu_mlp",
]
