"""Makes a request's class into a function, with its signature and its documentation."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tputrain.api.child import Child
from tputrain.api.requests import Request

P = ParamSpec("P")
T = TypeVar("T")


def function_for(request: Callable[P, Request], result: type[T]) -> Callable[P, T]:
    def function(*arguments: P.args, **keywords: P.kwargs) -> T:
        asked = request(*arguments, **keywords)
        with contextlib.closing(Child()) as child:
            return child.call(asked)

    kind: Any = request
    described = [f"    {name}: {field.metadata['doc']}" for name, field in kind.fields().items()]
    function.__name__ = function.__qualname__ = kind.__name__.lower()
    function.__module__ = "tputrain"
    function.__doc__ = "\n".join([inspect.cleandoc(kind.__doc__), "", "Args:", *described])
    signature = inspect.signature(kind).replace(return_annotation=result)
    vars(function)["__signature__"] = signature
    return function
