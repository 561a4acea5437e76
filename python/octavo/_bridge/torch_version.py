"""Refuses an old PyTorch when imported, before another module fails on a name that it lacks."""

import sys
from pathlib import Path

import torch

OLDEST = "2.11"


def _release(version: str) -> list[int]:
    """The first two numbers, so that a prerelease counts as its release."""
    return [int(number) for number in version.split(".")[:2]]


def _is_octavo_command() -> bool:
    """A command imports the package before any code of its own could catch an error."""
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)] == "octavo"
    return any(Path(program).name == "octavo" for program in sys.argv[:1])


if _release(torch.__version__) < _release(OLDEST):
    raise (SystemExit if _is_octavo_command() else ImportError)(
        f"octavo: PyTorch is {torch.__version__}, but must be {OLDEST} or later; "
        f"run pip install --upgrade 'torch>={OLDEST}'"
    )
