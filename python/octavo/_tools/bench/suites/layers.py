"""Four decoder layers of published models, both passes: eager Octavo beside compiled peers."""

from collections.abc import Iterator
from functools import partial

import torch

from octavo._tools.bench import llama
from octavo._tools.bench.architectures import Architecture
from octavo._tools.bench.precisions import to_bf16, to_octavo_as_users_would, to_torchao
from octavo._tools.bench.results import FASTEST
from octavo._tools.bench.suite import Case, Series, Shape, Suite
from octavo._tools.bench.suites.model import Task, compiled_contender, eager_contender
from octavo._tools.bench.timers import WallClock

LAYERS = 4
# The worst gradient has about 32 dB in bf16, and 12 in FP8.
_BF16_FLOOR_DB = 25
_FP8_FLOOR_DB = 8

# Each with its batch, length, width and MLP. Gemma's first five layers have sliding attention.
MODELS: dict[str, tuple[Architecture, Shape]] = {
    "llama-3-8b": (Architecture("Llama", 32, 8, 128), (1, 8192, 4096, 14336)),
    "qwen3-4b": (Architecture("Qwen3", 32, 8, 128), (2, 2048, 2560, 9728)),
    "phi-4-mini": (
        Architecture("Phi3", 24, 8, 128, settings={"partial_rotary_factor": 0.75}),
        (2, 2048, 3072, 8192),
    ),
    "gemma-3-1b": (
        Architecture("Gemma3", 4, 1, 256, 512, norm_weight_offset=1, config_class="TextConfig"),
        (4, 2048, 1152, 6912),
    ),
    "qwen3-0.6b": (Architecture("Qwen3", 16, 8, 128), (4, 2048, 1024, 3072)),
}


def _cases(architecture: Architecture, shape: Shape, device: torch.device) -> Iterator[Case]:
    batch, length, _, _ = shape
    task = partial(Task, shape, device, architecture=architecture, layers=LAYERS)
    ours = task(partial(to_octavo_as_users_would, batch * length, device), _FP8_FLOOR_DB)
    bf16 = task(to_bf16, _BF16_FLOOR_DB)
    contenders = [eager_contender("octavo", ours), eager_contender("bf16", bf16)]
    if device.type == "cuda":
        torchao = task(partial(to_torchao, "tensorwise"), _FP8_FLOOR_DB)
        contenders += [
            compiled_contender("bf16", bf16),
            compiled_contender("torchao tensorwise", torchao),
        ]
    yield Case(shape, llama.operations(shape, LAYERS, architecture), contenders)


_PEERS = ("bf16 eager", "bf16 compiled", "torchao tensorwise compiled", f"{FASTEST} compiled")
_SERIES = [
    Series(
        axes=("batch", "length", "width", "hidden"),
        gpu_shapes=[shape],
        cpu_shapes=[(1, 16, 64, 64)],
        cases=partial(_cases, architecture),
        gpu_timer=WallClock,
        comparisons=[("octavo eager", peer) for peer in _PEERS],
        has_one_table=True,
        name=name,
        needs="transformers",
    )
    for name, (architecture, shape) in MODELS.items()
]
SUITE = Suite("layers", _SERIES, compilations_per_worker=1)
