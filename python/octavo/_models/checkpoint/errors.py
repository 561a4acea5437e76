"""What is wrong with a checkpoint, and where."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from octavo._bridge.printable import printable
from octavo._models.transformers_version import require_transformers

_MAX_QUOTED = 200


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
    return text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "..."


@contextmanager
def about(subject: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{subject}: {error}") from error.__cause__


@contextmanager
def reported_by(operation: str) -> Iterator[None]:
    """Wraps the body of a public function that needs the package's optional dependencies."""
    require_transformers(operation)
    try:
        yield
    except CheckpointError as error:
        message = printable(f"octavo.{operation}: {error}", "utf-8")
        raise ValueError(message) from error.__cause__
