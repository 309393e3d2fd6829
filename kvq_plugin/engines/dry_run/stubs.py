"""Stand-ins for the code that needs a GPU, a driver or another process."""

import pkgutil
import re
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any
from unittest.mock import MagicMock


def override(path: str, **values: Any) -> None:
    """Sets attributes of "module" or "module:Class". One that the engine has renamed raises."""
    owner = pkgutil.resolve_name(path)
    for name, value in values.items():
        getattr(owner, name)
        setattr(owner, name, value)


def stub(path: str, *names: str, **results: Any) -> None:
    """These functions then do nothing, and return None or the given result."""
    for name, result in (dict.fromkeys(names) | results).items():
        override(path, **{name: lambda *_, _result=result, **__: _result})


class Stub(MagicMock):
    """It takes any arguments, and can stand where a class is expected."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __mro_entries__(self, _: Any) -> tuple[type, ...]:
        return ()

    def __instancecheck__(self, _: Any) -> bool:
        return False

    def _increment_mock_call(self, /, *_: Any, **__: Any) -> None:
        """A record of the calls would keep their tensors alive."""


class StubModules(MetaPathFinder, Loader):
    """Imports the packages that match a pattern as stubs."""

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(rf"({pattern})(\..*)?")

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not self._pattern.fullmatch(name):
            return None
        spec, real = ModuleSpec(name, self), PathFinder.find_spec(name, path)
        # The pattern may spare some of a package's modules.
        spec.submodule_search_locations = (real and real.submodule_search_locations) or []
        return spec

    def exec_module(self, module: Any) -> None:
        module.__getattr__, module.__version__ = partial(getattr, Stub()), "999"
