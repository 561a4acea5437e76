"""Reads and writes the files that the scripts are given, and ends them on one that is wrong."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from octavo._bridge.printable import printable

ROOT = Path(__file__).resolve().parents[1]
# Many times a whole run of `octavo bench`.
_MAX_BYTES = 2**26

Content = TypeVar("Content")


def fail(message: str) -> NoReturn:
    sys.exit(f"{Path(sys.argv[0]).name}: {printable(message, 'utf-8')}")


def read_json(path: Path, command: str, parse: Callable[[Any], Content]) -> Content:
    """What `parse` makes of a document that `command` wrote."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            fail(f"{path} has more than {_MAX_BYTES // 2**20} MiB, so `{command}` didn't write it")
        # Given bytes, json finds the encoding and skips a byte order mark.
        return parse(json.loads(data))
    except OSError as error:
        fail(f"can't read {path}: {error.strerror}")
    except KeyError as error:
        fail(f"{path} isn't what `{command}` writes: it lacks {error}")
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        fail(f"{path} isn't what `{command}` writes: {error}")


def write_whole(path: Path, text: str) -> None:
    """Leaves the old file as it was unless all of the new one could be written."""
    draft = path.parent / f".{path.name}.{os.getpid()}"
    try:
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        fail(f"can't write {path}: {error.strerror}")
