"""Runs the function that `--model_name=FILE.py[:FUNCTION]` names."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
import tempfile
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hparams.errors import UserError
from tpu_utils import model_code, neighbours, storage
from tpu_utils.model_code import Code, find

_MODULE = "tputrain_user_model"
_imported_neighbours: list[str] = []  # The names in `sys.modules`, from the last call.


def call(model_name: str, num_classes: int, image_size: int) -> Any:
    path, name = find(model_name)
    code, origin = model_code.read(model_name), model_code.origin(path)
    # A run's copy has only the code. While the user's file is the same, it runs in its own folder,
    # where it finds whatever else it reads, such as weights.
    if _holds(origin, code):
        path = origin
    with _reporting_failure(path, origin), _importing(path, origin, code):
        if not storage.is_remote(path):
            neighbours.refuse_clashes(Path(path))
        module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
        module.__file__ = path
        exec(compile(code.source, path, "exec"), vars(module))
        function: Any = getattr(module, name, None)
        try:
            inspect.signature(function).bind(num_classes, image_size)
        except TypeError:
            raise UserError(
                f"{path} has no function {name}(num_classes, image_size). Define it to return a "
                "Keras model, or name another with --model_name=FILE.py:FUNCTION.",
                code="no_model_function",
            ) from None
        return function(num_classes, image_size)


def _holds(path: str, code: Code) -> bool:
    """Whether a file on this machine has this code. A bucket is not asked: it may be another's."""
    return os.access(path, os.R_OK) and model_code.read(f"{path}:{code.function}") == code


@contextlib.contextmanager
def _importing(path: str, origin: str, code: Code) -> Iterator[None]:
    """Lets the file import its neighbours, as they are today, and not another model's."""
    while _imported_neighbours:
        sys.modules.pop(_imported_neighbours.pop(), None)
    with contextlib.ExitStack() as undo:
        folder = os.path.dirname(path)
        if storage.is_remote(path):
            folder = undo.enter_context(tempfile.TemporaryDirectory())
            for relative, content in code.neighbours.items():
                storage.write_bytes(storage.join(folder, relative), content)
        # Last, so that no file there hides a module of ours; but a copy goes before its original.
        search_path, original_folder = list(sys.path), os.path.dirname(origin)
        if original_folder in sys.path:
            sys.path.insert(sys.path.index(original_folder), folder)
        else:
            sys.path.append(folder)
        undo.callback(setattr, sys, "path", search_path)
        # Bytecode is taken for current after an edit of the same length in the same second.
        undo.callback(setattr, sys, "dont_write_bytecode", sys.dont_write_bytecode)
        sys.dont_write_bytecode = True
        importlib.invalidate_caches()
        undo.callback(_note_neighbours, folder, code, set(sys.modules))
        yield


def _note_neighbours(folder: str, code: Code, modules_before: set[str]) -> None:
    for relative in code.neighbours:
        name = relative.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        # An installed package of the same name comes first, and stays.
        if getattr(sys.modules.get(name), "__file__", None) != os.path.join(folder, relative):
            continue
        package = name.partition(".")[0]
        for each in sys.modules.keys() - modules_before:
            if each.partition(".")[0] == package:
                _imported_neighbours.append(each)


@contextlib.contextmanager
def _reporting_failure(path: str, origin: str) -> Iterator[None]:
    """Names the line at fault."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == path]
        place = f"{path}, line {lines[-1]}" if lines else path
        if path != origin:
            fix = (
                f"This is the run's copy of {origin}, which has changed or gone. Install what it "
                "imports, and put any other files that it reads beside it"
            )
        elif isinstance(error, ImportError):
            fix = "Install what it imports"
        else:
            fix = "Mend the file"
        raise UserError(
            f"{place}: {type(error).__name__}: {error}\n{fix}.", code="model_file_failed"
        ) from error
