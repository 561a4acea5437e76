"""Trains sharded embeddings with TorchRec, with and without FP8 on the wire.

    python examples/codec_torchrec.py

It starts two processes on the CPU, and needs TorchRec. It fails unless the loss falls, from about
1, to the same level in both runs.
"""

import math
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import CommOp, QuantizedCommCodecs, ShardingPlan

from octavo.codec import CommCodec

RANKS = 2
FEATURES = ["user", "item"]
IDS, WIDTH, BATCH, STEPS = 100, 64, 128, 30
CPU = torch.device("cpu")

FP8 = {
    CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL.name: QuantizedCommCodecs(
        forward=CommCodec(row_dim=WIDTH), backward=CommCodec(row_dim=WIDTH, backward=True)
    )
}


def sharded_tables(codecs: dict[str, QuantizedCommCodecs] | None) -> DistributedModelParallel:
    """One table on each rank, so that half of every batch's embeddings cross between them."""
    configs = [
        EmbeddingBagConfig(name=name, num_embeddings=IDS, embedding_dim=WIDTH, feature_names=[name])
        for name in FEATURES
    ]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    sharder = EmbeddingBagCollectionSharder(
        fused_params={"learning_rate": 0.05}, qcomm_codecs_registry=codecs
    )
    places = {name: table_wise(rank, compute_kernel="fused") for rank, name in enumerate(FEATURES)}
    plan = construct_module_sharding_plan(tables, places, sharder, RANKS, RANKS, CPU.type)
    return DistributedModelParallel(
        tables, device=CPU, plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def final_loss(codecs: dict[str, QuantizedCommCodecs] | None) -> float:
    """Teaches each embedding a random vector. The tables take their step during `backward`."""
    torch.manual_seed(0)
    targets = torch.randn(len(FEATURES), IDS, WIDTH)
    model = sharded_tables(codecs)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(STEPS):
        ids = torch.randint(IDS, (len(FEATURES), BATCH))
        lengths = torch.ones(ids.numel(), dtype=torch.int32)
        pooled = model(KeyedJaggedTensor(FEATURES, ids.flatten(), lengths=lengths)).wait()
        errors = torch.stack([pooled[name] - targets[i, ids[i]] for i, name in enumerate(FEATURES)])
        errors.square().sum().div(2).backward()
    return errors.square().mean().item()


def run_rank(rank: int, store: Path) -> None:
    dist.init_process_group("gloo", store.as_uri(), world_size=RANKS, rank=rank)
    exact, fp8 = final_loss(None), final_loss(FP8)
    dist.destroy_process_group()
    if rank == 0:
        fp8_bytes = CommCodec(WIDTH).calc_quantized_size(WIDTH)
        print(f"float32: {4 * WIDTH:3} bytes an embedding, final loss {exact:.4f}")
        print(f"FP8:     {fp8_bytes:3} bytes an embedding, final loss {fp8:.4f}")
    if not (exact < 0.1 and math.isclose(fp8, exact, rel_tol=0.1)):
        raise SystemExit("The losses should be under 0.1, and within 10% of each other.")


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder) / "store",), nprocs=RANKS)
