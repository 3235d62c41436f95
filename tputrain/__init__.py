"""Trains and serves image classifiers, on Cloud TPUs or a CPU.

    run = tputrain.train(
        data_dir="photos",
        model_dir="run",
        export_dir="export",
        init_from="hf://facebook/dinov2-small",
        dataset_cfg="probe",
    )
    scores = tputrain.evaluate(model_dir="run", data_dir="fresh-photos")
    tputrain.load("export").predict(["cat.jpg"])[0].class_name

Each command is a function, and its flags are keyword arguments. The work is done in a child
process, so importing this loads no TensorFlow and changes nothing in yours.
"""

from tputrain.api import requests, results
from tputrain.api.errors import Failure, GateFailed, Interrupted, UserError
from tputrain.api.model import Model, load
from tputrain.api.requests import *  # noqa: F403 (one function to each command)

__all__ = ["load", "Model", "results", "UserError", "GateFailed", "Failure", "Interrupted"]
__all__ += requests.__all__
