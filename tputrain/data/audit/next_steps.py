"""The commands that apply a review. None of them overwrites a decision or moves an image."""

from __future__ import annotations

import shlex

from input_pipeline.source import Source
from tpu_utils import storage
from tputrain.api.results import NextStep
from tputrain.data.convert import corrections

_IMAGES = "IMAGES"  # Records do not say where their images came from.


def for_image_folder(folder: str, review_path: str, class_names: str | None) -> list[NextStep]:
    own_path = storage.join(folder, corrections.FILE_NAME)
    command = _convert(folder, f"{folder}-data", review_path)
    if class_names:
        command += f" --class_names={shlex.quote(class_names)}"
    if storage.exists(own_path):
        description = (
            f"Add the filled rows to {own_path}, which has decisions already. Or convert with "
            "both files, and train on that --data_dir"
        )
        return [NextStep(description=description, command=command)]

    is_remote = storage.is_remote(folder) or storage.is_remote(review_path)
    copy = "gcloud storage cp" if is_remote else "cp"
    return [
        NextStep(
            description="Copy it into the images' folder, where `train` and `convert` apply it",
            command=f"{copy} -n {shlex.quote(review_path)} {shlex.quote(own_path)}",
        ),
        NextStep(description="Or convert with it, and train on that --data_dir", command=command),
    ]


def for_records(source: Source, review_path: str) -> list[NextStep]:
    folder = source.folder
    if source.manifest is None:
        description = (
            f"Another program wrote these records, so convert the original {_IMAGES} with it. Its "
            "`file` column must name them"
        )
        command = _convert(_IMAGES, f"{folder}-data", review_path)
    else:
        description = "Apply it. Every image keeps its split"
        flags = f"--data_dir={shlex.quote(folder)} --corrections={shlex.quote(review_path)}"
        command = f"tputrain convert {flags} --extend"
    return [NextStep(description=description, command=command)]


def _convert(images: str, data_dir: str, review_path: str) -> str:
    return (
        f"tputrain convert --input={shlex.quote(images)} --data_dir={shlex.quote(data_dir)} "
        f"--corrections={shlex.quote(review_path)}"
    )
