"""Float32 means float32, on devices that would multiply it in fewer bits."""

# ruff: noqa: F811
import re
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.compiler.xla.service import hlo_pb2

from benchmarks.compile_models import steps_of
from hparams import overrides
from hparams.resolve import Choices
from input_pipeline.sources import synthetic
from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import ROOT, raises
from tests.tputrain.jobs.jobs import flags, job  # noqa: F401
from tests.tputrain.jobs.tpu_api import cloud  # noqa: F401
from tpu_utils import topologies
from tpu_utils.runtime import Device
from training import planning
from training.evaluation import evaluator
from training.plan import Work
from training.run.folder import Run

TOY = "train.batch_size=8,eval.batch_size=8,eval.isize=16,train.isize=None,data.augname=None"
FLOAT32 = f"model.model_name=toy,data.ds_name=null,{TOY},runtime.mixed_precision=false"


@pytest.fixture(autouse=True)
def little_data(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(synthetic, "_COUNTS", {"train": 16, "validation": 8})


def steps_for_a_tpu(engine, mixed_precision):
    setting = f"runtime.mixed_precision={mixed_precision}"
    return steps_of("toy", "auto", TOY, setting, engine=engine, replicas=2)


def precisions(step):
    """The precisions of the operands of all of a step's convolutions and matrix products."""
    found = set()
    for computation in hlo_pb2.HloModuleProto.FromString(step.hlo.program).computations:
        for instruction in computation.instructions:
            if instruction.opcode in ("convolution", "dot"):
                found.update(instruction.precision_config.operand_precision or [0])
    return {xla_data_pb2.PrecisionConfig.Precision.Name(number) for number in found}


@pytest.mark.both_stacks
@pytest.mark.parametrize("name", ["eval", pytest.param("train", marks=pytest.mark.slow)])
def test_only_float32_asks_for_the_highest_precision(name):
    tf.config.experimental.enable_tensor_float_32_execution(True)  # As in a new process.
    assert precisions(getattr(steps_for_a_tpu("strategy", "false"), name)) == {"HIGHEST"}
    assert precisions(getattr(steps_for_a_tpu("strategy", "None"), name)) == {"DEFAULT"}


@pytest.mark.jax
@pytest.mark.slow
def test_it_reaches_the_program_that_jax_lowers_for_a_tpu():
    text = steps_for_a_tpu("jax", "false").train.lower_with_jax().as_text()
    products = re.findall(r"stablehlo\.(?:convolution|dot).*", text)
    assert len(products) > 4 and all(line.count("HIGHEST") == 2 for line in products)


def test_float32_activations_may_be_multiplied_the_fast_way():
    steps = steps_for_a_tpu("strategy", "false,runtime.full_float32=false")
    assert precisions(steps.eval) == {"DEFAULT"}


def plan_for(tpu_type, engine, settings, run=None):
    choices = Choices("auto", overrides.parse_pairs(settings))
    return planning.make(choices, Device.like(topologies.parse(tpu_type), engine), run)


def test_a_pod_that_cannot_give_full_float32_refuses_it():
    plan_for("v4-8", "strategy", FLOAT32)
    plan_for("v4-16", "jax", FLOAT32)
    plan_for("v4-16", "strategy", f"{FLOAT32},runtime.full_float32=false")
    with raises("float32_not_exact"):
        plan_for("v4-16", "strategy", FLOAT32)


def test_so_does_its_evaluation(trained):
    pod = Device.like(topologies.parse("v4-16"))
    with raises("float32_not_exact"):
        evaluator.for_run(Run(trained), {"runtime.mixed_precision": False}, pod)


def test_a_job_is_refused_before_it_rents(cloud, gcs, flags):
    outcome = job("submit", **flags | {"tpu_type": "v4-16"}, hparam_str=FLOAT32)
    assert outcome.refusal == "float32_not_exact"
    assert not cloud.created and not gcs.objects


def test_a_released_run_without_mixed_precision_resumes_on_a_pod(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/format-4", tmp_path / "copy"))
    stored = Path("run/config.yaml")
    assert Run("run").read().config.runtime.full_float32
    stored.write_text(stored.read_text().replace("mixed_precision: null", "mixed_precision: false"))

    settings = "data.data_dir=data,runtime.mixed_precision=false"
    plan = plan_for("v4-16", "strategy", settings, Run("run"))
    assert plan.work is Work.TRAIN and not plan.config.runtime.full_float32
