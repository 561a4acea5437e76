"""The plain format behind TorchRec's `QuantizedCommCodec` interface, without importing TorchRec."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from octavo._bridge.checks import FLOAT_DTYPES, check_tensor
from octavo.codec import _rows
from octavo.codec._rows import PAYLOAD_DTYPES, check_integer, row_bytes

_PADDING_SWITCH = "TORCHREC_ENABLE_FP8_ROWWISE_PADDING"


@dataclass
class _Context:
    """The state of one collective. TorchRec reads both fields."""

    row_dim: int
    padded_dim_sum_per_rank: list[int] | None = None


class _Fp8Precision:
    """Equals FBGEMM's `SparseType.FP8`, by which TorchRec knows that it may pad a split to rows."""

    def __eq__(self, other: object) -> bool:
        return getattr(other, "value", None) == "fp8"

    def __hash__(self) -> int:
        return hash("FP8")  # an enum's member hashes as its name


def _checked_context(method: str, ctx: _Context | None) -> _Context:
    if ctx is None:
        raise ValueError(
            f"octavo.codec.CommCodec.{method}: ctx is None, but must come from create_context(). "
            "TorchRec passes none in reduce-scatter, all-gather and all-to-all-v, which add "
            "encoded values or assume that their length is unchanged, so a row format can't serve "
            "them; give those collectives an fp16 or bf16 codec"
        )
    return ctx


def _check_gradient_is_kept(x: Tensor) -> None:
    """TorchRec's synchronous collectives expect autograd to pass through the encoded tensor."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return
    collectives = sys.modules.get("torchrec.distributed.comm_ops")
    if collectives is not None and collectives.get_use_sync_collectives():
        raise ValueError(
            "octavo.codec.CommCodec.encode: input_tensor requires a gradient, but TorchRec's "
            "synchronous collectives can't carry one through bytes; train with "
            "set_use_sync_collectives(False), or infer under torch.no_grad()"
        )


@dataclass(frozen=True)
class CommCodec:
    """A codec for TorchRec's pooled and sequence all-to-all.

    It cuts a flat buffer into rows, so every split must hold whole rows.

    Args:
        row_dim: How many values share a multiplier. One that divides every embedding's width
            suits any batch size.
        backward: Takes the format for gradients, which has more range and less precision.
    """

    row_dim: int = 32
    backward: bool = False

    quantized_dtype: ClassVar[torch.dtype] = torch.uint8
    _comm_precision: ClassVar[_Fp8Precision] = _Fp8Precision()

    def __post_init__(self) -> None:
        check_integer("codec.CommCodec", "row_dim", self.row_dim)
        if self.row_dim <= 0:
            raise ValueError(
                f"octavo.codec.CommCodec: row_dim is {self.row_dim}, but must be positive"
            )

    def create_context(self) -> _Context:
        """A context for one collective, to pass to the other methods."""
        return _Context(self.row_dim)

    def encode(self, input_tensor: Tensor, ctx: _Context | None = None) -> Tensor:
        """The flat uint8 tensor to send."""
        ctx = _checked_context("encode", ctx)
        check_tensor("codec.CommCodec.encode", "input_tensor", input_tensor, FLOAT_DTYPES)
        _check_gradient_is_kept(input_tensor)
        x = input_tensor
        # Some releases of TorchRec add the padding themselves, and others leave it to the codec.
        if ctx.padded_dim_sum_per_rank is not None and (padding := self._padding(x.shape[-1])):
            x = torch.nn.functional.pad(x, (0, padding))
        rows = self._count_rows("encode", "input_tensor", x.numel())
        return _rows.encode(x.reshape(rows, self.row_dim), backward=self.backward).flatten()

    def decode(self, input_grad: Tensor, ctx: _Context | None = None) -> Tensor:
        """The flat float32 values of what was received."""
        _checked_context("decode", ctx)
        check_tensor("codec.CommCodec.decode", "input_grad", input_grad, PAYLOAD_DTYPES)
        size, width = input_grad.numel(), row_bytes(self.row_dim)
        if size % width != 0:
            raise ValueError(
                f"octavo.codec.CommCodec.decode: input_grad has {size} bytes, but row_dim "
                f"{self.row_dim} needs a multiple of {width}; size each split with "
                "calc_quantized_size"
            )
        values = _rows.decode(input_grad.reshape(size // width, width), backward=self.backward)
        return values[:, : self.row_dim].contiguous().flatten()

    def calc_quantized_size(self, input_len: int, ctx: _Context | None = None) -> int:
        """How many bytes a split of `input_len` values takes."""
        rows = self._count_rows("calc_quantized_size", "a split", input_len)
        return rows * row_bytes(self.row_dim)

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: Sequence[int], my_rank: int, qcomm_ctx: _Context
    ) -> tuple[int, int]:
        """The width that this rank sends, and how much of it is padding.

        There is none unless TorchRec's switch, TORCHREC_ENABLE_FP8_ROWWISE_PADDING, is 1.
        """
        if input_tensor.ndim == 1 or not int(os.environ.get(_PADDING_SWITCH, "0")):
            return input_tensor.shape[-1], 0
        widths = [width + self._padding(width) for width in dim_per_rank]
        qcomm_ctx.padded_dim_sum_per_rank = widths
        return widths[my_rank], widths[my_rank] - dim_per_rank[my_rank]

    def _padding(self, width: int) -> int:
        return -width % self.row_dim

    def _count_rows(self, method: str, name: str, values: int) -> int:
        if values % self.row_dim != 0:
            raise ValueError(
                f"octavo.codec.CommCodec.{method}: {name} has {values} values, but must hold whole "
                f"rows of {self.row_dim}; choose a row_dim that divides every embedding's width"
            )
        return values // self.row_dim
