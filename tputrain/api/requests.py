"""Declares each command's arguments. A field is both a flag and a keyword argument, and a docstring
is the help of both. `tputrain/commands/name.py` runs the request `Name`.
"""

from dataclasses import field
from typing import Any, cast

from tputrain.api import results
from tputrain.api.arguments import as_tuple, dictionaries_as_pairs, read_images
from tputrain.api.base import ConfigOverrides, OnMetrics, Request, StrPath, StrPaths, Texts, flag
from tputrain.api.errors import UserError
from tputrain.api.functions import command

# The functions that `tputrain` offers.
__all__ = [
    "audit",
    "benchmark",
    "convert",
    "demo",
    "evaluate",
    "export",
    "inspect",
    "job",
    "label",
    "models",
    "predict",
    "preflight",
    "report",
    "search",
    "serve",
    "train",
]

# The headings of --help.
DATA = "Data"
MODEL = "Model"
TRAINING = "Training"
DEVICE = "Device"
EXPORT = "Export"
OUTPUT = "Output"
SPLITS = "Splits and groups"
LABELS = "Labels and classes"
RECORDS = "Images and records"
QUANTISING = "Quantising"
CALIBRATION = "Calibration"
LIMITS = "Limits"
RENTING = "Renting"
CHECKS = "Checks"

_DATA_DIR = "A folder of TFRecords, or of images in class folders."
_BACKBONE_SIZE = "The backbone's image size in pixels, or HEIGHTxWIDTH. Smaller is quicker."
_CLASS_NAMES = "A text or JSON file with the class names, for data that has none."
_EXPORT_TO_READ = "The folder that `export` wrote to, or one version in it."
_SPLIT = "The split to score, such as test. Default: validation, or else test."
_USE_TPU = "Require a TPU. --nouse_tpu forbids one. Default: use one if it is attached."


# Flags that several commands share.


class ReadsText(Request):
    encoding: str | None = flag(
        None,
        "The encoding of text files and file names that are not Unicode, such as shift_jis.",
        group=DATA,
        key="data.encoding",
    )


class TakesOverrides(ReadsText):
    hparam_str: ConfigOverrides | None = flag(
        None, "Config overrides, as a.b=1,c.d=2 or the path of a .yaml file. Later ones win."
    )

    def __post_init__(self) -> None:
        if self.hparam_str is not None:
            object.__setattr__(self, "hparam_str", dictionaries_as_pairs(self.hparam_str))
        super().__post_init__()


class OnEngine(Request):
    engine: str = flag(
        "auto",
        "The engine that runs the model.",
        group=DEVICE,
        choices=("auto", "estimator", "strategy", "jax"),
    )


class OnDevice(OnEngine):
    use_tpu: bool | None = flag(None, _USE_TPU, group=DEVICE)
    tpu: str | None = flag(None, "A TPU's name or grpc:// address, or `local`.", group=DEVICE)
    tpu_zone: str | None = flag(None, "The TPU's zone.", group=DEVICE)
    gcp_project: str | None = flag(None, "The TPU's project.", group=DEVICE)
    tpu_job_name: str | None = flag(
        None, "The job name of the TPU's workers, if it is not `worker`.", group=DEVICE
    )


class OfRun(Request):
    model_dir: StrPath = flag("", "The run's folder, for its checkpoints, config and metrics.")


class OfCheckpoint(OfRun):
    checkpoint: str | int | None = flag(
        None,
        "last, best, or a step. Default: the best on validation, or else the last.",
        group=MODEL,
    )


class WithTta(Request):
    tta: bool = flag(
        False,
        "Test-time augmentation: average over each image and its mirror image.",
        group=MODEL,
        key="eval.tta",
    )


class Exporting(Request):
    export_dir: StrPath = flag(
        "", "The folder for exports. Each gets a numbered folder in it.", group=EXPORT
    )
    export_format: str = flag(
        "saved_model",
        "The export's format.",
        group=EXPORT,
        choices=("saved_model", "onnx", "tflite", "keras", "safetensors"),
    )


