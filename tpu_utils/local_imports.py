"""Finds the local modules that a user's model file imports: those in the file's own folder."""

from __future__ import annotations

import ast
import functools
import importlib.util
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path

from hparams.errors import UserError
from tpu_utils import installation, storage

_OUR_MODULES = ("main", *installation.PACKAGES)
_NOT_RUN_ON_IMPORT = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


def imported_by(model: str) -> dict[str, bytes]:
    """Returns the source of each local module that the file imports, directly or indirectly.

    The keys are paths relative to the file's folder.
    """
    folder, name = posixpath.split(model)

    @functools.cache
    def list_folder(relative: str) -> list[str]:
        return storage.names_in(storage.join(folder, relative))

    sources = {}
    pending = [name]
    while pending:
        file = pending.pop()
        if file in sources:
            continue
        sources[file] = storage.read_bytes(storage.join(folder, file))
        for module in _imports_in_source(sources[file], file):
            if module[0] not in _OUR_MODULES:
                pending += _module_files(module, list_folder)
    del sources[name]
    return sources


def refuse_clashes(model: Path) -> None:
    """Refuses a model that imports a local module named like one of tputrain's, as `models` is.

    Python would silently import tputrain's module instead.
    """
    folder = model.parent
    if folder.samefile(installation.ROOT):
        return
    sources = {model.name: model.read_bytes(), **imported_by(str(model))}
    for file, source in sources.items():
        for package, *_ in _imports_in_source(source, file):
            clash = _local_module(model, package) if package in _OUR_MODULES else None
            if clash:
                raise UserError(
                    f"{folder / file} imports {package}, but tputrain has a module of that name, "
                    f"which Python would import instead of {clash}. Rename yours, for example to "
                    f"my_{clash.name}, and update the imports.",
                    code="module_name_clash",
                )


def refuse_local_imports(model: Path) -> None:
    """Refuses a model that imports any local module, because a job uploads only the one file."""
    try:
        tree = ast.parse(model.read_bytes(), model)
    except (SyntaxError, ValueError) as error:
        raise UserError(
            f"{model} is not valid Python: {error}. Fix the file.", code="bad_model_file"
        ) from None
    for name, *_ in _imports_in_node(tree, Path(model.name)):
        is_local = model.with_name(f"{name}.py").exists() or model.with_name(name).is_dir()
        if is_local and not importlib.util.find_spec(name):
            raise UserError(
                f"{model} imports {name} from its own folder, but a job uploads only the model's "
                f"file. Move the code that it needs into {model.name}.",
                code="model_imports_sibling",
            )


def _imports_in_source(source: bytes, file: str) -> Iterator[tuple[str, ...]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Running the file reports it.
    yield from _imports_in_node(tree, Path(file))


def _imports_in_node(node: ast.AST, file: Path) -> Iterator[tuple[str, ...]]:
    """Yields the absolute name of everything that the code may import, split at its dots."""
    if isinstance(node, ast.Import):
        yield from (tuple(alias.name.split(".")) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = file.parts[: -node.level] if node.level else ()  # For a relative import.
        if node.module:
            module += tuple(node.module.split("."))
        if module:
            yield from ((*module, alias.name) for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) in _NOT_RUN_ON_IMPORT:
        for child in node.orelse:
            yield from _imports_in_node(child, file)
    else:
        for inner in ast.iter_child_nodes(node):
            yield from _imports_in_node(inner, file)


def _module_files(
    module: tuple[str, ...], list_folder: Callable[[str], list[str]]
) -> Iterator[str]:
    """Yields the local files that Python runs to import `module`, `__init__.py` included."""
    package = ""
    for part in module:
        if f"{part}.py" in list_folder(package):
            yield storage.join(package, f"{part}.py")
        if part not in list_folder(package):
            return
        package = storage.join(package, part)
        if "__init__.py" in list_folder(package):
            yield storage.join(package, "__init__.py")


def _local_module(model: Path, name: str) -> Path | None:
    """Returns the package or the module with this name next to the model's file, if any."""
    package = model.with_name(name)
    if package.is_dir() and any(package.rglob("*.py")):  # A folder of checkpoints is no package.
        return package
    file = model.with_name(f"{name}.py")
    return file if file.is_file() and file != model else None
