"""Runs a function in two processes that form a gloo group on the loopback interface."""

import datetime
import os

import torch
import torch.distributed as dist

RANKS = 2


def _run_rank(rank, function, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Every rank draws the same numbers, and so knows what the others send.
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store.as_uri(), timeout, world_size=RANKS, rank=rank)
    try:
        function(rank)
    finally:
        dist.destroy_process_group()


def on_each_rank(function, folder):
    """Calls `function(rank)`, and raises if it does in either process."""
    torch.multiprocessing.spawn(_run_rank, (function, folder / "store"), nprocs=RANKS)
