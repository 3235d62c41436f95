"""Reads and copies the code of a user's model: its file, and the local modules that it imports."""

from __future__ import annotations

import posixpath
from typing import NamedTuple

from hparams import architectures
from hparams.errors import UserError
from tpu_utils import local_imports, storage

_DEFAULT_FUNCTION = "build_model"
_ORIGIN = "tputrain-origin.json"  # Written next to a copy. It holds the original file's path.


class Code(NamedTuple):
    """A model's code. Two are equal if their content is, whatever the model file's path."""

    function: str
    source: bytes
    neighbours: dict[str, bytes]  # The local modules, by path relative to the model's folder.


def find(model_name: str) -> tuple[str, str]:
    """Returns the absolute path and the function name for `FILE.py[:FUNCTION]`."""
    path, function = architectures.model_file(model_name) or (model_name, None)
    path = storage.absolute(path)
    if not storage.exists(path) or storage.is_folder(path):
        raise UserError(
            f"The model's file {path} does not exist. Check --model_name.", code="no_model_file"
        )
    return path, function or _DEFAULT_FUNCTION


def read(model_name: str) -> Code:
    path, function = find(model_name)
    return Code(function, storage.read_bytes(path), local_imports.imported_by(path))


def files(model_name: str) -> list[str]:
    """Returns the paths of the model's source files, relative to its folder."""
    path, _ = find(model_name)
    return [posixpath.basename(path), *local_imports.imported_by(path)]


def origin(path: str) -> str:
    """Returns the path of the user's original file if `path` is a copy, and `path` otherwise."""
    record = storage.join(posixpath.dirname(path), _ORIGIN)
    return storage.read_json(record)["path"] if storage.exists(record) else path


def copy(model_name: str, folder: str) -> str:
    """Copies the model's source files into `folder`. Returns the --model_name of the copy."""
    path, function = find(model_name)
    code = read(model_name)
    name = posixpath.basename(path)
    contents = {**code.neighbours, name: code.source}
    for relative, content in contents.items():
        storage.write_bytes(storage.join(folder, relative), content)
    target = storage.join(folder, name)
    # Files left by an earlier copy could shadow a new file or an installed package.
    for relative in local_imports.imported_by(target).keys() - contents.keys():
        storage.remove(storage.join(folder, relative))
    storage.write_json(storage.join(folder, _ORIGIN), {"path": origin(path)})
    return target if function == _DEFAULT_FUNCTION else f"{target}:{function}"
