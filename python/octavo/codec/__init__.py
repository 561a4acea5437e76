"""Tensors as bytes for the wire, in FBGEMM's FP8 row format."""

from octavo.codec._comm import CommCodec
from octavo.codec._padded import decode_padded, encode_padded
from octavo.codec._rows import decode, encode

__all__ = ["CommCodec", "decode", "decode_padded", "encode", "encode_padded"]
