"""What a user's model file imports from its own folder."""

from __future__ import annotations

import ast
import functools
import importlib.util
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path

from hparams.errors import UserError
from tpu_utils import installation, storage

_OURS = ("main", *installation.PACKAGES)
_NOT_RUN_ON_IMPORT = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


def imported_by(model: str) -> dict[str, bytes]:
    """The neighbours that the file imports, directly or not, by their paths from its folder."""
    folder, name = posixpath.split(model)
    names_in = functools.cache(lambda relative: storage.names_in(storage.join(folder, relative)))
    found, waiting = {}, [name]
    while waiting:
        file = waiting.pop()
        if file in found:
            continue
        found[file] = storage.read_bytes(storage.join(folder, file))
        for module in _imports_in(found[file], file):
            if module[0] not in _OURS:
                waiting += _sources(module, names_in)
    del found[name]
    return found


def refuse_clashes(model: Path) -> None:
    """Python has one module to a name, so the file would get ours in place of its neighbour."""
    folder = model.parent
    if folder.samefile(installation.ROOT):
        return
    for file, source in {model.name: model.read_bytes(), **imported_by(str(model))}.items():
        for top, *_ in _imports_in(source, file):
            clash = _module_beside(model, top) if top in _OURS else None
            if clash:
                raise UserError(
                    f"{folder / file} imports {top}, which is both {clash} and a part of tputrain, "
                    f"and would get tputrain's. Rename yours, say to my_{clash.name}, and its "
                    "imports.",
                    code="module_name_clash",
                )


def refuse_any(model: Path) -> None:
    """A job stages the model's file alone."""
    try:
        tree = ast.parse(model.read_bytes(), model)
    except (SyntaxError, ValueError) as error:
        raise UserError(
            f"{model} is not valid Python: {error}. Mend the file.", code="bad_model_file"
        ) from None
    for name, *_ in _imports(tree, Path(model.name)):
        is_beside = model.with_name(f"{name}.py").exists() or model.with_name(name).is_dir()
        if is_beside and not importlib.util.find_spec(name):
            raise UserError(
                f"{model} imports its neighbour {name}, and a job takes one file along. "
                f"Move what it needs into {model.name}.",
                code="model_imports_sibling",
            )


def _imports_in(source: bytes, file: str) -> Iterator[tuple[str, ...]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Running the file reports it.
    yield from _imports(tree, Path(file))


def _imports(node: ast.AST, file: Path) -> Iterator[tuple[str, ...]]:
    """The absolute names, split at their dots, of what the code may import."""
    if isinstance(node, ast.Import):
        yield from (tuple(alias.name.split(".")) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        package = file.parts[: -node.level] if node.level else ()
        if module := (*package, *(node.module.split(".") if node.module else ())):
            yield from ((*module, alias.name) for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) in _NOT_RUN_ON_IMPORT:
        for child in node.orelse:
            yield from _imports(child, file)
    else:
        for inner in ast.iter_child_nodes(node):
            yield from _imports(inner, file)


def _sources(module: tuple[str, ...], names_in: Callable[[str], list[str]]) -> Iterator[str]:
    """The files that importing `module` runs. `names_in` lists a folder."""
    package = ""
    for part in module:
        if f"{part}.py" in names_in(package):
            yield storage.join(package, f"{part}.py")
        if part not in names_in(package):
            return
        package = storage.join(package, part)
        if "__init__.py" in names_in(package):
            yield storage.join(package, "__init__.py")


def _module_beside(model: Path, name: str) -> Path | None:
    file, package = model.with_name(f"{name}.py"), model.with_name(name)
    if package.is_dir() and any(package.rglob("*.py")):  # A folder of checkpoints is no package.
        return package
    return file if file.is_file() and file != model else None
