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
    request_type: Callable[Arguments, Request],
    result_type: type[AnyResult],
    sent_as: type[Request] | None = None,
) -> Callable[Arguments, AnyResult]:
    """Adds the command to the command line, and returns its function for the Python API.

    `sent_as` is the command's request, if `request_type` adds `on_metrics` to it.
    """

    def function(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> AnyResult:
        request = request_type(*arguments, **keywords)
        on_metrics = getattr(request, "on_metrics", None)
        if sent_as:
            request = request.copy_as(sent_as)
        with contextlib.closing(Child()) as child:
            return child.call(request, on_metrics)

    declared: Any = request_type
    sent = sent_as or declared
    COMMANDS[sent.command()] = sent
    flags = [f"    {name}: {field.metadata['doc']}" for name, field in declared.fields().items()]
    function.__name__ = function.__qualname__ = sent.__name__.lower()
    function.__module__ = "tputrain"
    function.__doc__ = "\n".join([inspect.cleandoc(sent.__doc__ or ""), "", "Args:", *flags])
    signature = inspect.signature(declared).replace(return_annotation=result_type)
    vars(function)["__signature__"] = signature
    return function
