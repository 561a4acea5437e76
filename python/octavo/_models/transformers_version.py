"""The oldest transformers whose experts and checkpoints Octavo understands."""

import importlib
import threading
from typing import Any

from torch.torch_version import TorchVersion

OLDEST = "5.4"
#: Held while any part of transformers may be imported for the first time. Its packages swap their
#: entries in `sys.modules` as they load, and a second thread may get the old one.
IMPORT_LOCK = threading.RLock()


def import_transformers() -> Any:
    """Raises an ImportError whose message follows the name of an operation."""
    try:
        with IMPORT_LOCK:
            transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError(
            f"it needs transformers {OLDEST} or later; install octavo[transformers]"
        ) from error
    if TorchVersion(transformers.__version__) < f"{OLDEST}.dev0":
        raise ImportError(
            f"transformers is {transformers.__version__}, but must be {OLDEST} or later; run pip "
            f"install --upgrade 'transformers>={OLDEST}'"
        )
    return transformers


def require_transformers(operation: str | None = None) -> None:
    try:
        import_transformers()
    except ImportError as error:
        subject = "octavo" if operation is None else f"octavo.{operation}"
        raise ImportError(f"{subject}: {error}") from error.__cause__
