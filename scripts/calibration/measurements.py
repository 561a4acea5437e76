"""What is measured, and the file that carries it from a GPU to the fit."""

import json
import math
import re
from dataclasses import asdict, astuple, dataclass, field, fields
from typing import Any, ClassVar

from octavo import _core
from octavo._layers.recipe import RECIPES
from octavo._tools.bench.mixtures import Sizes
from octavo._tools.bench.suites import grouped_layer

BF16 = "bf16"
# "backward" runs the kernels of "rowwise", and takes its factors.
METHODS = (BF16, *(recipe for recipe in RECIPES if recipe != "backward"))
EXPERT_METHODS = (BF16, *grouped_layer.RECIPES)


def _recipe_of(method: str) -> _core.Recipe | None:
    return None if method == BF16 else RECIPES[method]


@dataclass(frozen=True)
class Block:
    """Projections of one input to each of `widths`, or a gated MLP with that one hidden width."""

    methods: ClassVar[tuple[str, ...]] = METHODS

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
        recipe = _recipe_of(method)
        sizes = self.tokens, self.features
        if self.gated:
            (hidden,) = self.widths
            return _core.gated_mlp_work(recipe, *sizes, hidden, self.normalized)
        return _core.projections_work(recipe, *sizes, list(self.widths), self.normalized)


@dataclass(frozen=True)
class GroupedLayer:
    methods: ClassVar[tuple[str, ...]] = EXPERT_METHODS

    experts: int
    rows: int
    out_features: int
    in_features: int

    def __str__(self) -> str:
        return ",".join(map(str, astuple(self))) + " grouped"

    def work(self, method: str) -> _core.StepWork:
        sizes = self.rows, self.experts, self.in_features, self.out_features
        return _core.grouped_layer_work(_recipe_of(method), *sizes)


@dataclass(frozen=True)
class Experts:
    """Gated experts, of which each token goes to `top`."""

    methods: ClassVar[tuple[str, ...]] = EXPERT_METHODS

    experts: int
    top: int
    tokens: int
    width: int
    hidden: int
    fused: bool = True

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.experts, self.top, self.tokens, self.width, self.hidden)

    @property
    def core_arguments(self) -> tuple[int, int, int, int, int, bool, bool]:
        return self.tokens, self.experts, self.top, self.width, self.hidden, True, self.fused

    def __str__(self) -> str:
        return ",".join(map(str, self.sizes)) + " composed" * (not self.fused)

    def work(self, method: str) -> _core.StepWork:
        return _core.experts_work(_recipe_of(method), *self.core_arguments)


Subject = Block | GroupedLayer | Experts


def _subject_of(entry: Any) -> Subject:
    if "widths" in entry:
        sizes = entry["tokens"], entry["features"], tuple(entry["widths"])
        return Block(*sizes, entry["normalized"], entry["gated"])
    kind = Experts if "top" in entry else GroupedLayer
    return kind(*(entry[each.name] for each in fields(kind)))


@dataclass(frozen=True)
class Machine:
    """One run of `measure`: of dense layers, or of experts."""

    card: str
    seconds: dict[Subject, dict[str, float]] = field(default_factory=dict)
    """By the wall clock, for each method."""

    @property
    def has_experts(self) -> bool:
        return not all(isinstance(block, Block) for block in self.seconds)

    def to_json(self) -> str:
        """The measurements as JSON, with a line for each block."""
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
            block = _subject_of(entry)
            block.work(BF16)  # The core checks the sizes.
            seconds = {method: entry["seconds"][method] for method in block.methods}
            if not all(0 < value < math.inf for value in seconds.values()):
                raise ValueError(f"the times of {block} are {seconds}, but must be positive")
            machine.seconds[block] = seconds
        if len({block.methods for block in machine.seconds}) > 1:
            raise ValueError("it has both dense layers and experts")
        return machine
