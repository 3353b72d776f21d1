"""Acts on a module once it is there, where importing it for that would be slow or would warn."""

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple


class _Finder(NamedTuple):
    name: str
    act: Callable[[ModuleType], None]

    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: ModuleType | None = None, /
    ) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == self.name else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            self.act(module)

        spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]


def when_imported(name: str, act: Callable[[ModuleType], None]) -> None:
    """Asking twice for the same is as asking once."""
    if name in sys.modules:
        act(sys.modules[name])
    elif _Finder(name, act) not in sys.meta_path:
        sys.meta_path.insert(0, _Finder(name, act))
