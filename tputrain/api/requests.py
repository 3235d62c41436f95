"""What each use case takes. A field is both a flag and a keyword argument, and a docstring is
both the command's help and the function's."""

import io
import os
from collections.abc import Iterable
from dataclasses import field
from typing import Any, TypeVar

from tputrain.api.fields import Frozen, StrPath, flag

R = TypeVar("R", bound="Request")
_SPLIT = "Such as test; by default validation, else test."
_IMAGES = "Files or folders; in Python also files' bytes, Pillow images and arrays."
_RUNTIME = "The VM's image; by default the one that suits the TPU."


def _several(value: Any) -> tuple:
    """One path or image stands for a list of one. An open file stands for its content."""
    is_one = isinstance(value, str | bytes | bytearray | io.IOBase) or getattr(
        value, "ndim", 0
    ) in (2, 3)
    items = value if isinstance(value, Iterable) and not is_one else [value]
    return tuple(
        os.fspath(x) if isinstance(x, os.PathLike) else x.read() if isinstance(x, io.IOBase) else x
        for x in items
    )


class Request(Frozen):
    verbose: bool = flag(False, "Show TensorFlow's logs, and the traceback of an error.")

    def __post_init__(self) -> None:
        """None stands for the default, and a path object for its text."""
        for name, value in vars(self).items():
            if value is None:
                object.__setattr__(self, name, self.fields()[name].default)
            elif isinstance(value, os.PathLike):
                object.__setattr__(self, name, os.fspath(value))

    def given(self) -> dict[str, Any]:
        """The values that are not the defaults."""
        return {k: value for k, value in vars(self).items() if value != self.fields()[k].default}

    def command_line(self) -> list[str]:
        """The words after `tputrain` that make this request."""
        words = [name for name, request in COMMANDS.items() if request is type(self)]
        for name, value in sorted(self.given().items()):
            if not self.fields()[name].kw_only:
                words += [value] if isinstance(value, str) else value
            else:
                words.append(f"--{name}={value}")
        return words

    def narrowed(self, other: type[R], **changes: Any) -> R:
        """The request of another kind, with the values that the two share."""
        return other(**{k: v for k, v in vars(self).items() if k in other.fields()} | changes)


class _Text(Request):
    encoding: str | None = flag(None, "Of names and text that are not Unicode, such as shift_jis.")


class _Engine(Request):
    engine: str = flag("auto", "What runs the steps.", choices=("auto", "estimator", "strategy"))


class Recipe(_Text):
    """The data, the model and the hyper-parameters."""

    data_dir: StrPath | None = flag(None, "Folder of TFRecords, or of images in class folders.")
    model_name: StrPath | None = flag(None, "Such as resnet50, or FILE.py; else the recipe's.")
    dataset_cfg: str = flag("auto", "The recipe: auto, imagenet, cifar10ft, resnet, ...")
    hparam_str: StrPath | None = flag(None, "Overrides: a.b=1,c.d=2, or the path of a .yaml file.")
    sweeps: StrPath | None = flag(None, "More overrides, applied last.")
    init_from: StrPath | None = flag(None, "Weights: a run, a checkpoint, a folder or hf://REPO.")
    class_names: StrPath | None = flag(None, "Text or JSON file that names others' classes.")
    epochs: float | None = flag(None, "How long to train; the same as train.epochs.")
    batch_size: int | None = flag(None, "Images to a step, over all cores.")
    image_size: int | None = flag(None, "In pixels, for training and evaluation alike.", least=8)
    lr: float | None = flag(None, "The peak learning rate itself, whatever the batch size.")


class OnDevice(_Engine):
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


class _OfRun(Request):
    model_dir: StrPath = flag("", "The run's folder: its checkpoints, config and metrics.")


class _Checkpoint(_OfRun):
    checkpoint: str | int = flag("last", "last, best, or a step.")


class _Exporting(Request):
    export_dir: StrPath = flag("", "Folder for exports; each gets a numbered folder in it.")
    export_format: str = flag(
        "saved_model", "The format.", choices=("saved_model", "tflite", "keras")
    )


class Demo(_Engine):
    """Draw a small image set, then convert, train, evaluate, export and predict.

    It shows the command for each step, and needs no network."""

    work_dir: StrPath | None = flag(None, "Folder for the demo's files; else a temporary one.")


class Convert(_Text):
    """Turn labelled images into shuffled, sharded TFRecords and a manifest.

      tputrain convert --input=photos --data_dir=data
      tputrain convert --input=photos --labels=labels.csv --data_dir=gs://BUCKET/data

    If it is interrupted, run it again."""

    input: StrPath = flag("", "A folder, tar or zip of images; an .npz file; CIFAR or MNIST files.")
    data_dir: StrPath = flag("", "A new or empty folder for the records: local, gs:// or s3://.")
    labels: StrPath | None = flag(None, "A CSV of files and labels, or one label a line.")
    class_names: StrPath | None = flag(None, "Text or JSON file that names the classes, in order.")
    split: str | None = flag(None, "Percentages to draw, such as 80/10/10; else its own, or 80/20.")
    resplit: bool = flag(False, "Pool the input's own splits and draw new ones.")
    num_shards: int | None = flag(None, "Training shards; other splits get theirs in proportion.")
    max_side: int | None = flag(None, "Shrink images whose longer side is over this many pixels.")
    seed: int = flag(0, "Decides the split and the order of the records.", least=0)
    coarse_labels: bool = flag(False, "Take CIFAR-100's 20 superclasses as the classes.")
    pixel_range: str | None = flag(None, "LOW,HIGH: black and white in arrays and deep files.")


