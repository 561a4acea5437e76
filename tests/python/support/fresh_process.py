"""Runs a program in a process that has done nothing else yet."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import octavo


def output_of(program, **environment):
    # The package need not be installed.
    folders = [str(Path(octavo.__file__).parents[1]), *sys.path]
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(folders), **environment},
        capture_output=True,
        text=True,
        # Other processes may share the GPU, and each synchronization then waits for its turn.
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()
