"""CommCodec by itself, and in an all-to-all between processes."""

import enum
import pickle

import torch
import torch.distributed as dist

import wire_reference as reference
from checks import assert_same_bits
from octavo.codec import CommCodec
from ranks import RANKS, on_each_rank
from samples import each, uneven

PADDING_SWITCH = "TORCHREC_ENABLE_FP8_ROWWISE_PADDING"


@each("backward", [False, True])
@each("row_dim", [1, 10, 32])
@each("rows", [0, 1, 24])
def test_a_flat_buffer_travels_as_rows(device, rows, row_dim, backward):
    codec, x = CommCodec(row_dim, backward), uneven(rows, row_dim)
    expected = reference.encode(x, backward)
    payload = codec.encode(x.flatten().to(device), codec.create_context())
    assert_same_bits(payload, expected.flatten())
    assert payload.dtype == codec.quantized_dtype
    assert len(payload) == codec.calc_quantized_size(x.numel(), codec.create_context())
    values = codec.decode(payload, codec.create_context())
    assert_same_bits(values, reference.decode(expected, backward)[:, :row_dim].flatten())
    assert values.is_contiguous()


def test_what_torchrec_reads_beyond_its_protocol():
    precision = enum.Enum("SparseType", {"FP8": "fp8", "FP16": "fp16"})
    codec = CommCodec()
    ctx = codec.create_context()
    assert (ctx.row_dim, ctx.padded_dim_sum_per_rank) == (32, None)
    assert codec._comm_precision == precision.FP8
    assert codec._comm_precision != precision.FP16


def test_it_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(CommCodec(8, True))) == CommCodec(row_dim=8, backward=True)


def test_nothing_is_padded_by_default(monkeypatch):
    monkeypatch.delenv(PADDING_SWITCH, raising=False)
    codec = CommCodec(8)
    ctx = codec.create_context()
    assert codec.padded_size(torch.ones(4, 10), [16, 10], 1, ctx) == (10, 0)
    assert codec.padded_size(torch.ones(40), [16, 10], 1, ctx) == (40, 0)
    assert ctx.padded_dim_sum_per_rank is None


def test_torchrecs_switch_pads_each_ranks_width(monkeypatch):
    monkeypatch.setenv(PADDING_SWITCH, "1")
    codec, x = CommCodec(8), uneven(3, 10)
    ctx = codec.create_context()
    assert codec.padded_size(x, [24, 10], 1, ctx) == (16, 6)
    assert ctx.padded_dim_sum_per_rank == [24, 16]
    padded = torch.nn.functional.pad(x, (0, 6))
    expected = reference.encode(padded.view(-1, 8)).flatten()
    assert_same_bits(codec.encode(x, ctx), expected)
    assert_same_bits(codec.encode(padded, ctx), expected)


def exchange_uneven_splits(rank):
    # By sender, then by receiver. One sender has more than 20 rows, and one split is empty.
    rows = [[3, 22], [5, 0]]
    inputs = [uneven(sum(counts), 32) for counts in rows]
    for backward in (False, True):
        codec = CommCodec(backward=backward)
        ctx = codec.create_context()
        sent = [codec.calc_quantized_size(32 * count, ctx) for count in rows[rank]]
        received = [codec.calc_quantized_size(32 * counts[rank], ctx) for counts in rows]
        payload = torch.empty(sum(received), dtype=codec.quantized_dtype)
        dist.all_to_all_single(payload, codec.encode(inputs[rank].flatten(), ctx), received, sent)

        splits = [reference.encode(inputs[r], backward).split(rows[r])[rank] for r in range(RANKS)]
        expected = reference.decode(torch.cat(splits), backward)
        assert_same_bits(codec.decode(payload, ctx), expected.flatten())


def test_an_all_to_all_with_uneven_splits(tmp_path):
    on_each_rank(exchange_uneven_splits, tmp_path)
