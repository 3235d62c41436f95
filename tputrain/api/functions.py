"""Makes a request's class into a command, and into a function with its signature and its help."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tputrain.api.base import Request
from tputrain.api.child import Child

Arguments = ParamSpec("Arguments")
AnyResult = TypeVar("AnyResult")

COMMANDS: dict[str, type[Request]] = {}  # By name, in the order of their declarations.


def command(
    request_type: Callable[Arguments, Request], result_type: type[AnyResult]
) -> Callable[Arguments, AnyResult]:
    """Adds the command to the command line, and returns its function for the Python API."""

    def function(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> AnyResult:
        request = request_type(*arguments, **keywords)
        with contextlib.closing(Child()) as child:
            return child.call(request)

    declared: Any = request_type
    COMMANDS[declared.command()] = declared
    flags = [f"    {name}: {field.metadata['doc']}" for name, field in declared.fields().items()]
    function.__name__ = function.__qualname__ = declared.__name__.lower()
    function.__module__ = "tputrain"
    function.__doc__ = "\n".join([inspect.cleandoc(declared.__doc__), "", "Args:", *flags])
    signature = inspect.signature(declared).replace(return_annotation=result_type)
    vars(function)["__signature__"] = signature
    return function
