"""Each folder of C++ includes only those above it in the architecture."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# From the top down. Folders on one level don't know each other.
LEVELS = [
    ["include/octavo"],
    ["src/numerics"],
    ["src/plan"],
    ["src/cpu", "src/cuda"],
    ["src/ops"],
    ["src/layers"],
    ["src/graph"],
    ["src/bindings"],
]
LEVEL_OF = {folder: level for level, folders in enumerate(LEVELS) for folder in folders}
CATCH_ALLS = {"utils", "common"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def files_in(root, *folders):
    return sorted(
        path for folder in folders for path in (root / folder).rglob("*") if path.is_file()
    )


def layer_of(root, path):
    return "/".join(path.relative_to(root).parts[:2])


def included_files(root, source):
    """The project's own, however they are spelled. `<cuda/ptx>` is not in src/cuda."""
    for name in INCLUDE.findall(source.read_text()):
        folders = [source.parent, root / "include", root / "src", root / "tests"]
        candidates = (Path(os.path.normpath(folder / name)) for folder in folders)
        if found := next(filter(Path.is_file, candidates), None):
            yield found


def violations(root):
    for path in files_in(root, "include", "src", "python", "tests"):
        name = path.relative_to(root)
        if CATCH_ALLS & {*name.parent.parts, name.stem.lstrip("_")}:
            yield f"{name} is a catch-all"
    for source in files_in(root, "include", "src"):
        name, layer = source.relative_to(root), layer_of(root, source)
        if layer not in LEVEL_OF:
            yield f"{name} is in no layer"
            continue
        for header in included_files(root, source):
            used = layer_of(root, header)
            if used != layer and LEVEL_OF.get(used, len(LEVELS)) >= LEVEL_OF[layer]:
                yield f"{name} includes {header.relative_to(root)}"


def plant(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return list(violations(root))


def test_the_project_keeps_to_its_layers():
    assert any(any(included_files(ROOT, source)) for source in files_in(ROOT, "src"))
    assert list(violations(ROOT)) == []


@pytest.mark.parametrize(
    ("source", "line", "header"),
    [
        ("src/plan/a.cpp", '#include "ops/b.h"', "src/ops/b.h"),
        ("src/plan/a.cpp", "  #  include <ops/b.h>", "src/ops/b.h"),
        ("src/plan/a.cpp", '#include "../ops/b.h"', "src/ops/b.h"),
        ("src/cpu/a.cpp", '#include "cuda/b.h"', "src/cuda/b.h"),
        ("src/cuda/gemm/a.cuh", '#include "cpu/b.h"', "src/cpu/b.h"),
        ("include/octavo/a.h", '#include "numerics/b.h"', "src/numerics/b.h"),
        ("src/bindings/a.cpp", '#include "harness/b.h"', "tests/harness/b.h"),
    ],
)
def test_a_wrong_include_is_caught(tmp_path, source, line, header):
    assert plant(tmp_path, {source: line, header: ""}) == [f"{source} includes {header}"]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("src/cuda/utils/a.h", "is a catch-all"),
        ("src/cpu/common.h", "is a catch-all"),
        ("python/octavo/_utils.py", "is a catch-all"),
        ("src/extras/a.h", "is in no layer"),
    ],
)
def test_a_misplaced_file_is_caught(tmp_path, name, fault):
    assert plant(tmp_path, {name: ""}) == [f"{name} {fault}"]


def test_includes_from_above_and_of_other_projects_pass(tmp_path):
    text = '#include <cuda/ptx>\n#include "cpu/b.h"\n#include "plan/c.h"'
    assert plant(tmp_path, {"src/cpu/a.cpp": text, "src/cpu/b.h": "", "src/plan/c.h": ""}) == []
