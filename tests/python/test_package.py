"""The package's version, and what importing it costs."""

import re
import sys
from pathlib import Path

import pytest

import octavo
from fresh_process import output_of

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("file", "pattern"),
    [("pyproject.toml", r'\nversion = "(.+)"'), ("CMakeLists.txt", r"\(octavo VERSION (\S+)")],
)
def test_the_build_has_the_packages_version(file, pattern):
    assert re.findall(pattern, (ROOT / file).read_text()) == [octavo.__version__]


def test_importing_adds_only_the_library_to_pytorch():
    """The time of an import is that of the modules that it loads."""
    program = """
        import sys
        import torch

        before = set(sys.modules)
        import octavo

        print(*set(sys.modules) - before, sep="\\n")
    """
    added = set(output_of(program))
    own = {name for name in added if name.partition(".")[0] == "octavo"}
    assert {name.partition(".")[0] for name in added - own} <= sys.stdlib_module_names
    assert len(added - own) <= 10
    assert "octavo._core" in own
    on_demand = ("_cli", "_bench", "_train", "_doctor", "graph._backend", "graph._rewriter")
    assert own.isdisjoint(f"octavo.{name}" for name in on_demand)
