"""What torchrun has told this process."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    """Among the processes on this machine."""
    local_ranks: int


def launch() -> Launch | None:
    """None without torchrun. Schedulers set RANK for programs that know nothing of it, too."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    return Launch(*(int(os.environ[name]) for name in names))
