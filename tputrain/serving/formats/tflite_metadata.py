"""Adds the standard metadata to a TFLite file. MediaPipe and Android's tools read it.

The metadata is a FlatBuffer inside the model, which describes each input and output. The class
names are a text file, in a ZIP archive that is appended to the model. The schema is
https://github.com/tensorflow/tflite-support/blob/master/tensorflow_lite_support/metadata/metadata_schema.fbs
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping, Sequence

import flatbuffers
import numpy as np
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from hparams import Config
from input_pipeline.receiver import IMAGES

_LABELS_FILE = "labels.txt"
_OUTPUTS_BY_CLASS = ("probabilities", "labels")

# The schema's tables, each with its fields in order, up to the last one that is written here.
_TABLES = {
    "ModelMetadata": "name description version subgraphs author license files min_parser_version",
    "SubGraphMetadata": "name description inputs outputs",
    "TensorMetadata": "name description dimension_names content process_units stats files",
    "Content": "properties_type properties",
    "FeatureProperties": "",
    "ImageProperties": "color_space",
    "AssociatedFile": "name description type",
}
# The schema's enums.
_FEATURE_PROPERTIES = 1
_IMAGE_PROPERTIES = 2
_COLOR_SPACE_BY_CHANNELS = {3: 1, 1: 2}  # RGB and GRAYSCALE.
_TENSOR_AXIS_LABELS = 2

# A table's name, and its fields' values. A value is an enum, a string, a table or a list of tables.
_Table = tuple[str, Mapping[str, "int | str | _Table | list[_Table]"]]


def add(content: bytes, config: Config, output_names: Sequence[str]) -> bytes:
    """Returns the file with its metadata. `output_names` are those of its outputs, in order."""
    builder = flatbuffers.Builder()
    builder.Finish(_write_table(builder, _model_metadata(config, output_names)), b"M001")

    model = flatbuffer_utils.convert_bytearray_to_object(content)
    buffer = schema.BufferT()
    buffer.data = np.frombuffer(builder.Output(), np.uint8)
    entry = schema.MetadataT()
    entry.name = "TFLITE_METADATA"
    entry.buffer = len(model.buffers)
    model.buffers.append(buffer)
    model.metadata = [*(model.metadata or []), entry]

    file = io.BytesIO(flatbuffer_utils.convert_object_to_bytearray(model))
    if config.data.class_names:
        lines = [" ".join(name.splitlines()) + "\n" for name in config.data.class_names]
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(zipfile.ZipInfo(_LABELS_FILE), "".join(lines))  # It stores no date.
    return file.getvalue()


def _model_metadata(config: Config, output_names: Sequence[str]) -> _Table:
    color_space = _COLOR_SPACE_BY_CHANNELS[config.model.in_channels]
    image: _Table = ("ImageProperties", {"color_space": color_space})
    # The input has no NormalizationOptions, since the model takes uint8 and normalises it itself.
    inputs = [_tensor_metadata(IMAGES, _IMAGE_PROPERTIES, image)]
    features: _Table = ("FeatureProperties", {})
    outputs = [_tensor_metadata(name, _FEATURE_PROPERTIES, features) for name in output_names]
    subgraph: _Table = ("SubGraphMetadata", {"inputs": inputs, "outputs": outputs})
    return (
        "ModelMetadata",
        {"name": "tputrain", "subgraphs": [subgraph], "min_parser_version": "1.0.0"},
    )


def _tensor_metadata(name: str, properties_type: int, properties: _Table) -> _Table:
    content: _Table = ("Content", {"properties_type": properties_type, "properties": properties})
    files: list[_Table] = []
    if name in _OUTPUTS_BY_CLASS:
        files.append(("AssociatedFile", {"name": _LABELS_FILE, "type": _TENSOR_AXIS_LABELS}))
    return ("TensorMetadata", {"name": name, "content": content, "files": files})


def _write_table(builder: flatbuffers.Builder, table: _Table) -> int:
    """Writes a table, after all that it points to. Returns its offset."""
    table_name, values = table
    offsets = {}
    for field, value in values.items():
        if isinstance(value, str):
            offsets[field] = builder.CreateString(value)
        elif isinstance(value, list):
            offsets[field] = _write_vector(builder, value)
        elif isinstance(value, tuple):
            offsets[field] = _write_table(builder, value)

    fields = _TABLES[table_name].split()
    builder.StartObject(len(fields))
    for field, value in values.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(fields.index(field), offsets[field], 0)
        else:
            builder.PrependUint8Slot(fields.index(field), value, 0)
    return builder.EndObject()


def _write_vector(builder: flatbuffers.Builder, tables: list[_Table]) -> int:
    offsets = [_write_table(builder, table) for table in tables]
    builder.StartVector(4, len(offsets), 4)  # An offset's size and alignment, in bytes.
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()