class RecipeFlags(TakesOverrides):
    """The data, the model and the hyperparameters."""

    data_dir: StrPath | None = flag(None, _DATA_DIR, group=DATA, key="data.data_dir")
    class_names: StrPath | None = flag(None, _CLASS_NAMES, group=DATA)
    model_name: StrPath | None = flag(
        None,
        "The architecture, such as resnet50, or your own FILE.py. Default: the recipe's.",
        group=MODEL,
        key="model.model_name",
    )
    init_from: StrPath | None = flag(
        None,
        "The weights to start from: hf://REPO, a folder, a run or a checkpoint.",
        group=MODEL,
        key="train.ft_init_ckpt",
    )
    image_size: str | int | None = flag(
        None,
        "The image size for training and evaluation, in pixels: 224, or HEIGHTxWIDTH.",
        group=MODEL,
        key="eval.isize",
    )
    whole_image: bool | None = flag(
        None,
        "Never crop images, in training, evaluation or the export.",
        group=MODEL,
        key="data.whole_image",
    )
    dataset_cfg: str = flag(
        "auto",
        "The training recipe: auto, probe (frozen weights), imagenet, cifar10ft, resnet, ... The "
        "flag's name comes from google/automl's trainer.",
        group=TRAINING,
    )
    epochs: float | None = flag(None, "How long to train.", group=TRAINING, key="train.epochs")
    batch_size: int | None = flag(
        None, "The global batch size, over all cores.", group=TRAINING, key="train.batch_size"
    )
    lr: float | None = flag(
        None, "The peak learning rate. It is not scaled by the batch size.", group=TRAINING
    )


# The commands.


class Demo(OnEngine):
    """Generate a few synthetic images, then convert, train, evaluate, export and predict.

    It shows the command for each step, and needs no network."""

    example = "tputrain demo"
    main_flags = ["work_dir"]

    work_dir: StrPath | None = flag(
        None, "The folder for the demo's files. Default: a temporary one."
    )


demo = command(Demo, results.DemoRun)


