"""Runs the function that `--model_name=FILE.py[:FUNCTION]` names."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hparams import architectures
from hparams.errors import UserError
from tpu_utils import neighbours, storage

_MODULE = "tputrain_user_model"
_DEFAULT_FUNCTION = "build_model"


def find(model_name: str) -> tuple[str, str]:
    """The file's path, and the function's name."""
    path, name = architectures.model_file(model_name) or (model_name, None)
    path, name = storage.absolute(path), name or _DEFAULT_FUNCTION
    if not storage.exists(path) or storage.is_folder(path):
        raise UserError(f"The model's file {path} does not exist. Check --model_name.")
    return path, name


def call(model_name: str, num_classes: int, image_size: int) -> Any:
    path, name = find(model_name)
    with _running(path):
        if not storage.is_remote(path):
            neighbours.refuse_clashes(Path(path))
        module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
        module.__file__ = path
        exec(compile(storage.read_bytes(path), path, "exec"), vars(module))
        function: Any = getattr(module, name, None)
        try:
            inspect.signature(function).bind(num_classes, image_size)
        except TypeError:
            raise UserError(
                f"{path} has no function {name}(num_classes, image_size). Define it to return a "
                "Keras model, or name another with --model_name=FILE.py:FUNCTION."
            ) from None
        return function(num_classes, image_size)


@contextlib.contextmanager
def _running(path: str) -> Iterator[None]:
    """Lets the file import its neighbours, and reports its failure with the line at fault."""
    folder = os.path.dirname(path)
    sys.path.append(folder)  # Last, so that no file there hides a module of ours.
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == path]
        place = f"{path}, line {lines[-1]}" if lines else path
        fix = "Install what it imports" if isinstance(error, ImportError) else "Mend the file"
        raise UserError(f"{place}: {type(error).__name__}: {error}\n{fix}.") from error
    finally:
        sys.path.remove(folder)
