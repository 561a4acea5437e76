"""The manual's Python runs on the CPU and prints what the page shows, and its links resolve.

The blocks of a page run in their order, and share their names. A guide's programs are whole. A page
of reference may take `torch` and `octavo` for granted, and whatever its function in GIVEN provides.
"""

import functools
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch

import octavo
from decoders import decoder
from samples import each, mlp

ROOT = next(folder for folder in Path(__file__).parents if (folder / "pyproject.toml").exists())
PAGES = sorted(
    page.relative_to(ROOT).as_posix() for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BLOCK = re.compile(r"^( *)```(?:py|python3?)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_OUTPUT = re.compile(r"^```\n\n(?:.*prints.*:\n\n)?```text\n((?s:.*?))^```$", re.MULTILINE)
_FENCED = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)
_OPTIONAL = re.compile(r"^(?:import|from) (transformers|peft|datasets|trl|torchrec)\b", re.M)
_DECIMAL = re.compile(r"\d+\.\d+")


def _save_tiny_pretrained_model():
    """transformers takes a folder before a repository of the same name."""
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    words = ["<unk>", "<pad>", "<eos>", *map(str, range(47))]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", pad_token="<pad>", eos_token="<eos>"
    ).save_pretrained(PRETRAINED)
    decoder().save_pretrained(PRETRAINED)


def _one_rank(monkeypatch):
    """In place of torchrun, and with no port to find."""
    dist = torch.distributed
    alone = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", alone)
    return {}


def _mesh_of_one_rank(monkeypatch):
    _one_rank(monkeypatch)
    torch.distributed.init_process_group("gloo")
    return {"mesh": torch.distributed.init_device_mesh("cpu", (1,))}


GIVEN = {
    "README.md": lambda _: {"model": mlp(), "octavo": octavo},
    "docs/guide/many-gpus.md": _one_rank,
    "docs/reference/distributed.md": _mesh_of_one_rank,
}


def blocks_of(page):
    """Each is compiled at its own lines, so that a traceback shows the page."""
    text = page.read_text()
    for block in _BLOCK.finditer(text):
        for package in _OPTIONAL.findall(block[2]):
            pytest.importorskip(package)
        lines_before = "\n" * text.count("\n", 0, block.start(2))
        yield compile(lines_before + textwrap.dedent(block[2]), str(page), "exec")


def run_page(page, given):
    module = types.ModuleType("page_of_the_manual")
    vars(module).update(given)
    # The compiler looks up a function's globals by their module's name.
    sys.modules[module.__name__] = module
    try:
        for block in blocks_of(page):
            exec(block, vars(module))
    finally:
        del sys.modules[module.__name__]
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def assert_same_output(printed, shown):
    """The last digit of a decimal may differ by one, since processors round differently."""
    assert _DECIMAL.sub("#", printed) == _DECIMAL.sub("#", shown)
    for ours, theirs in zip(_DECIMAL.findall(printed), _DECIMAL.findall(shown), strict=True):
        assert abs(int(ours.replace(".", "")) - int(theirs.replace(".", ""))) <= 1, printed


@pytest.mark.filterwarnings("ignore:octavo.convert")
@each("page", [page for page in PAGES if _BLOCK.search((ROOT / page).read_text())])
def test_the_blocks_of_a_page_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # or TRL reports its use to the hub
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    text = (ROOT / page).read_text()
    given = GIVEN[page](monkeypatch) if page in GIVEN else {}
    if page.startswith("docs/reference/"):
        given |= {"torch": torch, "octavo": octavo}
    if PRETRAINED in text:
        _save_tiny_pretrained_model()
    run_page(ROOT / page, given)
    # Those pages show what the real model prints.
    if PRETRAINED not in text:
        assert_same_output(capsys.readouterr().out, "".join(_OUTPUT.findall(text)))


def test_a_wrong_block_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\na = 1\n```\n- In a list:\n  ```python\n  assert a == 2\n  ```\n")
    with pytest.raises(AssertionError) as failure:
        run_page(page, {})
    assert failure.traceback[-1].lineno + 1 == 6


def prose_of(page):
    return _FENCED.sub("", page.read_text())


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link within the repository."""
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        (target.name, anchor)
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]


@each("page", PAGES)
def test_the_links_of_a_page_resolve(page):
    assert broken_links(ROOT / page) == []


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `2:4` it\n```sh\n# no\n```\n[a](#24-it) [b](page.md#no) [c](gone.md)\n")
    assert broken_links(page) == [("page.md", "no"), ("gone.md", "")]


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert [page for page in PAGES if (ROOT / page).resolve() not in linked] == ["README.md"]