class Convert(ReadsText):
    """Turn labelled images into shuffled, sharded TFRecords and a manifest.

    A column is given by its header, or by its number from 1. If it is interrupted, run it again."""

    example = "tputrain convert --input=photos --labels=labels.csv --data_dir=data"
    main_flags = ["input", "data_dir", "labels", "split", "dry_run"]

    input: StrPaths = flag(
        "",
        "A folder, archive, https:// address or hf://datasets/OWNER/NAME of images, or Parquet, "
        ".npz, CIFAR or MNIST files.",
    )
    data_dir: StrPath = flag("", "A new or empty folder for the records: local, gs:// or s3://.")
    labels: StrPaths | None = flag(
        None,
        "A table of images and their labels (CSV, JSON, .xlsx and more), a list of labels, or none "
        "for `train --unlabelled_dir`.",
    )
    dry_run: bool = flag(False, "Show how the input is read, and write nothing.")
    extend: bool = flag(
        False, "Add new images and corrections to a converted --data_dir.", group=OUTPUT
    )
    overwrite: bool = flag(
        False, "Replace the conversion in --data_dir, once the new one is complete.", group=OUTPUT
    )
    exclude: Texts | None = flag(
        None, "Leave out what fits this .gitignore pattern, such as '*_mask.png'.", group=DATA
    )
    partial: bool = flag(False, "Convert a data set of which some shards are missing.", group=DATA)
    checksum: Texts | None = flag(
        None, "The SHA-256 of each https:// --input, in the same order.", group=DATA
    )
    beam_options: str | None = flag(
        None, "Apache Beam's flags, to check and write the images on that runner.", group=OUTPUT
    )

    class_names: StrPath | None = flag(
        None, "A text, table or JSON file that names the classes, or none.", group=LABELS
    )
    class_names_column: str | None = flag(
        None, "The column of --class_names that has the names, or none.", group=LABELS
    )
    merge_classes: bool | None = flag(
        None, "Make one class of the ids that share a name in --class_names.", group=LABELS
    )
    class_from: str | None = flag(
        None,
        "Where a path has its class: a folder level from 1, several levels as in 1/2, parent, "
        "name, or a regex with a group.",
        group=LABELS,
    )
    file_column: str | None = flag(None, "The column that names the images.", group=LABELS)
    file_template: str | None = flag(
        None, "Turns a cell of that column into a file name, such as '{}_green.png'.", group=LABELS
    )
    file_ids: StrPath | None = flag(
        None, "A table of ids and file names, if the labels name images by id.", group=LABELS
    )
    label_column: Texts | None = flag(
        None, "The column of labels, or a one-hot column of one class.", group=LABELS
    )
    label_separator: str | None = flag(
        None, "The separator between labels in one cell: any text, space, or none.", group=LABELS
    )
    label_pattern: str | None = flag(
        None, "A regex whose matches in a cell are its labels.", group=LABELS
    )
    no_label: Texts | None = flag(
        None, "A label that means no class, such as 'No Finding'.", group=LABELS
    )
    missing_values: Texts | None = flag(
        None, "A cell that means that the label is not known, such as NA, or none.", group=LABELS
    )
    presence_column: str | None = flag(
        None, "The column in which 0 says that the row's label is absent, or none.", group=LABELS
    )
    multi_label: bool | None = flag(
        None, "Whether an image may have several labels. If not, it is left out.", group=LABELS
    )
    unlabelled: str | None = flag(
        None,
        "What to do with images without labels: skip them, keep those with a blank cell, or keep "
        "those with no row too.",
        group=LABELS,
        choices=("skip", "keep", "keep_all"),
    )
    first_id: int | None = flag(
        None, "The number that the labels use for the first class.", group=LABELS, minimum=0
    )
    drop_empty_classes: bool | None = flag(
        None, "Leave out classes that have no image.", group=LABELS
    )
    coarse_labels: bool = flag(False, "Use CIFAR-100's 20 superclasses.", group=LABELS)
    weight_column: str | None = flag(None, "The column of sample weights, or none.", group=LABELS)
    corrections: StrPaths | None = flag(
        None, "A CSV of files to relabel or exclude, as tputrain-corrections.csv is.", group=LABELS
    )

    split: str | None = flag(
        None, "Percentages of a random split, such as 80/10/10. Default: the input's own, or 80/20."
    )
    resplit: bool = flag(
        False, "Split at random, whatever splits the input or --data_dir has.", group=SPLITS
    )
    seed: int = flag(0, "The seed of the split and of the records' order.", group=SPLITS, minimum=0)
    split_list: StrPaths | None = flag(
        None, "A list of one split's files, or a table of files and splits.", group=SPLITS
    )
    split_column: str | None = flag(None, "The column of splits, or none.", group=SPLITS)
    split_values: str | None = flag(
        None, "What that column's values mean, such as '0=validation,*=train'.", group=SPLITS
    )
    group_column: str | None = flag(
        None, "The column of patients or other groups to keep in one split, or none.", group=SPLITS
    )
    group_from: str | None = flag(
        None, "Where a path has its group, written as for --class_from.", group=SPLITS
    )
    ungrouped: str | None = flag(
        None,
        "What to do with images whose path has no group: skip them, or keep each on its own.",
        group=SPLITS,
        choices=("skip", "keep"),
    )
    groups: StrPaths | None = flag(
        None, "A CSV of files and their groups, from `audit`.", group=SPLITS
    )

    max_side: int | None = flag(
        None, "Shrink images whose longer side is over this many pixels.", group=RECORDS
    )
    pixel_range: str | None = flag(
        None, "LOW,HIGH: black and white in arrays, and in files of over 8 bits.", group=RECORDS
    )
    bands: str | None = flag(
        None, "The one or three bands to take from each image, from 1, as in 4,3,2.", group=RECORDS
    )
    transpose: bool | None = flag(
        None, "Swap the rows and columns of arrays, as EMNIST needs.", group=RECORDS
    )
    record_format: str = flag(
        "encoded", "How records hold images.", group=RECORDS, choices=("encoded", "raw")
    )
    num_shards: int | None = flag(
        None, "The number of training shards. Other splits get theirs in proportion.", group=RECORDS
    )


