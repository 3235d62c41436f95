"""One module to a command, named after its request's class. It has:

- `run(request)`, which returns the command's result and prints nothing;
- `describe(result)`, the text that is printed without --json;
- `exit_code(request, result)`, only if a result can be a failure.

A module imports what loads TensorFlow inside `run`, after the device is chosen and the early checks
have passed. So a mistake in the request is answered at once.
"""

import importlib
from types import ModuleType
from typing import Any

from tpu_utils import guards
from tputrain.api.base import Request
from tputrain.commands.common import error_messages, flag_checks


def run(request: Request, *arguments: Any) -> Any:
    """Every way in which this ends early on purpose is one of `hparams.errors`."""
    flag_checks.check_values(request)
    with guards.ending_together(), error_messages.explained_errors(request):
        return module_for(request).run(request, *arguments)


def module_for(request: Request) -> ModuleType:
    return importlib.import_module(f"{__name__}.{type(request).__name__.lower()}")
