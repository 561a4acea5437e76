"""What is wrong with a checkpoint, and where."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager

from octavo._printable import printable

_MOST_QUOTED = 200


class CheckpointError(Exception):
    """What the user named can't be read or written. The message is one line, and says why."""


def first_sentence(error: Exception) -> str:
    """Libraries add advice that is for their own callers."""
    if isinstance(error, KeyError) and error.args and " " not in str(error.args[0]).strip():
        # Its whole message is the name that was looked up.
        return f"{quoted(error.args[0])} is unknown"
    text = " ".join(str(error).split())
    return re.split(r"(?<=[a-z])\. ", text, maxsplit=1)[0][:300] or type(error).__name__


def quoted(value: object) -> str:
    """A value from a file, which may have any length."""
    text = repr(value)
    return text if len(text) <= _MOST_QUOTED else text[:_MOST_QUOTED] + "..."


@contextmanager
def about(subject: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{subject}: {error}") from error.__cause__


def has_dependencies() -> bool:
    return all(map(importlib.util.find_spec, ("transformers", "safetensors")))


@contextmanager
def reported_by(operation: str) -> Iterator[None]:
    """Around a public function, which needs the package's optional dependencies."""
    if not has_dependencies():
        raise ImportError(
            f"octavo.{operation}: it needs transformers 5 or later; install octavo[transformers]"
        )
    try:
        yield
    except CheckpointError as error:
        message = printable(f"octavo.{operation}: {error}", "utf-8")
        raise ValueError(message) from error.__cause__
