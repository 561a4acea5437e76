"""What is measured, and the file that carries it from a GPU to the fit."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from octavo import _core
from octavo._recipe import RECIPES

BF16 = "bf16"
METHODS = (BF16, *RECIPES)


@dataclass(frozen=True)
class Block:
    """Projections of one input to each of `widths`, or a gated MLP with that one hidden width."""

    tokens: int
    features: int
    widths: tuple[int, ...]
    normalized: bool = False
    gated: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tokens, self.features, *self.widths

    @property
    def is_plain_layer(self) -> bool:
        return len(self.widths) == 1 and not self.normalized and not self.gated

    def __str__(self) -> str:
        return ",".join(map(str, self.shape)) + " norm" * self.normalized + " MLP" * self.gated

    def work(self, method: str) -> _core.StepWork:
        recipe = None if method == BF16 else RECIPES[method]
        sizes = self.tokens, self.features
        if self.gated:
            (hidden,) = self.widths
            return _core.gated_mlp_work(recipe, *sizes, hidden, self.normalized)
        return _core.projections_work(recipe, *sizes, list(self.widths), self.normalized)


@dataclass(frozen=True)
class Machine:
    card: str
    seconds: dict[Block, dict[str, float]] = field(default_factory=dict)
    """By the wall clock, for each method."""

    def to_json(self) -> str:
        """With a line for each block."""
        lines = ",\n".join(
            json.dumps({**asdict(block), "seconds": seconds})
            for block, seconds in self.seconds.items()
        )
        return f'{{"card": {json.dumps(self.card)}, "blocks": [\n{lines}\n]}}\n'

    @staticmethod
    def from_json(document: Any) -> "Machine":
        machine = Machine(document["card"])
        # The name goes into C++ source.
        if not re.fullmatch(r"[\w ()./+-]{1,80}", machine.card, re.ASCII):
            raise ValueError(f"the card is {machine.card[:80]!r}, which is no GPU's name")
        for entry in document["blocks"]:
            sizes = entry["tokens"], entry["features"], tuple(entry["widths"])
            block = Block(*sizes, entry["normalized"], entry["gated"])
            block.work(BF16)  # The core checks the sizes.
            seconds = {method: entry["seconds"][method] for method in METHODS}
            if not all(0 < value < math.inf for value in seconds.values()):
                raise ValueError(f"the times of {block} are {seconds}, but must be positive")
            machine.seconds[block] = seconds
        return machine