convert = command(Convert, results.Conversion)


class Inspect(RecipeFlags):
    """Count a data set, find its problems, and preview what the model receives.

    It decodes every image, and fails if a problem would end a run. With --preview or
    --preview_dir, give it `train`'s data, model and recipe flags."""

    example = "tputrain inspect --data_dir=data --preview=batch.png"
    main_flags = ["data_dir", "preview", "sample"]

    sample: bool = flag(False, "Read only a small part of each split that a run would use.")
    preview: StrPath | None = flag(None, "A .png file for a grid of the first training images.")
    preview_dir: StrPath | None = flag(
        None, "A folder to save augmented training images in.", group=OUTPUT
    )
    preview_count: int = flag(32, "How many images --preview_dir gets.", group=OUTPUT)
    tpu_type: str | None = flag(
        None, "Preview the recipe that this TPU would get, such as v4-8.", group=DEVICE
    )


inspect = command(Inspect, results.Inspection)


class Audit(OnEngine, TakesOverrides):
    """Find near-duplicates, leaks between splits, wrong labels, outliers and bad images.

    It changes no data. Without --init_from, it makes only the checks that need no model."""

    example = "tputrain audit --data_dir=data --init_from=hf://facebook/dinov2-small"
    main_flags = ["data_dir", "init_from", "output"]

    data_dir: StrPath = flag("", _DATA_DIR, key="data.data_dir")
    init_from: StrPath | None = flag(
        None, "The backbone's weights: hf://REPO, a folder or a run.", key="train.ft_init_ckpt"
    )
    output: StrPath = flag(
        "audit", "The folder for the page to review, and the CSVs for `convert`."
    )
    class_names: StrPath | None = flag(None, _CLASS_NAMES, group=DATA)
    image_size: str | int | None = flag(None, _BACKBONE_SIZE, group=MODEL, key="eval.isize")
    use_tpu: bool | None = flag(None, _USE_TPU, group=DEVICE)


audit = command(Audit, results.Audited)


class Label(OnEngine, TakesOverrides):
    """Label a folder's images in the browser, starting with those that teach a model most.

    If the folder has labels, it starts with those that are likely to be wrong. Each answer goes to
    tputrain-corrections.csv, which `train` reads. No image is moved or changed."""

    example = (
        "tputrain label --data_dir=photos --init_from=hf://facebook/dinov2-small --classes=cat,dog"
    )
    main_flags = ["data_dir", "init_from", "classes", "multi_label", "next"]

    data_dir: StrPath = flag("", "A folder of images, with or without labels.", key="data.data_dir")
    init_from: StrPath = flag(
        "", "The backbone's weights: hf://REPO, a folder or a run.", key="train.ft_init_ckpt"
    )
    classes: Texts | None = flag(None, "The classes' names, as cat,dog. The page can add more.")
    multi_label: bool = flag(False, "Let an image have any number of classes.")
    next: int | None = flag(None, "Open no page, and list this many files to label next.")
    corrections: StrPath | None = flag(
        None, "The file of answers. Default: DATA_DIR/tputrain-corrections.csv.", group=DATA
    )
    image_size: str | int | None = flag(None, _BACKBONE_SIZE, group=MODEL, key="eval.isize")
    use_tpu: bool | None = flag(None, _USE_TPU, group=DEVICE)
    port: int = flag(8502, "The page's port on 127.0.0.1. 0 takes a free one.", minimum=0)


label = command(Label, results.Labelling)


