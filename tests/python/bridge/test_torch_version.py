"""What a user sees whose PyTorch is too old for the package to be imported."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import octavo
from octavo._bridge import torch_version

REFUSAL = (
    "octavo: PyTorch is 2.9.1+cu128, but must be 2.11 or later; "
    "run pip install --upgrade 'torch>=2.11'"
)


@pytest.fixture
def python(tmp_path):
    """Runs Python with a PyTorch that has nothing but a version."""
    (tmp_path / "torch.py").write_text('__version__ = "2.9.1+cu128"')
    (tmp_path / "octavo").write_text("from octavo._tools.cli import main")
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer" / "__init__.py").write_text("import octavo")
    environment = {**os.environ, "PYTHONPATH": str(Path(octavo.__file__).parents[1])}

    def run(*arguments):
        process = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True
        )
        assert (process.returncode, process.stdout) == (1, b"")
        return process.stderr.decode().splitlines()

    return run


@pytest.mark.parametrize("command", ["octavo doctor", "-m octavo doctor --json", "-m octavo"])
def test_a_command_prints_one_line(python, command):
    assert python(*command.split()) == [REFUSAL]


@pytest.mark.parametrize("arguments", [("-c", "import octavo"), ("-m", "trainer", "octavo")])
def test_a_program_gets_an_import_error(python, arguments):
    assert python(*arguments)[-1] == f"ImportError: {REFUSAL}"


@pytest.mark.parametrize("version", ["2.11.0a0+git1234567", "2.100.0", "3.0.0"])
def test_a_version_that_is_new_enough(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert runpy.run_path(torch_version.__file__)["OLDEST"] == torch_version.OLDEST


def test_the_oldest_version_is_the_one_that_pip_asks_for():
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    assert f'"torch>={torch_version.OLDEST}"' in project
