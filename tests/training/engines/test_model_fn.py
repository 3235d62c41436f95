"""The public `model_fn`, with the params that a user's own TPUEstimator gives it."""

from types import SimpleNamespace

import pytest
import tensorflow as tf

from hparams import make_config
from input_pipeline import input_fn
from training import model_fn

pytestmark = pytest.mark.estimator


def convolutions(shapes, mode, use_tpu, text=""):
    """The types in which a toy model convolves."""
    config = make_config("toy", f"data.data_dir={shapes / 'data'},data.num_classes=4,{text}")
    params = {"config": config, "batch_size": 4, "use_tpu": use_tpu}
    with tf.Graph().as_default() as graph:
        tf.compat.v1.train.create_global_step()
        batch = tf.compat.v1.data.make_initializable_iterator(input_fn(mode, params)).get_next()
        model_fn(*batch, mode, params | {"context": SimpleNamespace(num_replicas=1)})
    functions = graph.as_graph_def().library.function
    nodes = [node for each in functions for node in each.node_def if node.op == "Conv2D"]
    return {tf.as_dtype(node.attr["T"].type) for node in nodes}


@pytest.mark.parametrize(
    ("mode", "use_tpu", "text", "dtype"),
    [
        ("train", True, "", tf.bfloat16),
        pytest.param("eval", True, "", tf.bfloat16, marks=pytest.mark.slow),
        ("eval", True, "runtime.mixed_precision=false", tf.float32),
        pytest.param("eval", False, "", tf.float32, marks=pytest.mark.slow),
    ],
)
def test_a_tpu_gets_bfloat16_unless_told_otherwise(shapes, mode, use_tpu, text, dtype):
    assert convolutions(shapes, mode, use_tpu, f"data.augname=None,{text}") == {dtype}


def test_stages_give_a_warning_that_names_the_size(shapes, logged, warned):
    convolutions(shapes, "train", False, "train.stages=4,data.ibase=17,data.augname=None")
    assert warned == ["unused_key"] and any("32 px" in message for message in logged)
