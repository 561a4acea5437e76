"""Writes tensors into safetensors files, with only one file's worth of them in memory."""

import errno
import os
import re
from pathlib import Path

from torch import Tensor

from octavo._models.checkpoint.errors import first_sentence
from octavo._models.checkpoint.json_file import write_json
from octavo._models.checkpoint.shards import INDEX_FILE, SINGLE_FILE

MAX_SHARD_BYTES = 5 * 10**9


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = self._total_bytes = self._count = 0
        self._addresses: set[int] = set()
        self._shard_of: dict[str, int] = {}

    def add(self, tensors: dict[str, Tensor]) -> None:
        """These go into one file."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending_bytes + size > MAX_SHARD_BYTES:
            self.end_shard()
        for name, tensor in tensors.items():
            tensor = tensor.detach().cpu().contiguous()
            # safetensors refuses two names for the same memory.
            if tensor.data_ptr() in self._addresses:
                tensor = tensor.clone()
            self._addresses.add(tensor.data_ptr())
            self._pending[name] = tensor
        self._pending_bytes += size
        self._total_bytes += size

    def end_shard(self) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        if not self._pending:
            return
        path = self._folder / f"{self._count}.unfinished"
        try:
            save_file(self._pending, path, metadata={"format": "pt"})
        except SafetensorError as error:
            number = re.search(r"os error (\d+)", str(error))
            if number is None:
                raise OSError(errno.EIO, first_sentence(error)) from error
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
        # safetensors writes through a private temporary file, whatever the umask is.
        path.chmod(self._folder.stat().st_mode & 0o666)
        self._shard_of |= dict.fromkeys(self._pending, self._count)
        self._count += 1
        self._pending, self._pending_bytes, self._addresses = {}, 0, set()

    def finish(self) -> None:
        self.end_shard()
        count = self._count
        files = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
        for number, file in enumerate(files if count > 1 else [SINGLE_FILE]):
            (self._folder / f"{number}.unfinished").rename(self._folder / file)
        if count > 1:
            weight_map = {name: files[number] for name, number in self._shard_of.items()}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            write_json(self._folder / INDEX_FILE, index)