class Train(OnDevice, Exporting, RecipeFlags, OfRun):
    """Train a model, and evaluate it periodically during training.

    Run it again with the same --model_dir to resume."""

    example = (
        "tputrain train --data_dir=photos --model_dir=run --export_dir=export \\\n"
        "    --init_from=hf://facebook/dinov2-small --dataset_cfg=probe"
    )
    main_flags = ["data_dir", "model_dir", "init_from", "dataset_cfg", "epochs", "export_dir"]

    teacher: StrPath | None = flag(
        None,
        "Distillation: learn from the soft labels of a run with the same classes, or of SigLIP.",
        group=TRAINING,
        key="train.teacher",
    )
    unlabelled_dir: StrPath | None = flag(
        None,
        "More images, for --teacher to label: a folder, or shards from `convert --labels=none`.",
        group=DATA,
        key="data.unlabelled_dir",
    )


class _TrainInPython(Train):
    """Adds the argument that has no flag, and that stays in the caller's process."""

    on_metrics: OnMetrics | None = flag(
        None, "A function to call with each new row of metrics, as a dictionary."
    )

    def __post_init__(self) -> None:
        if self.on_metrics is not None and not callable(self.on_metrics):
            raise UserError(
                f"on_metrics takes a function of one argument, not {self.on_metrics!r:.200}.",
                "bad_flag_value",
            )
        super().__post_init__()


train = command(_TrainInPython, results.TrainedRun, sent_as=Train)


class Search(OnEngine, Exporting, TakesOverrides, OfRun):
    """Find the best model for the images within a time limit, on this machine's CPU or GPU.

    It tries backbones, image sizes, heads and fine-tuning, and under a size or latency limit
    distillation. --model_dir becomes the winner's run. Run it again to resume."""

    example = (
        "tputrain search --data_dir=photos --model_dir=run --time_limit=10m \\\n"
        "    --init_from=hf://facebook/dinov2-small \\\n"
        "    --init_from=hf://timm/mobilenetv3_small_100.lamb_in1k"
    )
    main_flags = ["data_dir", "model_dir", "time_limit", "init_from", "export_dir"]

    data_dir: StrPath = flag("", _DATA_DIR, key="data.data_dir")
    time_limit: str = flag("10m", "The most time that the command takes, such as 90s or 1h30m.")
    init_from: StrPaths | None = flag(
        None, "A backbone to try: hf://REPO, a folder or a run. Default: train from scratch."
    )
    max_size_mb: float | None = flag(
        None, "The largest model to choose, in MB of float32 weights.", group=LIMITS
    )
    max_latency_ms: float | None = flag(
        None, "The slowest model to choose, in ms for one image on this CPU.", group=LIMITS
    )
    unlabelled_dir: StrPath | None = flag(
        None, "Images without labels, for a distilled student under a limit.", group=DATA
    )
    class_names: StrPath | None = flag(None, _CLASS_NAMES, group=DATA)


search = command(Search, results.SearchedRun)


class Evaluate(OnDevice, WithTta, RecipeFlags, OfCheckpoint):
    """Score a run's model or an export on every example of a split, or follow a running job."""

    example = "tputrain eval --model_dir=run --data_dir=fresh-photos --csv=answers.csv"
    main_flags = ["model_dir", "data_dir", "split", "export_dir", "csv"]

    split: str | None = flag(None, _SPLIT, key="eval.split")
    export_dir: StrPath = flag("", "Score this export, in any format, instead of a checkpoint.")
    csv: StrPath | None = flag(None, "Write each image's file, label and answer to this CSV file.")
    batch_size: int | None = flag(
        None, "The batch size of evaluation.", group=DEVICE, key="eval.batch_size"
    )
    watch: bool = flag(False, "Score each new checkpoint until the run ends.", group="Watching")
    eval_name: str | None = flag(
        None, "Write TensorBoard's events to MODEL_DIR/eval_NAME.", group="Watching"
    )
    archive_ckpt: bool = flag(
        True, "Keep the best checkpoint on validation, as the run's model.", group="Watching"
    )

    @classmethod
    def command(cls) -> str:
        return "eval"


