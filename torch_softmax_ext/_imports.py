"""Puts off work on a module of torch's that takes seconds to import, until something imports it."""

import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Calls back as soon as the named module has been imported, which may be now."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder(MetaPathFinder):
    """Has the other finders find the module, and adds the callback to its loader.

    It stays installed, since a module may be looked up and not imported, or fail to import.
    """

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self.name, self.callback = name, callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec and spec.loader:
                spec.loader = _Loader(spec.loader, self.callback)
                return spec
        return None


class _Loader(Loader):
    def __init__(self, loader: Loader, callback: Callable[[], object]) -> None:
        self.loader, self.callback = loader, callback

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self.loader  # Tracebacks ask it for source.
        self.loader.exec_module(module)
        self.callback()
