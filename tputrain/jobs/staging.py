"""Copies to the bucket what the trainer needs and only this machine has."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from hparams import architectures, overrides
from hparams.errors import UserError
from tpu_utils import buckets, hub, model_code, neighbours, progress, storage
from training.run import history
from training.run.folder import MODEL_CODE, Run, run_at

_CHECKPOINT_FILE = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
# Weights are read along with those of these that lie beside them.
_COMPANIONS = ("config.yaml", history.FILE_NAME, hub.CONFIG, hub.PROCESSOR)


class Upload(NamedTuple):
    source: str
    url: str


def plan(values: Mapping[str, str], home: str) -> tuple[dict[str, str], list[Upload]]:
    """The flags' values as the VM must see them, and the uploads that make them true.

    An address depends on the file's name alone, so a run that is submitted again finds its
    settings unchanged.
    """
    staged, uploads = dict(values), []
    for flag, value in values.items():
        path, suffix = _path_in(flag, value)
        if not path or path.startswith("gs://"):
            continue
        if storage.is_remote(path) and not (flag == "init_from" and hub.is_hub(path)):
            raise UserError(
                f"A TPU cannot read --{flag}={value}. Copy it to gs://BUCKET/FOLDER.",
                code="unreachable_path",
            )
        source = storage.absolute(path)
        ours = run_at(source) if flag == "init_from" else None
        if ours:
            _check_run(*ours, has_model_name="model_name" in values)
        elif not (
            hub.is_hub(source) or os.path.exists(source) or os.path.exists(f"{source}.index")
        ):
            raise UserError(
                f"There is no {source} on this machine. Check --{flag}.", code="no_such_file"
            )
        if flag == "model_name":
            neighbours.refuse_any(Path(source))
        url = storage.join(home, "inputs", flag, os.path.basename(source))
        staged[flag] = url + suffix
        uploads.append(Upload(source, url))
    return staged, uploads


def send(upload: Upload) -> None:
    """Sends only the files that the bucket lacks, so it goes on where it stopped."""
    for url, paths in _folders(upload):
        _mirror(paths, buckets.open_folder(url))


def _path_in(flag: str, value: str) -> tuple[str | None, str]:
    """The path in a flag's value, if it has one, and what follows it."""
    if flag == "model_name" and (file := architectures.model_file(value)):
        return file[0], value.removeprefix(file[0])
    if flag == "hparam_str" and overrides.is_yaml_file(value):
        return value, ""
    if flag in ("init_from", "class_names") or (flag == "data_dir" and value != "null"):
        return value, ""
    return None, ""


def _check_run(run: Run, which: str | None, has_model_name: bool) -> None:
    run.unread_checkpoint(which)
    config = run.read().config
    name = config.model.model_name
    is_out_of_reach = not (run.has_model_code(config) or name.startswith("gs://"))
    if architectures.model_file(name) and is_out_of_reach and not has_model_name:
        raise UserError(
            f"{run.folder} has no copy of its model's file. Add --model_name={name} to stage it.",
            code="no_model_file",
        )


def _run_folders(run: Run, which: str | None, url: str) -> Iterator[tuple[str, list[Path]]]:
    """A run with one checkpoint, which is thus its model, its best and its last."""
    # The address of an archive or of a checkpoint lies inside that of its run.
    root = url if which is None else url.rpartition("/")[0]
    records = [Path(run.folder, name) for name in ("config.yaml", history.FILE_NAME)]
    prefix = Path(run.unread_checkpoint(which))
    files = [path for path in prefix.parent.iterdir() if _prefix_of(path) == prefix.name]
    yield root, files + [path for path in records if path.exists()]
    yield storage.join(root, "archive"), []  # An earlier submission's best would be the model.
    config = run.read().config
    if run.has_model_code(config):
        code = [Path(MODEL_CODE, name) for name in model_code.files(config.model.model_name)]
        for folder in sorted({path.parent for path in code}):
            paths = [Path(run.folder, path) for path in code if path.parent == folder]
            yield storage.join(root, *folder.parts), paths


def _prefix_of(path: Path) -> str:
    return _CHECKPOINT_FILE.sub("", path.name)


def _folders(upload: Upload) -> Iterator[tuple[str, list[Path]]]:
    is_weights = upload.url.split("/")[-2] == "init_from"
    ours = run_at(upload.source) if is_weights else None
    if ours:
        yield from _run_folders(*ours, upload.url)
        return
    source = Path(hub.fetch(upload.source))
    if source.is_dir():
        for folder, subfolders, names in os.walk(source, followlinks=True):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            url = storage.join(upload.url, *Path(folder).relative_to(source).parts)
            yield url, [Path(folder, name) for name in names if not name.startswith(".")]
        return
    paths = [source]
    prefix = _prefix_of(source)
    if source.suffix == ".safetensors" or source.with_name(f"{prefix}.index").exists():
        paths = [
            path
            for path in source.parent.iterdir()
            if _prefix_of(path) == prefix or path.name in _COMPANIONS
        ]
    yield upload.url.rpartition("/")[0], paths


def _mirror(paths: list[Path], folder: buckets.Folder) -> None:
    present = folder.checksums()
    for stale in present.keys() - {path.name for path in paths}:
        folder.delete(stale)  # An earlier submission's shards would be read along with these.

    def send_file(path: Path) -> None:
        checksum = buckets.crc32c(str(path))
        if present.get(path.name) != checksum:
            folder.upload(str(path), path.name, checksum)

    with ThreadPoolExecutor(8) as pool, progress.bar("Staging", len(paths), "file") as bar:
        for _ in pool.map(send_file, paths):
            bar.update()
