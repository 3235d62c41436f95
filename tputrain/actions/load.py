import os
from typing import TYPE_CHECKING

from tpu_utils import devices, lazy, storage
from tputrain.actions import early
from tputrain.actions.checking import required
from tputrain.api.requests import Load, Serve

if TYPE_CHECKING:
    from tputrain.serving.predict import Predictor


def run(request: Load) -> "Predictor":
    export_dir = prepare(request)

    from tputrain.serving.predict import Predictor

    return Predictor(export_dir)


def prepare(request: Load | Serve) -> str:
    """Sets this process up to run an export, and returns the export's folder."""
    export_dir = storage.absolute(required(request, "export_dir"))
    devices.stay_off_tpu()
    # Or TensorFlow would take all of a GPU's memory, and keep it from the next run.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    early.check_export(export_dir)
    lazy.import_tensorflow()
    return export_dir
