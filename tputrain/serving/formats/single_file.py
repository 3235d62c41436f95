"""The formats that are one file, and take preprocessed RGB pixels: ONNX, TFLite and Keras.

The module of each format offers:

- `convert(served, description)`, which returns the file's content.
- `quantize(served, content, calibration_images)`, if the format is `QUANTIZABLE`. It returns the
  content in int8, or in float16 if `calibration_images` is None.
- `Model(content)`, a loaded file. Its `predict(images)` returns the outputs by name, and its
  `embed(images)` returns a classifier's embeddings.
"""

from __future__ import annotations

import importlib.util
from types import ModuleType

from hparams.errors import UserError

QUANTIZABLE = ("onnx", "tflite")


def module(file_format: str) -> ModuleType:
    """Imports a format's module on demand, since its libraries may be missing or slow to load."""
    if file_format == "onnx":
        _require_onnx_package("onnxruntime")
        from tputrain.serving.formats import onnx_file

        return onnx_file
    if file_format == "tflite":
        from tputrain.serving.formats import tflite_file

        return tflite_file
    from tputrain.serving.formats import keras_file

    return keras_file


def check_writable(file_format: str) -> None:
    """Raises UserError if a package that is needed to write this format is not installed."""
    if file_format == "onnx":
        _require_onnx_package("onnxruntime")
        _require_onnx_package("tf2onnx")


def _require_onnx_package(name: str) -> None:
    if not importlib.util.find_spec(name):
        raise UserError(
            f"ONNX needs {name}. Run pip install '.[onnx]' in tputrain's folder.",
            code="missing_extra",
        )
