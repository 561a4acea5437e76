"""Each folder of C++, and each package of Python, depends only on the levels before it.

Other libraries' private names stand in three files, and importing Octavo needs none of them.
"""

import ast
import os
import re
from pathlib import Path

import pytest

from fresh_process import output_of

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
# Packages on one level don't know each other either. `__init__` is `octavo` itself.
PYTHON_LEVELS = [
    ["_core"],
    ["_bridge"],
    ["_ops"],
    ["_layers", "graph", "codec", "sparse", "optim"],
    ["nn"],
    ["_models"],
    ["distributed"],
    ["__init__"],
    ["_tools"],
    ["__main__"],
]
PYTHON_LEVEL_OF = {name: level for level, names in enumerate(PYTHON_LEVELS) for name in names}
MAX_TOP_LEVEL_NAMES = 15
MODULE_NAME = re.compile(r"octavo(\.\w+)+(:[\w.]+)?")
PRIVATE = re.compile(r"_(?!octavo_)[a-zA-Z]\w*")
LIBRARIES = {"torch", "aten", "_aten", "transformers", "peft", "accelerate"}
# The benchmarks time PyTorch's private operators themselves.
HOMES_OF_PRIVATE_NAMES = (
    "_bridge/torch_internals.py",
    "graph/_compiler_internals.py",
    "_models/transformers_internals.py",
    "_tools/bench/",
)
# Python's own, and a module's three tables: each call of a layer reads them, for its speed.
STABLE_NAMES = {
    "_asdict",
    "_fields",
    "_getframe",
    "_replace",
    "_buffers",
    "_modules",
    "_parameters",
}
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


def named_modules(root, source):
    """The full names in a file's imports, at any depth, and in strings that name a module."""
    package = source.relative_to(root / "python").parent.parts
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else ()
            for alias in node.names:
                yield ".".join(filter(None, (*parents, node.module, alias.name)))
        elif isinstance(node, ast.Constant) and MODULE_NAME.fullmatch(str(node.value)):
            # Messages name public functions in the same way, so the module has to exist.
            name = node.value.partition(":")[0]
            path = root.joinpath("python", *name.split("."))
            if path.is_dir() or path.with_suffix(".py").is_file():
                yield name


def python_violations(root):
    package = root / "python/octavo"
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.pyi")])
    tops = {source: Path(source.relative_to(package).parts[0]).stem for source in sources}
    if (count := len(set(tops.values()))) > MAX_TOP_LEVEL_NAMES:
        yield f"python/octavo has {count} modules and packages at its top"
    for source, top in tops.items():
        name = source.relative_to(root)
        if top not in PYTHON_LEVEL_OF:
            yield f"{name} is in no layer"
            continue
        for module in named_modules(root, source):
            project, used, *_ = *module.split("."), "__init__"
            used = used if used in PYTHON_LEVEL_OF else "__init__"
            if (
                project == "octavo"
                and used != top
                and PYTHON_LEVEL_OF[used] >= PYTHON_LEVEL_OF[top]
            ):
                yield f"{name} imports {module}"


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(name, ast.Store())
                | ast.Attribute(ast.Name("self"), name, ast.Store())
            ):
                yield name


