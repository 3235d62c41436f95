"""Lets a package offer names from modules that load TensorFlow, which takes seconds, and yet be
imported without it."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any


def import_on_first_use(package: str, **modules: str) -> None:
    """Each keyword is a name that `package` offers, and its value the submodule that defines it."""

    class Package(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if name not in modules:
                raise AttributeError(f"module {package!r} has no attribute {name!r}")
            return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

        def __setattr__(self, name: str, value: Any) -> None:
            # Importing the module `input_fn` would hide the function of that name, which is why a
            # module-level `__getattr__` is not enough.
            if not (name in modules and isinstance(value, ModuleType)):
                super().__setattr__(name, value)

        def __dir__(self) -> list[str]:
            return sorted({*super().__dir__(), *modules})

    sys.modules[package].__class__ = Package