evaluate = command(Evaluate, results.Scores)


class Export(OnEngine, TakesOverrides, WithTta, Exporting, OfCheckpoint):
    """Write a run's model, or published weights, as a new version for serving."""

    example = "tputrain export --model_dir=run --export_dir=export --export_format=onnx"
    main_flags = ["model_dir", "export_dir", "export_format", "quantize"]

    init_from: StrPath | None = flag(
        None,
        "Export these weights as they are, instead of a run.",
        group=MODEL,
        key="train.ft_init_ckpt",
    )
    class_names: StrPath | None = flag(
        None,
        "A text or JSON file with the class names: the model's in order, or any for SigLIP.",
        group=MODEL,
    )
    image_size: str | int | None = flag(
        None,
        "The image size in pixels, or HEIGHTxWIDTH. Default: the run's evaluation size.",
        group=MODEL,
        key="eval.isize",
    )
    quantize: str | None = flag(
        None, "Make a smaller ONNX or TFLite file.", choices=("int8", "float16")
    )
    max_loss: float = flag(
        2.0,
        "Publish no quantised file that clearly loses more than this many points of accuracy.",
        group=QUANTISING,
    )
    calibrate: bool = flag(
        False, "Fit a temperature, so that probabilities match accuracy.", group=CALIBRATION
    )
    unknown_rate: float | None = flag(
        None,
        "Add the output `unknown`, which rejects this share of ordinary images, such as 0.05.",
        group=CALIBRATION,
    )
    thresholds: bool = flag(
        False, "For multi-label data, fit a threshold to each class.", group=CALIBRATION
    )
    flag_classes: Texts | None = flag(
        None,
        "Add the output `flagged`, which is to catch these classes, such as crack,break.",
        group=CALIBRATION,
    )
    target_recall: float = flag(
        0.95, "The share of those classes' new images that is to be flagged.", group=CALIBRATION
    )
    data_dir: StrPath | None = flag(
        None,
        "Images for quantising and calibration. Default: the run's data.",
        group=DATA,
        key="data.data_dir",
    )
    split: str | None = flag(
        None, "The split to fit and score on. Default: validation.", group=DATA, key="eval.split"
    )


export = command(Export, results.Exported)


class Predict(Request):
    """Classify image files, or the images in folders, with the newest export."""

    example = "tputrain predict --export_dir=export cat.jpg more-photos"
    main_flags = ["export_dir", "top_k"]

    images: Any = field(
        default=(),
        kw_only=False,
        metadata={
            "doc": "Files or folders. In Python also open files, bytes, Pillow images and arrays.",
            "usage": "FILE_OR_FOLDER...",
        },
    )
    export_dir: StrPath = flag("", _EXPORT_TO_READ)
    top_k: int = flag(1, "How many classes to give for each image.")
    csv: StrPath | None = flag(None, "Also write the answers to this CSV file.", group=OUTPUT)
    embeddings: StrPath | None = flag(
        None, "Also write the images' embeddings to this .npz file.", group=OUTPUT
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "images", read_images(self.images))


predict = command(Predict, results.Predictions)


class Load(Request):
    """Keep an export in memory, to answer `Predict` requests. Only `tputrain.load` sends it."""

    export_dir: StrPath = flag("", _EXPORT_TO_READ)


