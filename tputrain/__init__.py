"""From labelled images to a served classifier, on Cloud TPUs or a CPU.

    run = tputrain.train(data_dir="photos", model_dir="run", export_dir="export", epochs=5)
    scores = tputrain.evaluate(model_dir="run", data_dir="fresh-photos")
    tputrain.load("export").predict(["cat.jpg"])[0].class_name

Each command is a function, and its flags are keyword arguments. The work is done in a child
process, so importing this loads no TensorFlow and changes nothing in yours.
"""

from typing import Any, cast

from tputrain.api import requests, results
from tputrain.api.errors import Failure, GateFailed, Interrupted, UserError
from tputrain.api.functions import function_for
from tputrain.api.model import Model, load

__all__ = ["convert", "inspect", "train", "evaluate", "export", "predict", "report", "load"]
__all__ += ["serve", "audit", "preflight", "benchmark", "job", "demo", "models"]
__all__ += ["Model", "results", "UserError", "GateFailed", "Failure", "Interrupted"]

_Checked: type[results.Checks | results.Compiler] = cast(Any, results.Checks | results.Compiler)
_Job: type[results.JobStatus | results.JobLog | results.JobPlan] = cast(
    Any, results.JobStatus | results.JobLog | results.JobPlan
)

demo = function_for(requests.Demo, results.DemoRun)
convert = function_for(requests.Convert, results.Conversion)
inspect = function_for(requests.Inspect, results.Inspection)
audit = function_for(requests.Audit, results.Audited)
train = function_for(requests.Train, results.TrainedRun)
evaluate = function_for(requests.Evaluate, results.Scores)
export = function_for(requests.Export, results.Exported)
predict = function_for(requests.Predict, results.Predictions)
serve = function_for(requests.Serve, results.Served)
report = function_for(requests.Report, results.Page)
preflight = function_for(requests.Preflight, _Checked)
benchmark = function_for(requests.Benchmark, results.InputCost)
models = function_for(requests.Models, results.Catalog)
job = function_for(requests.Job, _Job)
