"""Layers with a weight for each expert, and the routing of tokens to them."""

from octavo._layers.moe.block import can_fuse_experts, gated_experts
from octavo._layers.moe.checks import MAX_EXPERTS, check_recipe
from octavo._layers.moe.grouped import apply_grouped, check_grouped, experts_of_rows, grouped_linear
from octavo._layers.moe.routing import routed

__all__ = [
    "MAX_EXPERTS",
    "apply_grouped",
    "can_fuse_experts",
    "check_grouped",
    "check_recipe",
    "experts_of_rows",
    "gated_experts",
    "grouped_linear",
    "routed",
]
