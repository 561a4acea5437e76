"""TorchRec's own collectives, between two processes, with CommCodec in both passes."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import wire_reference as reference
from checks import assert_same_bits
from octavo.codec import CommCodec
from ranks import on_each_rank
from samples import uneven

REASON = "needs TorchRec: pip install --no-deps --group torchrec"
comm_ops = pytest.importorskip("torchrec.distributed.comm_ops", reason=REASON)
types = pytest.importorskip("torchrec.distributed.types", reason=REASON)

ROW_DIM = 8
CODECS = types.QuantizedCommCodecs(CommCodec(ROW_DIM), CommCodec(ROW_DIM, backward=True))
BATCHES = [3, 5]


def rounded(x, backward=False):
    """What arrives of `x`, which is cut into rows along its last dimension."""
    payload = reference.encode_padded(x.detach(), ROW_DIM, backward)
    return reference.decode_padded(payload, ROW_DIM, backward)


def floats(*shape):
    return uneven(*shape, dtype=torch.float32)


def assert_both_passes(collective, x):
    """With the codecs, `collective` gives what it gives without them for rounded tensors."""
    x, rounded_x = x.requires_grad_(), rounded(x).requires_grad_()
    expected = collective(rounded_x, None).wait()
    gradient = torch.randn_like(expected)
    expected.backward(rounded(gradient, backward=True))
    actual = collective(x, CODECS).wait()
    actual.backward(gradient)
    assert_same_bits(actual, expected, "the output")
    assert_same_bits(x.grad, rounded_x.grad, "the gradient")


def pooled(rank):
    widths = [16, 24]
    assert_both_passes(
        lambda x, codecs: comm_ops.alltoall_pooled(x, BATCHES, widths, codecs=codecs),
        floats(sum(BATCHES), widths[rank]),
    )


def pooled_with_padding(rank):
    widths = [10, 16]
    x = floats(sum(BATCHES), widths[rank])
    with mock.patch.dict(os.environ, TORCHREC_ENABLE_FP8_ROWWISE_PADDING="1"):
        actual = comm_ops.alltoall_pooled(x, BATCHES, widths, codecs=CODECS).wait()
    assert_same_bits(actual, comm_ops.alltoall_pooled(rounded(x), BATCHES, widths).wait())


def variable_batch(rank):
    # Each rank holds one feature. Batch sizes are by the feature, then by the rank that asked.
    widths, batches = [16, 8], [[3, 1], [2, 4]]
    served, asked = [[size] for size in batches[rank]], [sizes[rank] for sizes in batches]
    assert_both_passes(
        lambda x, codecs: comm_ops.variable_batch_alltoall_pooled(
            x, served, asked, [[width] for width in widths], codecs=codecs
        ),
        floats(sum(batches[rank]), widths[rank]).flatten(),
    )


def sequence(rank):
    rows = [[2, 7], [4, 1]]
    sent, received = rows[rank], [counts[rank] for counts in rows]
    order, lengths = torch.arange(2, dtype=torch.int32), torch.tensor([sent], dtype=torch.int32)
    # TorchRec takes the splits of the ids, which travelled the other way.
    assert_both_passes(
        lambda x, codecs: comm_ops.alltoall_sequence(
            x, order, order, lengths, received, sent, codecs=codecs
        ),
        floats(sum(sent), 16),
    )


def refusals(rank):
    x = floats(sum(BATCHES), 16).requires_grad_()
    with pytest.raises(ValueError, match="reduce-scatter"):
        comm_ops.reduce_scatter_base_pooled(x, codecs=CODECS)
    with pytest.raises(ValueError, match="all-gather"):
        comm_ops.all_gather_base_pooled(x, codecs=CODECS)
    with comm_ops.torchrec_use_sync_collectives(), pytest.raises(ValueError, match="gradient"):
        comm_ops.alltoall_pooled(x, BATCHES, [16, 16], codecs=CODECS)


def every_collective(rank):
    torch.manual_seed(rank)
    for check in (pooled, pooled_with_padding, variable_batch, sequence, refusals):
        check(rank)


def test_every_collective(tmp_path):
    """They share one pair of processes, which take seconds to import TorchRec."""
    on_each_rank(every_collective, tmp_path)


def test_the_precision_is_fbgemms_fp8():
    configs = pytest.importorskip("fbgemm_gpu.split_embedding_configs", reason=REASON)
    matches = [kind for kind in configs.SparseType if CODECS.forward._comm_precision == kind]
    assert matches == [configs.SparseType.FP8]


def test_the_example_trains_sharded_embeddings():
    example = Path(__file__).parents[3] / "examples" / "codec_torchrec.py"
    # The package need not be installed.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, example], env=environment, check=True, timeout=300)
