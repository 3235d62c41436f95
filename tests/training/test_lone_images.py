"""oneDNN can be very slow on a batch of one image, so we avoid such batches or warn of them."""

import numpy as np
import pytest
import tensorflow as tf

from hparams import overrides
from hparams.resolve import Choices
from tests.conftest import HAS_ESTIMATOR, tputrain
from tpu_utils.runtime import Device
from tputrain.serving import runtimes
from training import planning, trainer
from training.evaluation import evaluator, examples, metrics
from training.run.folder import Run

# TensorFlow 2.15 does not have the problem.
WARNING_IF_AFFECTED = [] if HAS_ESTIMATOR else ["slow_batch_of_one"]

pytestmark = pytest.mark.both_stacks


@pytest.fixture(autouse=True)
def onednn(monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")


def test_a_single_image_reaches_the_model_in_a_batch_of_two(trained, monkeypatch):
    batch_sizes = []
    forward = metrics.forward

    def recording_forward(config, model, images):
        tf.numpy_function(lambda batch: batch_sizes.append(len(batch)), [images], [])
        return forward(config, model, images)

    monkeypatch.setattr(metrics, "forward", recording_forward)
    run = Run(trained)
    config = run.read().config
    classify = examples.classifier(config, run.checkpoint())
    shape = (3, config.eval.isize, config.eval.isize, 3)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)

    np.testing.assert_allclose(classify(images[:1]), classify(images)[:1], atol=1e-5)
    assert batch_sizes == [2, 3]


def test_a_saved_model_gets_a_second_image_only_if_its_kernels_are_variables(
    trained, engine, tmp_path
):
    tputrain("export", f"--model_dir={trained}", f"--export_dir={tmp_path}", f"--engine={engine}")
    runtime = runtimes.open_version(str(tmp_path / "1"))
    file = tf.io.encode_png(tf.fill([8, 8, 3], tf.constant(200, tf.uint8))).numpy()

    assert len(runtime._batch([file])) == (2 if engine == "estimator" else 1)
    alone = runtime.run([file])["probabilities"]
    np.testing.assert_allclose(alone, runtime.run([file] * 3)["probabilities"][:1], atol=1e-5)


@pytest.mark.parametrize(
    ("device", "batch_size", "expected"),
    [
        (Device("strategy"), 1, WARNING_IF_AFFECTED),
        (Device("strategy", replicas=2), 2, WARNING_IF_AFFECTED),
        (Device("strategy"), 2, []),
        (Device("strategy", "gpu"), 1, []),
    ],
)
def test_evaluation_warns_of_one_image_per_replica(trained, warned, device, batch_size, expected):
    evaluator.for_run(Run(trained), {"eval.batch_size": batch_size}, device)
    assert warned == expected


def test_there_is_no_warning_without_onednn(trained, warned, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    evaluator.for_run(Run(trained), {"eval.batch_size": 1}, Device("strategy"))
    assert warned == []


@pytest.mark.parametrize(("accumulation_steps", "expected"), [(4, WARNING_IF_AFFECTED), (2, [])])
def test_training_warns_of_one_image_per_micro_batch(shapes, warned, accumulation_steps, expected):
    user = overrides.parse_pairs(
        f"model.model_name=toy,data.data_dir={shapes / 'data'},eval.batch_size=8,"
        f"train.batch_size=4,train.grad_accum_steps={accumulation_steps}"
    )
    device = Device("strategy")
    plan = planning.make(Choices("auto", user), device)
    warned.clear()
    trainer._log_plan_and_warnings(plan, device)
    assert warned == expected
