"""`auto`'s run on small images: airbench under Muon, from a first layer fitted to the images."""

import numpy as np
import pytest
from PIL import Image

from tests.conftest import tputrain
from tests.runs import assert_same, checkpoint

KERNEL = "whitening/kernel"


def train(shapes, folder, engine, steps):
    hparams = f"model.widths=8|8,train.ema_decay=0.5,eval.every_steps=0,train.max_steps={steps}"
    flags = {"data_dir": shapes / "data", "model_dir": folder, "engine": engine}
    assert tputrain("train", hparam_str=hparams, **flags).json["step"] == steps
    return checkpoint(folder, steps)


def test_the_first_layer_whitens_the_training_images_and_stays(shapes, tmp_path, engine):
    found = train(shapes, tmp_path, engine, 2)
    assert "stage1_1/kernel/Momentum" in found and "classifier/kernel/Adam" in found
    for name in (KERNEL, f"{KERNEL}/ExponentialMovingAverage"):
        np.testing.assert_array_equal(found[name], checkpoint(tmp_path, 0)[KERNEL])
    pixels = np.stack([Image.open(file) for file in shapes.glob("images/train/*/*")])
    pixels = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    patches = np.lib.stride_tricks.sliding_window_view(pixels, (2, 2), (1, 2))
    outputs = np.einsum("nhwcij,ijco->nhwo", patches, found[KERNEL][..., :12]).reshape(-1, 12)
    # The run saw the images shifted and mirrored.
    np.testing.assert_allclose(outputs.T @ outputs / len(outputs), np.eye(12), atol=0.15)


@pytest.mark.slow
def test_every_engine_makes_the_same_updates_and_resumes(shapes, tmp_path, engine):
    train(shapes, tmp_path / "parts", engine, 1)
    resumed = train(shapes, tmp_path / "parts", engine, 3)
    assert_same(resumed, train(shapes, tmp_path / "whole", "strategy", 3), tolerance=1e-3)
