"""Holds an export, reloaded from its files, against the evaluation path."""

from __future__ import annotations

import io
import math

import numpy as np
import tensorflow as tf
from PIL import Image

from hparams.errors import Failure
from input_pipeline import preprocessing
from tputrain.serving.answers import ServingModel
from tputrain.serving.runtimes import Runtime, SingleFile
from training.outputs import EMBED

# By quantisation. int8 is held to real images when it is scored, and here need only be finite.
_TOLERANCES = {None: 1e-3, "float16": 0.1, "int8": math.inf}


class SelfCheck:
    """Make it before exporting: Keras 2 disowns an eager model once Estimator builds another."""

    def __init__(self, served: ServingModel) -> None:
        config = served.config
        self._files = sample_files(config.eval.isize)
        # Run eagerly, each nested branch of the decoder holds a thread, and few cores deadlock.
        view = tf.function(lambda file: preprocessing.for_evaluation(file, config), autograph=False)
        self._images = tf.stack([view(tf.constant(file)) for file in self._files]).numpy()
        found = served.outputs(self._images).items()
        self._expected = {name: value.numpy() for name, value in found if value.dtype.is_floating}
        self._head = served.head

    def verify(self, runtime: Runtime) -> None:
        found = runtime.run(self._images if isinstance(runtime, SingleFile) else self._files)
        found = runtime.run(self._images, EMBED) | found
        tolerance = _TOLERANCES[runtime.description["quantize"]]
        for name, expected in self._expected.items():
            difference = np.abs(found.get(name, np.nan) - expected).max()
            if not difference < tolerance * max(1, np.abs(expected).max()):
                raise Failure(
                    f"The export's {name} differ from evaluation's by {difference:.3g}, so it was "
                    "not published. If they are not finite, export an earlier --checkpoint.",
                    code="self_check_failed",
                )
        # By the export's own numbers, since rounding may take one across its threshold.
        for name, expected in self._head.verdicts(found).items():
            if not np.array_equal(found.get(name, ()), expected):
                raise Failure(
                    f"The export's `{name}` does not follow its threshold, so it was not "
                    "published. Try another --export_format.",
                    code="self_check_failed",
                )


def sample_files(size: int) -> list[bytes]:
    """Smooth, coloured and not square, so that a wrong crop, layout or channel order shows."""
    random, files = np.random.default_rng(0), []
    for file_format, stretch in (("JPEG", (3, 2)), ("PNG", (2, 3)), ("JPEG", (1, 1))):
        patches = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
        buffer = io.BytesIO()
        patches.resize((size * stretch[0] // 2, size * stretch[1] // 2)).save(buffer, file_format)
        files.append(buffer.getvalue())
    return files
