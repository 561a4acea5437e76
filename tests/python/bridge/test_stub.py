"""_core.pyi says what the bindings define."""

import ast
import enum
import inspect
from pathlib import Path

import pytest

from octavo import _core

STUB = Path(_core.__file__).with_name("_core.pyi").read_text()
SCALARS = {"bool", "int", "float", "str", "None"}


def declarations(scope):
    for node in scope.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name, node
        elif isinstance(node, ast.AnnAssign):
            yield node.target.id, node
        elif isinstance(node, ast.Assign):
            yield node.targets[0].id, node


def outline(function):
    """A tensor is an `object` to nanobind, so of the types only scalars can be compared."""

    def scalar(annotation):
        text = annotation and ast.unparse(annotation)
        return text if text in SCALARS else "?"

    arguments = function.args
    return (
        [scalar(each.annotation) for each in arguments.posonlyargs],
        [(each.arg, scalar(each.annotation)) for each in arguments.args if each.arg != "self"],
        [(each.arg, scalar(each.annotation)) for each in arguments.kwonlyargs],
        len(arguments.defaults),
        scalar(function.returns),
    )


def bound_outline(function):
    ((signature, _, _),) = function.__nb_signature__
    # nanobind writes a default as a backslash and its index.
    return outline(ast.parse(signature.replace("\\", "") + ": ...").body[0])


def differences(scope, bound, path="_core"):
    declared = dict(declarations(scope))
    if isinstance(bound, enum.EnumMeta):
        values = {name: node.value.value for name, node in declared.items()}
        if values != {name: member._value_ for name, member in bound.__members__.items()}:
            yield f"{path} has other members"
        return
    for name in vars(bound).keys() - declared.keys():
        if not name.startswith("_"):
            yield f"{path}.{name} is not in the stub"
    for name, node in declared.items():
        member = inspect.getattr_static(bound, name, None)
        if member is None:
            # The stub has aliases and base classes of its own, with one underscore.
            if name.startswith("__") or not name.startswith("_"):
                yield f"{path}.{name} is not bound"
        elif isinstance(node, ast.ClassDef):
            yield from differences(node, member, f"{path}.{name}")
        elif isinstance(node, ast.FunctionDef) and outline(node) != bound_outline(member):
            yield f"{path}.{name} has another signature"


def test_the_stub_matches_the_bindings():
    assert sorted(differences(ast.parse(STUB), _core)) == []


@pytest.mark.parametrize(
    ("line", "damaged", "difference"),
    [
        ("MAX_GROUPS: int", "", "MAX_GROUPS is not in the stub"),
        ("MAX_GROUPS: int", "MAX_GROUPS: int\nGONE: int", "GONE is not bound"),
        ("block = 5", "block = 6", "Granularity has other members"),
        ("built_with_cuda()", "built_with_cuda(x: int)", "built_with_cuda has another signature"),
        ("fast_accumulation: bool", "fast: bool", "matmul has another signature"),
        ("symbol(index: int", "symbol(index: float", "graph.Length.symbol has another signature"),
    ],
)
def test_a_difference_is_caught(line, damaged, difference):
    assert f"_core.{difference}" in differences(ast.parse(STUB.replace(line, damaged)), _core)
