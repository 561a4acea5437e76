"""The codec's errors name the operation, the argument, what came and what was wanted."""

import re

import pytest
import torch

from octavo.codec import CommCodec, decode, decode_padded, encode, encode_padded

X = torch.ones(3, 10)
PAYLOAD = torch.zeros(3, 36, dtype=torch.uint8)
CODEC = CommCodec(4)
CTX = CODEC.create_context()
NO_CONTEXT = "ctx is None, …create_context…reduce-scatter…fp16 or bf16"

# In a message, … stands for any text.
TYPE_ERRORS = {
    "encode: x is a list, but must be a tensor": lambda: encode([1.0]),
    "encode: x is torch.float64, but must be torch.float32, …": lambda: encode(X.double()),
    "encode: x is sparse or nested": lambda: encode(X.to_sparse()),
    "decode: payload is a bytes, but must be a tensor": lambda: decode(bytes(12)),
    "decode: payload is torch.int8, but must be torch.uint8": lambda: decode(PAYLOAD.char()),
    "decode: dtype is torch.int32, …": lambda: decode(PAYLOAD, dtype=torch.int32),
    "encode_padded: x is torch.uint8, …": lambda: encode_padded(PAYLOAD, 4),
    "encode_padded: row_dim is 4.0, but must be an integer": lambda: encode_padded(X, 4.0),
    "decode_padded: payload is torch.float32, …torch.uint8": lambda: decode_padded(X, 4),
    "decode_padded: dtype is None, …": lambda: decode_padded(PAYLOAD, 4, dtype=None),
    "decode_padded: columns is '1', …integer": lambda: decode_padded(PAYLOAD, 4, columns="1"),
    "CommCodec: row_dim is True, but must be an integer": lambda: CommCodec(True),
    "CommCodec.encode: input_tensor is torch.int64, …": lambda: CODEC.encode(X.long(), CTX),
    "CommCodec.decode: input_grad is torch.float32, …uint8": lambda: CODEC.decode(X, CTX),
}

VALUE_ERRORS = {
    "encode: x has no dimensions, ….reshape(1)": lambda: encode(X[0, 0]),
    "decode: payload has no dimensions": lambda: decode(PAYLOAD[0, 0]),
    "decode: payload has rows of 35 bytes, …multiple of 4": lambda: decode(PAYLOAD[:, 1:]),
    "decode: payload has rows of 4 bytes, …at least 8": lambda: decode(PAYLOAD[:, :4]),
    "encode_padded: row_dim is 6, …positive multiple of 4": lambda: encode_padded(X, 6),
    "encode_padded: row_dim is 0, …positive multiple of 4": lambda: encode_padded(X, 0),
    "decode_padded: row_dim is -4, …positive multiple of 4": lambda: decode_padded(PAYLOAD, -4),
    "decode_padded: payload has rows of 36 …multiple of 16": lambda: decode_padded(PAYLOAD, 8),
    "decode_padded: columns is 13, …0 to 12": lambda: decode_padded(PAYLOAD, 4, columns=13),
    "decode_padded: columns is -1, …None reads": lambda: decode_padded(PAYLOAD, 4, columns=-1),
    "decode_padded: payload is on the meta …columns": lambda: decode_padded(PAYLOAD.to("meta"), 4),
    "CommCodec: row_dim is -1, but must be positive": lambda: CommCodec(-1),
    f"CommCodec.encode: {NO_CONTEXT}": lambda: CODEC.encode(X),
    f"CommCodec.decode: {NO_CONTEXT}": lambda: CODEC.decode(PAYLOAD),
    "CommCodec.encode: input_tensor has 30 values, …rows of 4": lambda: CODEC.encode(X, CTX),
    "CommCodec.decode: input_grad has 35 …of 12": lambda: CODEC.decode(PAYLOAD[0, 1:], CTX),
    "CommCodec.calc_quantized_size: a split has 6 …": lambda: CODEC.calc_quantized_size(6, CTX),
}


@pytest.mark.parametrize("message", [*TYPE_ERRORS, *VALUE_ERRORS])
def test_message(message):
    kind = TypeError if message in TYPE_ERRORS else ValueError
    pattern = ".*".join(map(re.escape, f"octavo.codec.{message}".split("…")))
    with pytest.raises(kind, match=f"^{pattern}"):
        (TYPE_ERRORS | VALUE_ERRORS)[message]()


def test_tags_that_prove_another_row_dim(device):
    payload = encode_padded(torch.ones(1, 64, device=device), 32)
    with pytest.raises(ValueError, match="row_dim is 12; it is damaged, or was encoded with"):
        decode_padded(payload, 12)


@pytest.mark.parametrize("row_dim", [2**31, 2**70])
def test_a_row_dim_past_the_limit_is_refused_before_any_allocation(row_dim):
    with pytest.raises(ValueError, match=re.escape("multiple of 4 below 2^31")):
        encode_padded(X, row_dim)
