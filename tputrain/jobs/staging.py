"""Stages a job's inputs: copies the local files that the trainer needs to the job's bucket."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from hparams import architectures, overrides
from hparams.errors import UserError
from tpu_utils import buckets, hub, local_imports, model_code, progress, storage
from tputrain.jobs import spec
from training.distillation.location import find_teacher
from training.run import history
from training.run.folder import MODEL_CODE, Run, run_at

_CHECKPOINT_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
# Loading a file of weights also reads these files, if they are in the same folder.
_WEIGHTS_METADATA = ("config.yaml", history.FILE_NAME, hub.CONFIG, hub.PROCESSOR, hub.TOKENIZER)


class Upload(NamedTuple):
    flag: str
    source: str  # A local path, or a model on the Hugging Face Hub.
    url: str


class _Folder(NamedTuple):
    """A folder in the bucket, and the local files that it should hold."""

    url: str
    files: list[Path]


def plan(values: Mapping[str, str], home: str) -> tuple[dict[str, str], list[Upload]]:
    """Returns the flags' values with local paths replaced by URLs, and the uploads needed.

    A URL depends only on the flag and the file's name, so a run that is submitted again sees the
    same settings.
    """
    staged = dict(values)
    uploads = []
    for flag, value in values.items():
        path = _path_in_value(flag, value)
        if not path or path.startswith("gs://"):
            continue
        upload = _plan_upload(flag, path, spec.input_folder(home, flag))
        run_and_checkpoint = _run_to_stage(upload)
        if run_and_checkpoint:
            run, checkpoint = run_and_checkpoint
            has_model_name = flag == "init_from" and "model_name" in values
            _check_run(run, checkpoint, has_model_name)
        else:
            _check_exists(upload)
            if flag == "init_from" and not hub.is_hub(upload.source):
                hub.check_format(upload.source)
        if flag == "model_name":
            local_imports.refuse_local_imports(Path(upload.source))
        staged[flag] = upload.url + value.removeprefix(path)  # Keeps a model's `:function`.
        uploads.append(upload)
    return staged, uploads


def plan_overrides(texts: Sequence[str], home: str) -> tuple[list[str], list[Upload]]:
    """Like `plan`, for the values of --hparam_str. They keep their order."""
    staged = []
    uploads = []
    file_number = 0
    for text in texts:
        if overrides.is_yaml_file(text):
            file_number += 1
            if not text.startswith("gs://"):
                folder = spec.input_folder(home, "hparam_str", file_number)
                upload = _plan_upload("hparam_str", text, folder)
                _check_exists(upload)
                uploads.append(upload)
                text = upload.url
        staged.append(text)
    return staged, uploads


def send(upload: Upload) -> None:
    """Uploads only new and changed files, so an interrupted upload resumes."""
    for folder in _folders(upload):
        _sync(folder)


def _path_in_value(flag: str, value: str) -> str | None:
    """Returns the path that a flag's value starts with, or None if it has no path."""
    if flag == "model_name":
        file_and_function = architectures.model_file(value)
        return file_and_function[0] if file_and_function else None
    if flag == "data_dir":
        return None if value == "null" else value  # `null` means synthetic data.
    if flag in ("init_from", "teacher", "unlabelled_dir", "class_names"):
        return value
    return None


def _plan_upload(flag: str, path: str, folder_url: str) -> Upload:
    is_hub_model = flag in ("init_from", "teacher") and hub.is_hub(path)
    if storage.is_remote(path) and not is_hub_model:
        raise UserError(
            f"A TPU cannot read --{flag}={path}. Copy it to gs://BUCKET/FOLDER.",
            code="unreachable_path",
        )
    source = storage.absolute(path)
    return Upload(flag, source, storage.join(folder_url, hub.base_name(source)))


def _check_exists(upload: Upload) -> None:
    source = upload.source
    is_checkpoint = os.path.exists(f"{source}.index")
    if not (hub.is_hub(source) or os.path.exists(source) or is_checkpoint):
        raise UserError(
            f"There is no {source} on this machine. Check --{upload.flag}.", code="no_such_file"
        )


