import numpy as np
import pytest
import tensorflow as tf

from tpu_utils.runtime import Device
from training import lone_images


@pytest.mark.parametrize(("batch", "seen"), [([b"a"], 2), ([b"a", b"bc", b"def"], 3)])
def test_a_model_never_sees_one_image_and_each_gets_one_answer(batch, seen):
    def answer(files):
        assert len(files) == seen
        return {"length": tf.strings.length(files)}

    assert np.array_equal(lone_images.paired(answer, batch)["length"], list(map(len, batch)))


@pytest.mark.parametrize(
    ("version", "onednn", "kind", "images", "warns"),
    [
        ("2.22.0", "1", "cpu", 2, True),
        ("2.22.0", "1", "cpu", 4, False),
        ("2.22.0", "1", "tpu", 2, False),
        ("2.22.0", "0", "cpu", 2, False),
        ("2.15.1", "1", "cpu", 2, False),
    ],
)
def test_a_step_of_one_image_is_warned_of(monkeypatch, version, onednn, kind, images, warns):
    said = []
    monkeypatch.setattr(lone_images._log, "warning", lambda text, *parts: said.append(text % parts))
    monkeypatch.setattr(tf, "__version__", version)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", onednn)
    lone_images.warn(Device("strategy", kind, replicas=2), images, "Raise eval.batch_size")
    assert ["Raise eval.batch_size" in text for text in said] == [True] * warns
