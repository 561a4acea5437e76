"""Layers with a weight for each expert, and the routing of tokens to them."""

from octavo._experts.block import can_fuse_experts, gated_experts
from octavo._experts.checks import MOST_EXPERTS, check_recipe
from octavo._experts.grouped import check_grouped, grouped_linear
from octavo._experts.routing import routed

__all__ = [
    "MOST_EXPERTS",
    "can_fuse_experts",
    "check_grouped",
    "check_recipe",
    "gated_experts",
    "grouped_linear",
    "routed",
]
