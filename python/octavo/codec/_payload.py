"""What the plain and the padded format share: sizes, checks, and how the core reads a payload."""

import torch
from torch import Tensor

from octavo._checks import check_tensor
from octavo._layout import as_rows

WORD_BYTES = 4
# A float32 multiplier, then an int32 that is a tag in the padded format and zero in the plain one.
TRAILER_BYTES = 2 * WORD_BYTES
PAYLOAD_DTYPES = (torch.uint8,)


def row_bytes(columns: int) -> int:
    """The size of a row in the plain format, and of a bucket in the padded one."""
    return (columns + WORD_BYTES - 1) // WORD_BYTES * WORD_BYTES + TRAILER_BYTES


def check_rows(operation: str, name: str, tensor: Tensor, allowed: tuple[torch.dtype, ...]) -> None:
    check_tensor(operation, name, tensor, allowed)
    if tensor.ndim == 0:
        raise ValueError(
            f"octavo.{operation}: {name} has no dimensions, but must be [..., columns]; "
            "make it one row with .reshape(1)"
        )


def check_integer(operation: str, name: str, number: object) -> None:
    if isinstance(number, bool) or not isinstance(number, int | torch.SymInt):
        raise TypeError(f"octavo.{operation}: {name} is {number!r}, but must be an integer")


def as_aligned_rows(payload: Tensor) -> Tensor:
    """`payload` with dense rows that each start on a word. Copies only if they don't."""
    rows = as_rows(payload)
    *row_strides, column_stride = rows.stride()
    if column_stride == 1 and all(n % WORD_BYTES == 0 for n in (rows.data_ptr(), *row_strides)):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)