class Serve(Request):
    """Answer HTTP requests with the newest export, until stopped.

    It has TensorFlow Serving's REST API, takes plain uploads, and has a page to drop photos on."""

    example = "tputrain serve --export_dir=export"
    main_flags = ["export_dir", "port", "host"]

    export_dir: StrPath = flag("", f"{_EXPORT_TO_READ} Default: $AIP_STORAGE_URI.")
    name: str | None = flag(
        None, "The model's name, in routes and on the page. Default: the export folder's name."
    )
    port: int | None = flag(
        None, "The port. 0 takes a free one. Default: $AIP_HTTP_PORT, $PORT or 8501.", minimum=0
    )
    host: str = flag("127.0.0.1", "The address to listen on. 0.0.0.0 serves other machines too.")
    max_batch_size: int = flag(8, "The most images that the model runs together.", group=LIMITS)
    max_body_mb: int = flag(32, "A request of more MiB is answered with 413.", group=LIMITS)
    max_buffer_mb: int = flag(
        128, "MiB of request bodies to hold in memory. The others wait on disk.", group=LIMITS
    )
    max_spool_mb: int = flag(
        2048, "MiB of request bodies that may be arriving or waiting on disk.", group=LIMITS
    )
    max_megapixels: int = flag(64, "A larger image is answered with 413.", group=LIMITS)
    max_queue: int = flag(
        128, "With this many images unanswered, a request gets 503.", group=LIMITS
    )


serve = command(Serve, results.Served)


class Report(TakesOverrides, OfCheckpoint):
    """Write one self-contained HTML page of a run: curves, classes, mistakes and config.

    Given two runs or exports, it says whether the new one is better: tputrain report OLD NEW.
    Given more runs, it shows them side by side."""

    example = "tputrain report --model_dir=run"
    main_flags = ["model_dir", "output"]

    runs: Any = field(
        default=(),
        kw_only=False,
        metadata={
            "doc": "The folders of the runs, or of two exports, to compare.",
            "usage": "[RUN...]",
        },
    )
    output: StrPath | None = flag(None, "The file to write. Default: MODEL_DIR/report.html.")
    data_dir: StrPath | None = flag(
        None, "The data to score. Default: the run's.", group=DATA, key="data.data_dir"
    )
    split: str | None = flag(None, _SPLIT, group=DATA, key="eval.split")
    max_images: int | None = flag(None, "Score only this many of the split's images.", group=DATA)
    flag_classes: Texts | None = flag(
        None, "Draw recall against false alarms for these classes together, such as crack,break."
    )
    margin: float | None = flag(
        None, "Exit with code 3 unless NEW is shown to lose no more than this to OLD, such as 0.02."
    )

    def __post_init__(self) -> None:
        """Moves `model_dir` into `runs`, so that the command has one list to read."""
        folders = [*as_tuple(self.model_dir), *as_tuple(self.runs)]
        object.__setattr__(self, "runs", tuple(folder for folder in folders if folder))
        object.__setattr__(self, "model_dir", "")
        super().__post_init__()


report = command(Report, results.Page)


class Models(Request):
    """List the architectures and known weights, with their size, cost and licence."""

    example = "tputrain models"


models = command(Models, results.Catalog)


class _ForTpu(Train):
    runtime_version: str | None = flag(
        None, "The VM's image. Default: the one that suits the TPU.", group=RENTING
    )
    chip_price: float | None = flag(
        None,
        "Dollars per chip-hour, for the estimate. Default: the list price on demand.",
        group=RENTING,
    )


class Preflight(_ForTpu):
    """Check, without a TPU, that a run will compile and fit on one.

    It takes `train`'s flags. It looks at the plan and the data, runs one step on the CPU,
    estimates the hours and dollars, and compiles the steps with the TPU's own compiler, which
    --install_compiler sets up."""

    example = "tputrain preflight --tpu_type=v5e-8 --data_dir=gs://BUCKET/data"
    main_flags = ["tpu_type", "data_dir", "num_images", "model_name", "epochs", "install_compiler"]

    tpu_type: str = flag("", "The TPU to check for, such as v4-8 or v5e-16.")
    num_images: int | None = flag(
        None, "Take the data as a sample, and plan a run on this many training images."
    )
    install_compiler: bool = flag(False, "Download the TPU compiler into its own environment.")
    find_batch_size: bool = flag(False, "Search for the largest batch that fits.", group=CHECKS)
    target_rate: int | None = flag(
        None, "Images/s that the hosts must supply. Default: 1,000 per core.", group=CHECKS
    )


