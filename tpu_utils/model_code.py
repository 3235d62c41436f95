"""The code of a user's model: its file and the neighbours that it imports. A run keeps a copy."""

from __future__ import annotations

import posixpath
from typing import NamedTuple

from hparams import architectures
from hparams.errors import UserError
from tpu_utils import neighbours, storage

_DEFAULT_FUNCTION = "build_model"
_ORIGIN = "tputrain-origin.json"  # Beside a copy. It names the file that was copied.


class Code(NamedTuple):
    """Equal for the same code, wherever its file is and whatever that is called."""

    function: str
    source: bytes
    neighbours: dict[str, bytes]  # By their paths from the file's folder.


def find(model_name: str) -> tuple[str, str]:
    """The file's path, and the function's name."""
    path, name = architectures.model_file(model_name) or (model_name, None)
    path, name = storage.absolute(path), name or _DEFAULT_FUNCTION
    if not storage.exists(path) or storage.is_folder(path):
        raise UserError(
            f"The model's file {path} does not exist. Check --model_name.", code="no_model_file"
        )
    return path, name


def read(model_name: str) -> Code:
    path, function = find(model_name)
    return Code(function, storage.read_bytes(path), neighbours.imported_by(path))


def files(model_name: str) -> list[str]:
    """The paths, from its folder, of the files that hold the code."""
    path, _ = find(model_name)
    return [posixpath.basename(path), *neighbours.imported_by(path)]


def origin(path: str) -> str:
    """The user's own file, if `path` is a copy of it. Otherwise `path`."""
    record = storage.join(posixpath.dirname(path), _ORIGIN)
    return storage.read_json(record)["path"] if storage.exists(record) else path


def copy(model_name: str, folder: str) -> str:
    """Returns the model's name for the copy."""
    path, function = find(model_name)
    code, name = read(model_name), posixpath.basename(path)
    contents = {**code.neighbours, name: code.source}
    for relative, content in contents.items():
        storage.write_bytes(storage.join(folder, relative), content)
    target = storage.join(folder, name)
    # What an earlier copy left could be imported in place of a new file or an installed package.
    for relative in neighbours.imported_by(target).keys() - contents.keys():
        storage.remove(storage.join(folder, relative))
    storage.write_json(storage.join(folder, _ORIGIN), {"path": origin(path)})
    return target if function == _DEFAULT_FUNCTION else f"{target}:{function}"
