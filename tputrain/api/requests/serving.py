"""Requests to export a model, and to use an export."""

from dataclasses import field
from typing import Any

from tputrain.api.arguments import images_of
from tputrain.api.fields import StrPath, flag
from tputrain.api.requests.base import (
    Augmentable,
    Exporting,
    OfCheckpoint,
    OnEngine,
    ReadsText,
    Request,
)

_IMAGES = "Files or folders; in Python also open files, bytes, Pillow images and arrays."


class Export(OnEngine, ReadsText, Augmentable, Exporting, OfCheckpoint):
    """Write a run's checkpoint, or published weights, as a new version for serving."""

    init_from: StrPath | None = flag(None, "Weights to serve as they are, in place of --model_dir.")
    class_names: StrPath | None = flag(None, "Text or JSON file that names the classes, in order.")
    hparam_str: StrPath | None = flag(None, "Overrides, such as train.ema_decay=0.")
    image_size: int | None = flag(None, "In pixels; by default the run's evaluation size.", least=8)
    quantize: str | None = flag(None, "For onnx and tflite.", choices=("int8", "float16"))
    max_loss: float = flag(
        2.0, "Publish no quantised file that clearly loses more than this many points."
    )
    calibrate: bool = flag(False, "Fit a temperature, so that probabilities match accuracy.")
    unknown_rate: float | None = flag(
        None, "Add `unknown`, which turns away this share of familiar images, such as 0.05."
    )
    thresholds: bool = flag(False, "For several labels: choose each class's threshold.")
    data_dir: StrPath | None = flag(
        None, "Images for quantising and calibration. Default: the run's data."
    )
    split: str | None = flag(
        None, "The split to fit and score on; by default validation, else test."
    )


class Predict(Request):
    """Classify image files, or the images in folders, with the newest export."""

    images: Any = field(
        default=(), kw_only=False, metadata={"doc": _IMAGES, "usage": "FILE_OR_FOLDER..."}
    )
    export_dir: StrPath = flag("", "The folder that `export` wrote to, or one version in it.")
    top_k: int = flag(1, "How many classes to give for each image.")
    csv: StrPath | None = flag(None, "Also write the answers to this CSV file.")
    embeddings: StrPath | None = flag(None, "Also write the images' embeddings to this .npz file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "images", images_of(self.images))


class Load(Request):
    """Keep an export in memory, to answer `Predict` requests."""

    export_dir: StrPath = flag("", "The folder that `export` wrote to, or one version in it.")


class Serve(Request):
    """Answer HTTP requests with the newest export, until stopped.

    It speaks TensorFlow Serving's REST API, takes plain uploads, and has a page to drop photos on.
    """

    export_dir: StrPath = flag("", "The folder that `export` wrote to, or one version in it.")
    port: int = flag(8501, "The port; 0 takes a free one.", least=0)
    host: str = flag("127.0.0.1", "The address to listen on; 0.0.0.0 serves other machines too.")
    max_batch_size: int = flag(8, "The most images that the model runs together.")
    max_body_mb: int = flag(32, "A larger request, in MiB, is answered with 413.")
    max_buffer_mb: int = flag(128, "MiB of bodies to work on at once. The others wait on disk.")
    max_spool_mb: int = flag(2048, "MiB of bodies that may be arriving or waiting on disk.")
    max_megapixels: int = flag(64, "A larger image is answered with 413.")
    max_queue: int = flag(128, "With this many images unanswered, a request gets 503.")
