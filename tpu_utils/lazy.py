"""Puts off the import of TensorFlow, which takes seconds, until something uses it.

A module that needs it only inside some functions writes `from tpu_utils.lazy import tf`. A package
offers names from modules that need it throughout with `import_on_first_use`.
"""

from __future__ import annotations

import gc
import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any


class LazyModule:
    """Stands in for a module, and imports it when one of its names is first used."""

    def __init__(self, module: str) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self.__module), name)


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = LazyModule("tensorflow")


def import_tensorflow() -> None:
    """For a command's own process. TensorFlow's million objects live as long as that does, and
    searching them for garbage would take a quarter of the import, and later pause a server."""
    if "tensorflow" in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module("tensorflow")
    finally:
        gc.freeze()
        gc.enable()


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
