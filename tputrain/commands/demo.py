"""`tputrain demo`."""

import dataclasses
import logging
import os
import shlex
import tempfile

from tpu_utils import devices
from tputrain.api.base import AnyRequest
from tputrain.api.requests import Convert, Demo, Evaluate, Export, Predict, Train
from tputrain.api.results import DemoRun
from tputrain.commands import convert, evaluate, export, predict, train
from tputrain.data import outputs

_log = logging.getLogger(__name__)
_SHORT_RUN = "train.epochs=6,train.batch_size=32,model.width_coefficient=0.67,eval.cost_share=0"


def run(request: Demo) -> DemoRun:
    if request.work_dir:
        outputs.check_demo_folder(request.work_dir)
    engine = devices.stay_off_tpu(request.engine).engine

    from tputrain.data import shapes

    work_dir = str(request.work_dir or tempfile.mkdtemp(prefix="tputrain-demo-"))
    images = os.path.join(work_dir, "images")
    new_images = os.path.join(work_dir, "unseen")
    data_dir = os.path.join(work_dir, "data")
    model_dir = os.path.join(work_dir, "model")
    export_dir = os.path.join(work_dir, "export")

    _log.info("Drawing shapes in %s.", images)
    shapes.draw_folder(images, per_class=200)
    shapes.draw_folder(new_images, per_class=1, seed=1)
    convert.run(_shown(Convert(input=images, data_dir=data_dir, split="70/15/15")))
    training = Train(
        data_dir=data_dir, model_dir=model_dir, hparam_str=_SHORT_RUN, engine=engine, use_tpu=False
    )
    trained = train.run(_shown(training))
    testing = Evaluate(model_dir=model_dir, split="test", engine=engine, use_tpu=False)
    test_scores = evaluate.run(_shown(testing))
    exported = export.run(_shown(Export(model_dir=model_dir, export_dir=export_dir, engine=engine)))
    predicted = predict.run(_shown(Predict([new_images], export_dir=export_dir)))

    trained = dataclasses.replace(trained, export_path=exported.export_path)
    return DemoRun(
        **vars(trained), predictions=predicted.predictions, test=test_scores, work_dir=work_dir
    )


def _shown(request: AnyRequest) -> AnyRequest:
    """Logs the request as a command line, and returns it."""
    _log.info("\n$ tputrain %s", shlex.join(request.command_line()))
    return request


def describe(demo: DemoRun) -> str:
    return (
        f"{predict.describe(demo)}\n\n{evaluate.describe(demo.test)}\n\n"
        f"The demo's model gets {demo.test.acc_top1:.1%} of {demo.test.num_examples} test images "
        f"right. Its files are in {demo.work_dir}."
    )