class Inspect(Recipe):
    """Count a data set, find its problems, and preview what the model receives.

    It decodes every image, and fails if a problem would end a run. With --preview, give it
    `train`'s data, model and recipe flags."""

    sample: bool = flag(False, "Read only a small part of each split that a run would use.")
    preview: StrPath | None = flag(None, "A .png file to draw the first training images in.")
    tpu_type: str | None = flag(None, "Preview the recipe as for this TPU, such as v4-8.")


class Train(_Watching, OnDevice, _Exporting, Recipe, _OfRun):
    """Train a model, evaluating as it goes.

    Run it again with the same --model_dir to go on."""


class Evaluate(_Watching, OnDevice, Recipe, _Checkpoint):
    """Score a checkpoint on every example of a split, or follow a running job."""

    split: str | None = flag(None, _SPLIT)
    watch: bool = flag(False, "Score each new checkpoint until the run ends.")
    csv: StrPath | None = flag(None, "Write each image's file, label and answer to this CSV file.")


class Export(_Engine, _Text, _Exporting, _Checkpoint):
    """Write a run's checkpoint, or published weights, as a new version for serving."""

    init_from: StrPath | None = flag(None, "Weights to serve as they are, in place of --model_dir.")
    class_names: StrPath | None = flag(None, "Text or JSON file that names the classes, in order.")
    hparam_str: StrPath | None = flag(None, "Overrides, such as train.ema_decay=0.")
    image_size: int | None = flag(None, "In pixels; by default the run's evaluation size.", least=8)


class Predict(Request):
    """Classify image files, or the images in folders, with the newest export."""

    images: Any = field(
        default=(), kw_only=False, metadata={"doc": _IMAGES, "usage": "FILE_OR_FOLDER..."}
    )
    export_dir: StrPath = flag("", "The folder that `export` wrote to, or one version in it.")
    top_k: int = flag(1, "How many classes to give for each image.")
    csv: StrPath | None = flag(None, "Also write the answers to this CSV file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "images", _several(self.images))


class Load(Request):
    """Keep an export in memory, to answer `Predict` requests."""

    export_dir: StrPath = flag("", "The folder that `export` wrote to, or one version in it.")


class Report(_Text, _Checkpoint):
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
        runs = [*_several(self.model_dir), *_several(self.runs)]
        object.__setattr__(self, "runs", tuple(filter(None, runs)))
        object.__setattr__(self, "model_dir", "")
        super().__post_init__()


class Preflight(Train):
    """Check, without a TPU, that a run will compile and fit on one.

    It takes `train`'s flags. It looks at the plan and the data, runs one step on the CPU, and
    compiles the steps with the TPU's own compiler, which --install_compiler sets up."""

    tpu_type: str = flag("", "The TPU to check for, such as v4-8 or v5e-16.")
    runtime_version: str | None = flag(None, _RUNTIME)
    find_batch_size: bool = flag(False, "Search for the largest batch that fits.")
    install_compiler: bool = flag(False, "Download the TPU compiler into its own environment.")
    target_rate: int | None = flag(None, "Images/s that the hosts must supply; else 1,000 a core.")


class Benchmark(Recipe):
    """Run the training input pipeline alone, and say what an image costs the host."""

    tpu_type: str | None = flag(None, "Take the recipe as for this TPU, such as v4-8, not a CPU.")
    target_rate: int = flag(10_000, "Images/s that the hosts must supply.")
    seconds: int = flag(10, "How long to measure for.")


class Job(Train):
    """Run training on a Cloud TPU VM, through gcloud: submit, status, logs, stop.

    submit   Run preflight, stage the files, rent a TPU, train, and replace a preempted TPU.
             It takes `train`'s flags. The TPU trains, and deletes itself, without this machine.
    status   Show where a job stands. With --watch, supervise it from this machine.
    logs     Give its output so far.
    stop     End it with a checkpoint, and delete its TPU."""

    action: str = field(
        default="",
        kw_only=False,
        metadata={"doc": "See above.", "usage": "submit|status|logs|stop"},
    )
    name: str = flag("", "The job's name: lower-case letters, digits and hyphens.")
    tpu_type: str = flag("", "The TPU to rent, such as v4-8 or v5e-16.")
    spot: bool = flag(False, "Rent a spot TPU: cheaper, and may be preempted.")
    queued: bool = flag(True, "Wait in line for the TPU; --noqueued fails if none is free.")
    service_account: str | None = flag(None, "The VM's account; by default Compute Engine's.")
    runtime_version: str | None = flag(None, _RUNTIME)
    max_restarts: int = flag(5, "How often to go on after a preemption.", least=0)
    max_hours: float = flag(24.0, "End the job this long after submitting it, waiting included.")
    poll_seconds: float = flag(30.0, "Time between looks at the job, here and on the VM.")
    watch: bool | None = flag(None, "Supervise until the job ends: on for submit, off for status.")
    dry_run: bool = flag(False, "Give the commands; upload and rent nothing.")
    preflight: bool = flag(True, "Run `preflight` first; --nopreflight does not.")


COMMANDS: dict[str, type[Request]] = {
    **{"demo": Demo, "convert": Convert, "inspect": Inspect, "train": Train, "eval": Evaluate},
    **{"export": Export, "predict": Predict, "report": Report, "preflight": Preflight},
    **{"benchmark": Benchmark, "job": Job},
}
