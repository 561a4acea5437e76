"""Every block of Python in the README and the manual runs, on the CPU.

The blocks of a page run in their order, and share their names. A page may take `torch` and `octavo`
for granted, and whatever its function in GIVEN provides.
"""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch

import octavo
from mixtures import mixture
from octavo._convert.families import Family
from samples import each, mlp

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^( *)```(?:py|python3?)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def _tiny_mixtral():
    """transformers takes a folder before a repository of the same name."""
    name = "mistralai/Mixtral-8x7B-v0.1"
    mixture().save_pretrained(name)
    loader = pytest.importorskip("transformers").AutoModelForCausalLM
    return {"AutoModelForCausalLM": loader, "name": name}


def _rows_for_torchrec():
    pytest.importorskip("torchrec")
    return {"x": torch.randn(3, 128)}


GIVEN = {
    "README.md": lambda: {"model": mlp()},
    "docs/codec.md": _rows_for_torchrec,
    "docs/experts.md": _tiny_mixtral,
    "docs/fusion.md": lambda: {"Family": Family},
    "docs/graph.md": lambda: {"x": torch.randn(3, 5), "scale": 0.01, "nan": torch.nan},
}


def blocks_of(page):
    """Each is compiled at its own lines, so that a traceback shows the page."""
    text = page.read_text()
    for block in _BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(2))
        yield compile(lines_before + textwrap.dedent(block[2]), str(page), "exec")


def run_page(page, given):
    module = types.ModuleType("page_of_the_manual")
    vars(module).update(given, torch=torch, octavo=octavo)
    # The compiler looks up a function's globals by their module's name.
    sys.modules[module.__name__] = module
    try:
        for block in blocks_of(page):
            exec(block, vars(module))
    finally:
        del sys.modules[module.__name__]
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:octavo.convert")
@each("page", [page for page in PAGES if _BLOCK.search((ROOT / page).read_text())])
def test_the_blocks_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / page, GIVEN.get(page, dict)())


def test_a_wrong_block_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\na = 1\n```\n- In a list:\n  ```python\n  assert a == 2\n  ```\n")
    with pytest.raises(AssertionError) as failure:
        run_page(page, {})
    assert failure.traceback[-1].lineno + 1 == 6