_PreflightResult: type[results.Checks | results.Compiler] = cast(
    Any, results.Checks | results.Compiler
)
preflight = command(Preflight, _PreflightResult)


class Benchmark(RecipeFlags):
    """Run the training input pipeline without a model, and measure its CPU time per image."""

    example = "tputrain benchmark --data_dir=data --tpu_type=v5e-8"
    main_flags = ["data_dir", "tpu_type", "target_rate", "seconds"]

    tpu_type: str | None = flag(None, "Use the recipe that this TPU would get. Default: a CPU's.")
    target_rate: int = flag(10_000, "Images/s that the hosts must supply.")
    seconds: int = flag(10, "How long to measure for.")


benchmark = command(Benchmark, results.InputCost)


class Job(_ForTpu):
    """Run training on a Cloud TPU VM, through gcloud: submit, status, logs, stop.

    submit   Run preflight, stage the files, rent a TPU, train, and replace a preempted TPU.
             It takes `train`'s flags. The TPU trains, and deletes itself, without this machine.
    status   Show the job's state. With --watch, supervise it from this machine.
    logs     Print its output so far.
    stop     End it with a checkpoint, and delete its TPU."""

    example = (
        "tputrain job submit --name=photos --tpu_type=v5e-8 --spot \\\n"
        "    --data_dir=gs://BUCKET/data --model_dir=gs://BUCKET/run"
    )
    main_flags = ["name", "tpu_type", "data_dir", "model_dir", "spot", "max_hours", "dry_run"]

    action: str = field(
        default="",
        kw_only=False,
        metadata={"doc": "submit, status, logs or stop.", "usage": "submit|status|logs|stop"},
    )
    name: str = flag("", "The job's name: lower-case letters, digits and hyphens.")
    tpu_type: str = flag("", "The TPU to rent, such as v4-8 or v5e-16.")
    spot: bool = flag(False, "Rent a spot TPU, which is cheaper and may be preempted.")
    flex_start: bool = flag(
        False, "Wait for a flex-start TPU, which is cheaper and runs for up to 7 days."
    )
    max_hours: float = flag(24.0, "End the job this long after submitting it, waiting included.")
    dry_run: bool = flag(False, "Print the commands, and upload and rent nothing.")
    queued: bool = flag(
        True, "Wait in the queue for the TPU. --noqueued fails if none is free.", group=RENTING
    )
    service_account: str | None = flag(
        None, "The VM's service account. Default: Compute Engine's.", group=RENTING
    )
    compute_engine: bool = flag(
        False, "Rent a v5p or v6e host through Compute Engine. TPU7x always is.", group=RENTING
    )
    network: str | None = flag(None, "The VM's network. Default: `default`.", group=RENTING)
    subnetwork: str | None = flag(None, "Its subnetwork, in the TPU's region.", group=RENTING)
    internal_ips: bool = flag(
        False, "Give the VM no external address. It then needs Cloud NAT.", group=RENTING
    )
    reservation: str | None = flag(
        None, "Use this reservation: its name, or its projects/... path.", group=RENTING
    )
    preflight: bool = flag(True, "Run `preflight` first. --nopreflight skips it.", group=CHECKS)
    watch: bool | None = flag(
        None,
        "Supervise until the job ends. Default: on for submit, off for status.",
        group="Supervising",
    )
    max_restarts: int = flag(
        5, "How many times to replace a preempted TPU.", group="Supervising", minimum=0
    )
    poll_seconds: float = flag(
        30.0, "Seconds between checks of the job, here and on the VM.", group="Supervising"
    )


_JobResult: type[results.JobStatus | results.JobLog | results.JobPlan] = cast(
    Any, results.JobStatus | results.JobLog | results.JobPlan
)
job = command(Job, _JobResult)
