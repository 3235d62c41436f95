"""Requests to train, and to score what was trained."""

from dataclasses import field
from typing import Any

from tputrain.api.arguments import several
from tputrain.api.fields import StrPath, flag
from tputrain.api.requests.base import (
    Augmentable,
    Exporting,
    OfCheckpoint,
    OfRun,
    OnEngine,
    ReadsText,
    Request,
)

_SPLIT = "Such as test; by default validation, else test."


class Recipe(ReadsText):
    """The data, the model and the hyper-parameters."""

    data_dir: StrPath | None = flag(None, "Folder of TFRecords, or of images in class folders.")
    model_name: StrPath | None = flag(None, "Such as resnet50, or FILE.py; else the recipe's.")
    dataset_cfg: str = flag("auto", "The recipe: auto, probe, imagenet, cifar10ft, resnet, ...")
    hparam_str: StrPath | None = flag(None, "Overrides: a.b=1,c.d=2, or the path of a .yaml file.")
    sweeps: StrPath | None = flag(None, "More overrides, applied last.")
    init_from: StrPath | None = flag(None, "Weights: a run, a checkpoint, a folder or hf://REPO.")
    class_names: StrPath | None = flag(None, "Text or JSON file that names others' classes.")
    epochs: float | None = flag(None, "How long to train; the same as train.epochs.")
    batch_size: int | None = flag(None, "Images to a step, over all cores.")
    image_size: int | None = flag(None, "In pixels, for training and evaluation alike.", least=8)
    whole_image: bool | None = flag(None, "Never crop, in training, evaluation or the export.")
    lr: float | None = flag(None, "The peak learning rate itself, whatever the batch size.")


class OnDevice(OnEngine):
    use_tpu: bool | None = flag(None, "Require a TPU, or forbid one; else an attached one is used.")
    tpu: str | None = flag(None, "A TPU's name or grpc:// address, or `local`.")
    tpu_zone: str | None = flag(None, "The named TPU's zone.")
    gcp_project: str | None = flag(None, "The named TPU's project.")
    tpu_job_name: str | None = flag(None, "The TPU workers' job name, where it is not `worker`.")


class _Watching(Request):
    """Upstream gives its trainer and its evaluator the same flags, so both accept these."""

    eval_name: str | None = flag(None, "With --watch: events go to MODEL_DIR/eval_NAME.")
    archive_ckpt: bool = flag(True, "With --watch: keep the best checkpoint in archive/.")
    export_to_tpu: bool = flag(
        False, "Accepted for upstream's sake; it has no effect there either."
    )


class Demo(OnEngine):
    """Draw a small image set, then convert, train, evaluate, export and predict.

    It shows the command for each step, and needs no network."""

    work_dir: StrPath | None = flag(None, "Folder for the demo's files; else a temporary one.")


class Train(_Watching, OnDevice, Exporting, Recipe, OfRun):
    """Train a model, evaluating as it goes.

    Run it again with the same --model_dir to go on."""


class Evaluate(_Watching, OnDevice, Augmentable, Recipe, OfCheckpoint):
    """Score a checkpoint or an export on every example of a split, or follow a running job."""

    split: str | None = flag(None, _SPLIT)
    export_dir: StrPath = flag("", "Score this export, in any format, in place of a checkpoint.")
    watch: bool = flag(False, "Score each new checkpoint until the run ends.")
    csv: StrPath | None = flag(None, "Write each image's file, label and answer to this CSV file.")

    @classmethod
    def command(cls) -> str:
        return "eval"


class Report(ReadsText, OfCheckpoint):
    """Write one self-contained HTML page of a run: curves, classes, mistakes and config.

    Given several runs, it compares them: tputrain report RUN RUN..."""

    runs: Any = field(
        default=(),
        kw_only=False,
        metadata={"doc": "Runs' folders, to compare.", "usage": "[RUN...]"},
    )
    data_dir: StrPath | None = flag(None, "Where the data is, if not where the run read it.")
    split: str | None = flag(None, _SPLIT)
    hparam_str: StrPath | None = flag(None, "Overrides, such as train.ema_decay=0.")
    max_images: int | None = flag(None, "Score only this many of the split's images.")
    output: StrPath | None = flag(None, "The file to write; by default MODEL_DIR/report.html.")

    def __post_init__(self) -> None:
        """`runs` becomes all of them, however they were given."""
        runs = [*several(self.model_dir), *several(self.runs)]
        object.__setattr__(self, "runs", tuple(filter(None, runs)))
        object.__setattr__(self, "model_dir", "")
        super().__post_init__()
