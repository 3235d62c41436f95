import os
from typing import TYPE_CHECKING

from tpu_utils import devices
from tputrain.actions.checking import required
from tputrain.api.requests import Load

if TYPE_CHECKING:
    from tputrain.serving.predict import Predictor


def run(request: Load) -> "Predictor":
    export_dir = required(request, "export_dir")
    devices.stay_off_tpu()
    # Or TensorFlow would take all of a GPU's memory, and keep it from the next run.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

    from tputrain.serving.predict import Predictor

    return Predictor(export_dir)
