"""What a comparison trains, and what follows from that."""

import math
from dataclasses import dataclass

VOCABULARY = 256
MLPS = ("swiglu", "relu2", "sparse")
"""The last is "relu2" too, and is pruned to 2:4 in the FP8 run."""
OPTIMIZERS = ("torch", "octavo")
"""Whose AdamW the FP8 run has. With Octavo's, its weights are bf16."""

# The learning rate and the initial weights are stated for this width, and scaled to any other.
_BASE_WIDTH = 512
_BASE_LEARNING_RATE = 1e-3
_BASE_WEIGHT_STD = 0.02

_MAX_LEARNING_RATE = 8e-3
_WARM_UP_SHARE = 0.1
_FINAL_RATE_SHARE = 0.1
_STEPS_FOR_ONE_DENSE = 5


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: int
    layers: int
    steps: int
    batch: int
    context: int
    max_validation_tokens: int
    experts: int | None = None
    mlp: str = "swiglu"
    given_dense_steps: int | None = None
    seed: int = 0
    recipe: str = "rowwise"
    optimizer: str = "torch"
    graph: bool = False
    """Both runs are compiled, and FP8 is delayed scaling that the rewriter finds, not a recipe."""
    ranks: int | None = None
    """Under torchrun, the processes among which FSDP2 shards the model, and that divide a batch."""

    @property
    def head_width(self) -> int:
        return 128 if self.width >= 2048 else 64 if self.width >= 256 else 32

    @property
    def attention_width(self) -> int:
        """The width rounded up to whole heads, so that fused attention serves any width."""
        return self.width + -self.width % self.head_width

    @property
    def is_gated(self) -> bool:
        return self.mlp == "swiglu"

    @property
    def hidden_width(self) -> int:
        return self.width * 7 // 2 if self.is_gated else self.width * 4

    @property
    def dense_steps(self) -> int | None:
        """The number of steps before the MLPs turn sparse, if they do."""
        if self.mlp != "sparse":
            return None
        given = self.given_dense_steps
        return self.steps // _STEPS_FOR_ONE_DENSE if given is None else given

    @property
    def experts_per_token(self) -> int:
        return min(2, self.experts or 1)

    @property
    def expert_width(self) -> int:
        """A token's experts together are as wide as the MLP that they replace."""
        return self.hidden_width // self.experts_per_token

    @property
    def parameters(self) -> int:
        mlp = (3 if self.is_gated else 2) * self.hidden_width
        if self.experts:
            mlp = self.experts * (3 * self.expert_width + 1)
        layer = 4 * self.attention_width + mlp + 2
        return self.width * (self.layers * layer + 2 * VOCABULARY + 1)

    @property
    def step_tokens(self) -> int:
        return self.batch * self.context

    @property
    def rank_batch(self) -> int:
        """The most sequences that one process takes in a step."""
        return -(-self.batch // (self.ranks or 1))

    @property
    def weight_std(self) -> float:
        """Gives a layer's output the same size at every width."""
        return _BASE_WEIGHT_STD * math.sqrt(_BASE_WIDTH / self.width)

    @property
    def peak_learning_rate(self) -> float:
        """Adam moves each weight by about this much, and so an output by this times the width."""
        return min(_BASE_LEARNING_RATE * _BASE_WIDTH / self.width, _MAX_LEARNING_RATE)

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine decay. Steps count from 1."""
        warm_up = math.ceil(_WARM_UP_SHARE * self.steps)
        if step <= warm_up:
            return self.peak_learning_rate * step / warm_up
        cosine = (1 + math.cos(math.pi * (step - warm_up) / (self.steps - warm_up))) / 2
        return self.peak_learning_rate * (_FINAL_RATE_SHARE + (1 - _FINAL_RATE_SHARE) * cosine)


DEFAULTS = {
    "cuda": Settings(
        width=4096, layers=4, steps=200, batch=32, context=512, max_validation_tokens=2**18
    ),
    # Without bf16 instructions, PyTorch multiplies bf16 at a few GFLOP/s a core.
    "cpu": Settings(
        width=64, layers=2, steps=100, batch=6, context=64, max_validation_tokens=2**13
    ),
}
