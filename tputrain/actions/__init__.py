"""One module to a use case, whose `run` takes a request and gives a result.

They import what loads TensorFlow inside `run`, once the device is chosen and `early` has made its
checks, so that a mistake in the request is answered at once.
"""

import importlib
from types import ModuleType
from typing import Any

from tpu_utils import guards
from tputrain.actions import checking, explaining
from tputrain.api.requests import Request


def run(request: Request, *more: Any) -> Any:
    """Every way in which this ends early on purpose is one of `hparams.errors`."""
    checking.check_values(request)
    with guards.ending_together(), explaining.explained_errors(request):
        return module_for(request, __name__).run(request, *more)


def module_for(request: Request, package: str) -> ModuleType:
    return importlib.import_module(f"{package}.{type(request).__name__.lower()}")
