"""What a user's model file imports from its own folder."""

from __future__ import annotations

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from hparams.errors import UserError
from tpu_utils import installation

_OURS = ("main", *installation.PACKAGES)
_NOT_RUN_ON_IMPORT = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


def refuse_clashes(model: Path) -> None:
    """Python has one module to a name, so the file would get ours in place of its neighbour."""
    folder = model.parent
    if folder.samefile(installation.ROOT):
        return
    files = [model]
    for file in files:  # Grows by the neighbours that are imported.
        for name in _imports(ast.parse(file.read_bytes(), file), file.relative_to(folder)):
            top = name[0]
            if top not in _OURS:
                files += [path for path in _sources(folder, name) if path not in files]
            elif clash := _module_beside(model, top):
                raise UserError(
                    f"{file} imports {top}, which is both {clash} and a part of tputrain, and "
                    f"would get tputrain's. Rename yours, say to my_{clash.name}, and its imports."
                )


def refuse_any(model: Path) -> None:
    """A file in a bucket cannot import its neighbours, as a local one can."""
    try:
        tree = ast.parse(model.read_bytes(), model)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{model} is not valid Python: {error}. Mend the file.") from None
    for name, *_ in _imports(tree, Path(model.name)):
        is_beside = model.with_name(f"{name}.py").exists() or model.with_name(name).is_dir()
        if is_beside and not importlib.util.find_spec(name):
            raise UserError(
                f"{model} imports its neighbour {name}, and a job takes one file along. "
                f"Move what it needs into {model.name}."
            )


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


def _sources(folder: Path, name: tuple[str, ...]) -> Iterator[Path]:
    """The files below `folder` that importing `name` runs."""
    for part in name:
        yield from filter(Path.is_file, (folder / f"{part}.py", folder / part / "__init__.py"))
        folder /= part


def _module_beside(model: Path, name: str) -> Path | None:
    file, package = model.with_name(f"{name}.py"), model.with_name(name)
    if package.is_dir() and any(package.rglob("*.py")):  # A folder of checkpoints is no package.
        return package
    return file if file.is_file() and file != model else None
