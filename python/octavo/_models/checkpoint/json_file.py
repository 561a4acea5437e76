"""Reads a checkpoint's JSON within stated limits."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from octavo._models.checkpoint.errors import CheckpointError, first_sentence

MAX_DEPTH = 64


def _depth(document: object) -> int:
    depth, level = 0, [document]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [
            item for each in level for item in (each.values() if isinstance(each, dict) else each)
        ]
    return depth


def parse_json(content: bytes, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    too_deep = f"it is nested more than {MAX_DEPTH} deep"
    try:
        document = json.loads(content, object_hook=object_hook)
    except RecursionError:
        raise CheckpointError(too_deep) from None
    except ValueError as error:
        raise CheckpointError(f"it is not valid JSON ({first_sentence(error)})") from error
    if _depth(document) > MAX_DEPTH:
        raise CheckpointError(too_deep)
    return document


def read_json(
    path: Path, most_bytes: int, object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> Any:
    try:
        if path.exists() and not path.is_file():
            raise CheckpointError("it is a folder, a device or a pipe, but must be a file")
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise CheckpointError(f"it can't be read ({error.strerror})") from error
    if len(content) > most_bytes:
        raise CheckpointError(
            f"it is larger than {most_bytes // 2**20} MiB, the limit for its kind"
        )
    return parse_json(content, object_hook)


def write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
