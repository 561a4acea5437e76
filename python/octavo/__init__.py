"""FP8 training and inference on NVIDIA Hopper GPUs."""

from octavo import _torch_version  # noqa: F401

# isort: split
from octavo import codec, distributed, graph, nn, sparse
from octavo._advise import advise
from octavo._checkpoint.load import load
from octavo._checkpoint.save import save
from octavo._convert import convert, revert
from octavo._convert.dispatched import register_experts
from octavo._convert.freezing import freeze
from octavo._experts import grouped_linear
from octavo._linear import linear
from octavo._matmul import matmul
from octavo._quantize import quantize
from octavo._quantized import Quantized

__version__ = "0.1.0"
__all__ = [
    "Quantized",
    "advise",
    "codec",
    "convert",
    "distributed",
    "freeze",
    "graph",
    "grouped_linear",
    "linear",
    "load",
    "matmul",
    "nn",
    "quantize",
    "register_experts",
    "revert",
    "save",
    "sparse",
]
