"""TPUEstimator's `model_fn`: the shared steps, in the form that TensorFlow 2.15 asks for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from hparams import Config, errors
from input_pipeline import sources
from input_pipeline.datasets import Batch, images_of
from models import registry
from tpu_utils.checkpoints import STEP
from training import outputs, replicas, summaries
from training.device_settings import with_precision
from training.evaluation import metrics
from training.state import READINGS, TrainState, model_for, scored_variables
from training.step import train_step

v1 = tf.compat.v1
Params = Mapping[str, Any]
_Metric = tuple[tf.Tensor, tf.Operation]  # Its value, and what updates it.


def model_fn(features: dict, labels: tf.Tensor | None, mode: str, params: Params) -> Any:
    """Returns the `TPUEstimatorSpec` for TRAIN, EVAL or PREDICT.

    `params` is `input_fn`'s. With `summary_dir` in it, a host call writes summaries there.
    Evaluation's metrics are sums: divide `top1` by `examples` for the accuracy. On a TPU,
    activations are bfloat16 unless `runtime.mixed_precision` says otherwise.
    """
    build = {"train": _train, "eval": _evaluate, "infer": _predict}[mode]
    config = with_precision(params["config"], on_tpu=params.get("use_tpu", False))
    return build(config, (features, labels), params)


# Models are built under `tf.init_scope`, or their input Placeholder would land in the TPU's loop.
# Steps are called through `tf.function`, which keeps their reads and assignments in order.


def _train(config: Config, batch: Batch, params: Params) -> Any:
    if config.train.stages > 1:
        errors.warn(
            (
                "train.stages=%d has no effect in model_fn, which trains at the final size of %d px. "
                "`tputrain train` runs the stages; train.stages=0 silences this."
            )
            % (*(config.train.stages, config.train_size),),
            code="unused_key",
        )
    source = params.get("source") or sources.open_source(config, eval=False)
    assert source.train is not None
    num_images = source.train.num_examples
    with tf.init_scope():
        state = TrainState(config, v1.train.get_global_step(), params.get("on_cpu", False))
    if "on_state" in params:
        params["on_state"](state)
    cores = params["context"].num_replicas if params["use_tpu"] else 1

    @tf.function(autograph=False)
    def step(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        replica = replicas.on_tpu(config.model, cores)
        return train_step(config, num_images, state, replica, batch), state.step.read_value()

    readings, reached = step(batch)
    host_call = None
    if "summary_dir" in params and not config.runtime.skip_host_call:
        host_call = _summary_writer(config, params["summary_dir"]), [reached[None], readings[None]]
    return v1.estimator.tpu.TPUEstimatorSpec(
        "train",
        loss=readings[READINGS.index("loss/xent")],
        train_op=reached.op,
        host_call=host_call,
        scaffold_fn=_scaffold(state.saved),
    )


def _summary_writer(config: Config, folder: str) -> Callable[..., list]:
    def host_call(steps: tf.Tensor, readings: tf.Tensor) -> list:
        """Gets a row from each core. The rows are equal."""
        due = tf.equal(steps[0] % config.runtime.log_step_count_steps, 0)
        writer = tf.summary.create_file_writer(folder, max_queue=1000)
        with writer.as_default(), tf.summary.record_if(due):
            summaries.write_readings(config, steps[0], readings[0])
        return v1.summary.all_v2_summary_ops()

    return host_call


def _evaluate(config: Config, batch: Batch, params: Params) -> Any:
    with tf.init_scope():
        model = model_for(config, config.eval.isize)
    # Rows need room, so they are kept only for a caller who says how many batches there will be.
    batches = params.get("eval_batches", 0)
    count = params["source"].eval.num_examples if batches else 0
    found = tf.function(lambda b: metrics.eval_step(config, count, model, b), autograph=False)(
        batch
    )

    def totals(**by_core: tf.Tensor) -> dict[str, _Metric]:
        """Runs on the host."""
        return {
            name: _concatenated(value, batches) if metrics.is_rows(name) else _summed(value)
            for name, value in by_core.items()
        }

    kept = {
        f"sum_{k}": value[None] for k, value in found.items() if batches or not metrics.is_rows(k)
    }
    return v1.estimator.tpu.TPUEstimatorSpec(
        "eval",
        loss=tf.math.divide_no_nan(found["loss"], found["examples"]),
        eval_metrics=(totals, kept),
        scaffold_fn=_scaffold(scored_variables(config, model)),
    )


def _summed(by_core: tf.Tensor) -> _Metric:
    total = _local_zeros(by_core.shape[1:], tf.float64)
    add = total.assign_add(tf.reduce_sum(tf.cast(by_core, tf.float64), 0), read_value=False)
    return total.read_value(), add


def _concatenated(by_core: tf.Tensor, batches: int) -> _Metric:
    kept, filled = (
        _local_zeros([batches, *by_core.shape[1:]], tf.float32),
        _local_zeros([], tf.int64),
    )
    cores = tf.shape(by_core, tf.int64)[0]
    end = filled.assign_add(cores).read_value()
    add = tf.raw_ops.ResourceScatterUpdate(
        resource=kept.handle, indices=tf.range(end - cores, end), updates=by_core
    )
    return tf.reshape(kept.read_value(), [-1, *by_core.shape[2:]]), add


def _local_zeros(shape: Any, dtype: tf.DType) -> tf.Variable:
    with tf.init_scope():  # On a TPU, metrics are made inside a control-flow context.
        local = [v1.GraphKeys.LOCAL_VARIABLES]
        start = tf.zeros(shape, dtype)
        return v1.Variable(start, trainable=False, collections=local, use_resource=True)


def _predict(config: Config, batch: Batch, params: Params) -> Any:
    with tf.init_scope():
        model = model_for(config, config.eval.isize)
        served = registry.with_embeddings(model)
    features, _ = batch
    images = features["image"]  # From the serving receiver, which does not transpose.
    if "valid" in features:  # From `input_fn`.
        images = images_of(config, (features, features["valid"]), config.eval.isize)
    answers = outputs.by_signature(config, served, images)
    return v1.estimator.tpu.TPUEstimatorSpec(
        "infer",
        predictions=answers[outputs.CLASSIFY],
        export_outputs={name: tf.estimator.export.PredictOutput(a) for name, a in answers.items()},
        scaffold_fn=_scaffold(scored_variables(config, model)),
    )


def _scaffold(variables: Mapping[str, tf.Variable]) -> Callable[[], Any]:
    def scaffold() -> Any:
        named = {**variables, STEP: v1.train.get_global_step()}
        saver = v1.train.Saver(named, max_to_keep=None, save_relative_paths=True)
        v1.add_to_collection(v1.GraphKeys.SAVERS, saver)  # Where hooks look for it.
        # The variables that no checkpoint holds start afresh in every session.
        saved = {variable.ref() for variable in named.values()}
        others = [variable for variable in v1.global_variables() if variable.ref() not in saved]
        unset = v1.report_uninitialized_variables(list(named.values()))
        return v1.train.Scaffold(
            saver=saver,
            # An export never runs this, and TensorFlow logs an error if `unset` goes unused.
            ready_for_local_init_op=tf.identity(unset),
            local_init_op=tf.group(
                v1.train.Scaffold.default_local_init_op(), v1.variables_initializer(others)
            ),
        )

    return scaffold
