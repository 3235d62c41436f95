"""A damaged TFLite file is the user's error on every TensorFlow, and never ends the process."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from tensorflow.lite.tools import flatbuffer_utils

from tests.conftest import raises
from tputrain.serving import runtimes

pytestmark = pytest.mark.both_stacks


@pytest.fixture
def model_file(tmp_path):
    version = shutil.copytree(Path(__file__).with_name("a28edab_tflite"), tmp_path / "1")
    return version / "model.tflite"


def assert_refused(model_file):
    with raises("damaged_export"):
        runtimes.open_version(str(model_file.parent))


def test_a_file_that_was_cut_short_is_refused(model_file):
    content = model_file.read_bytes()
    for length in np.linspace(0, len(content) - 1, 40, dtype=int):
        model_file.write_bytes(content[:length])
        assert_refused(model_file)


def test_a_file_that_lacks_a_weight_is_refused_as_it_opens(model_file):
    model = flatbuffer_utils.convert_bytearray_to_object(model_file.read_bytes())
    weights = [buffer for buffer in model.buffers if buffer.data is not None]
    max(weights, key=lambda buffer: len(buffer.data)).data = None
    model_file.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    assert_refused(model_file)
