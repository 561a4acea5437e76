"""Where a checkpoint's files are: in a folder, or on the hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from octavo._checkpoint.errors import CheckpointError, first_sentence

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def is_hub_name(source: str | os.PathLike[str]) -> bool:
    """A folder of that name comes first."""
    return (
        isinstance(source, str) and bool(_HUB_NAME.fullmatch(source)) and not Path(source).exists()
    )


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
        self._is_on_hub = is_hub_name(source)
        self._revision: str | None = None
        if not self._is_on_hub and not Path(source).is_dir():
            fault = "is not a folder" if Path(source).exists() else "does not exist"
            raise CheckpointError(f"{self.name} {fault}; give a checkpoint's folder or a hub name")

    def fetch(self, patterns: Iterable[str]) -> Path:
        """The folder, with whichever of the checkpoint's files match."""
        if not self._is_on_hub:
            return Path(self.name)
        from huggingface_hub import snapshot_download

        wanted = list(patterns)
        try:
            folder = snapshot_download(self.name, revision=self._revision, allow_patterns=wanted)
        # The hub's client passes on the errors of whichever HTTP library it uses.
        except Exception as error:
            raise CheckpointError(f"{self.name}: {hub_error(error, wanted[0])}") from error
        self._revision = Path(folder).name
        return Path(folder)
