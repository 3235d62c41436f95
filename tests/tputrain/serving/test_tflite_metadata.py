"""A TFLite file's metadata, read back by the published schema's slots, and by MediaPipe."""

import importlib.util
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from tensorflow.lite.tools import flatbuffer_utils

from tests.conftest import tputrain
from tests.tputrain.serving import clients
from tputrain.serving import runtimes

NAMES = ["Kreis ○", "צלב", "two, words", "triangle"]
OUTPUTS = ["probabilities", "unknown", "flagged", "distance"]


@pytest.fixture(scope="module")
def version(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tflite")
    (folder / "names.json").write_text(json.dumps(NAMES))
    flags = {"class_names": folder / "names.json", "unknown_rate": 0.2, "flag_classes": NAMES[1]}
    flags |= {"export_dir": folder / "export", "export_format": "tflite", "engine": "strategy"}
    return Path(tputrain("export", model_dir=trained, **flags).json["export_path"])


def tables(table, slot):
    """Returns the vector of tables in a FlatBuffer table's field."""
    field = table.Offset(4 + 2 * slot)
    positions = [table.Vector(field) + 4 * index for index in range(table.VectorLen(field))]
    return [flatbuffers.Table(table.Bytes, table.Indirect(position)) for position in positions]


def name_of(table):
    return table.String(table.Pos + table.Offset(4)).decode()


@pytest.mark.both_stacks
def test_each_output_is_described_and_the_classes_are_named(version):
    content = (version / "model.tflite").read_bytes()
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    (entry,) = [entry for entry in model.metadata if entry.name == b"TFLITE_METADATA"]
    metadata = bytes(model.buffers[entry.buffer].data)
    assert metadata[4:8] == b"M001"
    (subgraph,) = tables(flatbuffers.Table(metadata, int.from_bytes(metadata[:4], "little")), 3)
    outputs = tables(subgraph, 3)
    assert [name_of(output) for output in outputs] == OUTPUTS
    (labels_file,) = tables(outputs[0], 6)
    labels = zipfile.ZipFile(io.BytesIO(content)).read(name_of(labels_file))
    assert labels.decode().splitlines() == NAMES

    details = Interpreter(model_content=content).get_output_details()
    assert [output["shape"].tolist() for output in details] == [[1, 4], [1, 1], [1, 1], [1, 1]]
    assert {output["dtype"] for output in details} == {np.float32}


@pytest.mark.slow
def test_the_documented_mediapipe_client_gives_the_class_name(version, shapes):
    """MediaPipe is large, so it may be in another Python, which MEDIAPIPE_PYTHON names."""
    python = os.environ.get("MEDIAPIPE_PYTHON")
    if not python and not importlib.util.find_spec("mediapipe"):
        pytest.skip("needs MediaPipe")
    folder = version.parent.parent
    image = (shapes / "images/validation/cross/0000.png").read_bytes()
    (folder / "cat.jpg").write_bytes(image)
    about = "about = json.load(open('export/1/assets.extra/tputrain.json', encoding='utf-8'))\n"
    command = [python or sys.executable, "-I", "-c", clients.PREPROCESS + about + clients.MEDIAPIPE]
    name, probability = subprocess.check_output(command, cwd=folder).split()
    expected = runtimes.open_version(str(version)).run([image])
    assert name == expected["class_names"][0] == NAMES[1].encode()
    assert float(probability) == pytest.approx(expected["probabilities"].max(), abs=0.01)
