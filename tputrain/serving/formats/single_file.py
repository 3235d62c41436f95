"""The formats that are one file, and take RGB pixels at the evaluation size.

Each has a module, which offers:

- `convert(served, description)`, the file's content;
- if `QUANTIZABLE`, `quantize(served, content, images)`: in int8, or without images in float16;
- `Model(content)`, with `answer(images)`, `has_embeddings` and `embed(images)`.
"""

from __future__ import annotations

import importlib.util
from types import ModuleType

from hparams.errors import UserError

QUANTIZABLE = ("onnx", "tflite")


def module(file_format: str) -> ModuleType:
    """Each is imported only if it is needed, since its libraries may be missing or slow to load."""
    if file_format == "onnx":
        _require("onnxruntime")
        from tputrain.serving.formats import onnx_file

        return onnx_file
    if file_format == "tflite":
        from tputrain.serving.formats import tflite_file

        return tflite_file
    from tputrain.serving.formats import keras_file

    return keras_file


def check_writable(file_format: str) -> None:
    if file_format == "onnx":
        _require("onnxruntime", "tf2onnx")


def _require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UserError(
            f"ONNX needs {missing[0]}: pip install '.[onnx]' in tputrain's folder.",
            code="missing_extra",
        )