def _run_to_stage(upload: Upload) -> tuple[Run, str | None] | None:
    """If the flag names one of our runs, returns it, and which checkpoint was named, if any."""
    if upload.flag == "teacher":
        return find_teacher(upload.source)
    return run_at(upload.source) if upload.flag == "init_from" else None


def _check_run(run: Run, checkpoint: str | None, has_model_name: bool) -> None:
    """Checks that the VM will have the run's checkpoint, and the code of its model."""
    run.unread_checkpoint(checkpoint)  # Refuses a checkpoint that does not exist.
    config = run.read().config
    model_name = config.model.model_name
    if has_model_name or not architectures.model_file(model_name):
        return
    if not run.has_model_code(config) and not model_name.startswith("gs://"):
        raise UserError(
            f"{run.folder} has no copy of its model's file. Add --model_name={model_name} to "
            "upload it.",
            code="no_model_file",
        )


def _folders(upload: Upload) -> Iterator[_Folder]:
    run_and_checkpoint = _run_to_stage(upload)
    if run_and_checkpoint:
        run, checkpoint = run_and_checkpoint
        # A checkpoint or an archive lies inside its run's folder, here and in the bucket.
        run_url = upload.url if checkpoint is None else _parent_url(upload.url)
        yield from _run_folders(run, checkpoint, run_url)
        return
    source = Path(hub.fetch(upload.source))
    if source.is_dir():
        yield from _tree_folders(source, upload.url)
    else:
        yield _Folder(_parent_url(upload.url), _with_related_files(source))


def _run_folders(run: Run, checkpoint: str | None, url: str) -> Iterator[_Folder]:
    """Yields a copy of the run with a single checkpoint, which is then its best and its last."""
    prefix = Path(run.unread_checkpoint(checkpoint))
    files = [path for path in prefix.parent.iterdir() if _checkpoint_name(path) == prefix.name]
    for name in ("config.yaml", history.FILE_NAME):
        if Path(run.folder, name).exists():
            files.append(Path(run.folder, name))
    yield _Folder(url, files)
    # The archive is emptied, or an earlier submission's best checkpoint would be loaded instead.
    yield _Folder(storage.join(url, "archive"), [])

    config = run.read().config
    if run.has_model_code(config):
        code_files = [Path(MODEL_CODE, name) for name in model_code.files(config.model.model_name)]
        for folder in sorted({path.parent for path in code_files}):
            files = [Path(run.folder, path) for path in code_files if path.parent == folder]
            yield _Folder(storage.join(url, *folder.parts), files)


def _tree_folders(root: Path, url: str) -> Iterator[_Folder]:
    """Yields a folder and all of its subfolders, without hidden files."""
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files = [Path(folder, name) for name in names if not name.startswith(".")]
        yield _Folder(storage.join(url, *Path(folder).relative_to(root).parts), files)


def _with_related_files(source: Path) -> list[Path]:
    """Returns the file, and for weights also the checkpoint's other parts and the metadata."""
    name = _checkpoint_name(source)
    is_weights = source.suffix == ".safetensors" or source.with_name(f"{name}.index").exists()
    if not is_weights:
        return [source]
    return [
        path
        for path in source.parent.iterdir()
        if _checkpoint_name(path) == name or path.name in _WEIGHTS_METADATA
    ]


def _checkpoint_name(path: Path) -> str:
    """For example, model.ckpt-5 for model.ckpt-5.index. Other files keep their names."""
    return _CHECKPOINT_SUFFIX.sub("", path.name)


def _parent_url(url: str) -> str:
    return url.rpartition("/")[0]


def _sync(folder: _Folder) -> None:
    """Makes the bucket's folder hold exactly these files."""
    remote = buckets.open_folder(folder.url)
    checksums = remote.checksums()
    for stale_name in checksums.keys() - {path.name for path in folder.files}:
        remote.delete(stale_name)  # Or an earlier submission's shards would be read too.

    def upload_if_changed(path: Path) -> None:
        checksum = buckets.crc32c(str(path))
        if checksums.get(path.name) != checksum:
            remote.upload(str(path), path.name, checksum)

    with ThreadPoolExecutor(8) as pool, progress.bar("Staging", len(folder.files), "file") as bar:
        for _ in pool.map(upload_if_changed, folder.files):
            bar.update()
