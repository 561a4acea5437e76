"""Makes `backend="octavo"` known where Octavo isn't installed, and so has no entry point."""

import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_REGISTRY = "torch._dynamo.backends.registry"


def _add_entry_point(registry: Any) -> None:
    """The same as pyproject.toml's. Dynamo loads it when somebody asks for the backend."""
    from importlib.metadata import EntryPoint

    entry = EntryPoint("octavo", "octavo.graph._backend:backend", "torch_dynamo_backends")
    registry._BACKENDS.setdefault(entry.name, entry)


class _RegistryLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_entry_point(module)


class _RegistryFinder:
    """Waits for Dynamo to be imported, which takes seconds. It has no say in any other import."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _REGISTRY else None
        if spec is None or type(spec.loader) is not importlib.machinery.SourceFileLoader:
            return None
        spec.loader = _RegistryLoader(name, spec.loader.path)
        return spec


def register_backend() -> None:
    if _REGISTRY in sys.modules:
        _add_entry_point(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _RegistryFinder)