def used_names(tree):
    """With the dotted path to each, where the source tells it."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(str(module), aliases):
                yield from (f"{module}.{alias.name}" for alias in aliases)
            case ast.Attribute(attr=name):
                path = ast.unparse(node)
                is_known = re.fullmatch(r"[\w.]+", path) and path.split(".")[0] in LIBRARIES
                yield path if is_known else name
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_]
            ) | ast.Compare(ast.Constant(str(name)), [ast.In() | ast.NotIn()]):
                yield name
            case ast.Constant(str(name)) if re.fullmatch(r"\w+(\.\w+)+", name):
                yield name


def stray_private_names(root):
    package = root / "python/octavo"
    trees = {path: ast.parse(path.read_bytes()) for path in sorted(package.rglob("*.py"))}
    allowed = STABLE_NAMES.union(*map(defined_names, trees.values()))
    for source, tree in trees.items():
        if source.relative_to(package).as_posix().startswith(HOMES_OF_PRIVATE_NAMES):
            continue
        for name in sorted(set(used_names(tree)) - allowed):
            first, *others = name.split(".")
            if any(map(PRIVATE.fullmatch, others if first in LIBRARIES else [name])):
                yield f"{source.relative_to(root)} uses {name}"


def violations(root):
    yield from python_violations(root)
    yield from stray_private_names(root)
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
        ("python/octavo/nn/_utils.py", "is a catch-all"),
        ("src/extras/a.h", "is in no layer"),
        ("python/octavo/_extras.py", "is in no layer"),
    ],
)
def test_a_misplaced_file_is_caught(tmp_path, name, fault):
    assert plant(tmp_path, {name: ""}) == [f"{name} {fault}"]


def test_includes_from_above_and_of_other_projects_pass(tmp_path):
    text = '#include <cuda/ptx>\n#include "cpu/b.h"\n#include "plan/c.h"'
    assert plant(tmp_path, {"src/cpu/a.cpp": text, "src/cpu/b.h": "", "src/plan/c.h": ""}) == []


@pytest.mark.parametrize(
    ("text", "module"),
    [
        ("import octavo.nn.b", "octavo.nn.b"),
        ("from octavo import _ops, nn", "octavo.nn"),
        ("def f():\n    from octavo.nn import b", "octavo.nn.b"),
        ("from ..nn import b", "octavo.nn.b"),
        ("from .. import graph", "octavo.graph"),
        ("import octavo", "octavo"),
        ("from octavo import convert", "octavo.convert"),
        ("import_module('octavo.nn.b')", "octavo.nn.b"),
        ("ENTRY = 'octavo.nn:main'", "octavo.nn"),
    ],
)
def test_a_wrong_import_is_caught(tmp_path, text, module):
    source = "python/octavo/codec/a.py"
    files = {source: text, "python/octavo/nn/b.py": ""}
    assert plant(tmp_path, files) == [f"{source} imports {module}"]


def test_imports_from_below_and_names_in_messages_pass(tmp_path):
    text = "import torch.nn\nfrom . import b\nfrom octavo import _core\nNAME = 'octavo.nn.Linear'"
    assert plant(tmp_path, {"python/octavo/codec/a.py": text, "python/octavo/nn/b.py": ""}) == []


def test_a_crowded_top_is_caught(tmp_path):
    files = {f"python/octavo/a{i}.py": "" for i in range(MAX_TOP_LEVEL_NAMES + 1)}
    assert "python/octavo has 16 modules and packages at its top" in plant(tmp_path, files)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("import torch._dynamo", "torch._dynamo"),
        ("from torch.utils._pytree import tree_map", "torch.utils._pytree.tree_map"),
        ("from peft.utils import _freeze_adapter", "peft.utils._freeze_adapter"),
        ("import_module('torch._inductor')", "torch._inductor"),
        ("def _check(): torch._check(True)", "torch._check"),
        ("layer._forward_hooks.clear()", "_forward_hooks"),
        ("model._weight_conversions = []", "_weight_conversions"),
        ("getattr(model, '_tied_weights_keys', None)", "_tied_weights_keys"),
        ("'_hf_hook' in vars(layer)", "_hf_hook"),
    ],
)
def test_a_private_name_is_caught_outside_its_home(tmp_path, text, name):
    source = "python/octavo/nn/a.py"
    files = {source: text, "python/octavo/_bridge/torch_internals.py": text}
    assert plant(tmp_path, files) == [f"{source} uses {name}"]


def test_the_import_needs_no_private_name():
    """Only Octavo's own modules are denied them, since PyTorch can't do without."""
    program = """
        import builtins, re, sys, types
        import torch, torch.utils.flop_counter

        is_private = re.compile("_[a-zA-Z]").match

        class Public:
            def __init__(self, module):
                self.__wrapped__ = module

            def __getattr__(self, name):
                if is_private(name):
                    raise AttributeError(name)
                value = getattr(self.__wrapped__, name)
                return Public(value) if isinstance(value, types.ModuleType) else value

        def import_public(name, scope=None, *others, plain=builtins.__import__, **options):
            module = plain(name, scope, *others, **options)
            importer = (scope or {}).get("__name__", "")
            if not (importer.startswith("octavo") and name.startswith("torch")):
                return module
            assert not any(map(is_private, name.split("."))), f"{importer} imports {name}"
            return Public(module)

        builtins.__import__ = import_public
        sys.modules.update(transformers=None, peft=None, accelerate=None)
        torch.__version__ = type(torch.__version__)("3.0.0")
        import octavo

        print(type(octavo._bridge.torch_internals.torch).__name__)
    """
    assert output_of(program) == ["Public"]
