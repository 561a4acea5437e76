"""Where a checkpoint's files are: in a folder, or on the hub."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from octavo._models.checkpoint.errors import CheckpointError, first_sentence

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Readers look for each of these small files, and one request is quicker than one for each.
_FETCHED_FIRST = (
    *("config.json", "generation_config.json", "hf_quant_config.json", "adapter_config.json"),
    *("modules.json", "model.safetensors.index.json"),
)


def is_hub_name(source: str | os.PathLike[str]) -> bool:
    """A folder of that name comes first."""
    return (
        isinstance(source, str) and bool(_HUB_NAME.fullmatch(source)) and not Path(source).exists()
    )


def is_inner_path(name: object) -> bool:
    """Whether a name that a file gives stays inside the checkpoint's folder."""
    if not isinstance(name, str) or not name.isprintable():
        return False
    parts = PurePosixPath(name.replace("\\", "/")).parts
    return bool(parts) and not parts[0].startswith("/") and ".." not in parts


def hub_error(error: Exception, wanted: str) -> CheckpointError:
    from huggingface_hub.errors import LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError):
        return CheckpointError("it is no file or folder here, and the hub can't be reached")
    return CheckpointError(
        f"it is no file or folder here, and the hub gave no {wanted} for it "
        f"({first_sentence(error)}); a private or gated model needs `hf auth login`"
    )


class Source:
    """Files come from the hub only when they are asked for, and all from one revision."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        self.is_on_hub = is_hub_name(source)
        self._snapshot: Path | None = None
        self._fetched: set[str] = set()
        if not self.is_on_hub and not Path(source).is_dir():
            fault = "is not a folder" if Path(source).exists() else "does not exist"
            raise CheckpointError(f"{self.name} {fault}; give a checkpoint's folder or a hub name")

    def fetch(self, patterns: Iterable[str]) -> Path:
        """The folder, with whichever of the checkpoint's files match."""
        if not self.is_on_hub:
            return Path(self.name)
        from huggingface_hub import snapshot_download

        wanted = [each for each in patterns if each not in self._fetched]
        if self._snapshot is not None and not wanted:
            return self._snapshot
        revision = None if self._snapshot is None else self._snapshot.name
        # The hub's client complains if no pattern matches.
        wanted += _FETCHED_FIRST if revision is None else _FETCHED_FIRST[:1]
        try:
            folder = snapshot_download(self.name, revision=revision, allow_patterns=wanted)
        # The hub's client passes on the errors of whichever HTTP library it uses.
        except Exception as error:
            raise CheckpointError(f"{self.name}: {hub_error(error, wanted[0])}") from error
        self._snapshot = Path(folder)
        self._fetched.update(wanted)
        return self._snapshot

    def file(self, name: str) -> Path:
        """Where the checkpoint has that file, if it has it."""
        return self.fetch([glob.escape(name)]) / name
