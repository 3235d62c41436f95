"""The strategy engine's loops, traced under the real TPUStrategy for a described TPU of 4 cores."""

import dataclasses
import types

import pytest
import tensorflow as tf

from hparams import overrides
from hparams.resolve import Choices
from input_pipeline.datasets import distributed_dataset
from tests import shards
from tests.training.engines.graphs import functions_of, with_called
from tpu_utils.runtime import Device
from training import device_settings, planning
from training.engines.strategy_engine import StrategyEngine

CORES, CLASSES = 4, 3
SETTINGS = (
    "model.model_name=toy,data.augname=None,train.batch_size=32,eval.batch_size=8,train.epochs=50,"
    "train.ema_decay=0.9,model.dropout_rate=0.1,data.mixup_alpha=0.2,model.bn_group_size=2"
)


class Described(tf.distribute.cluster_resolver.TPUClusterResolver):
    def get_tpu_system_metadata(self):
        names = [f"/job:localhost/replica:0/task:0/device:TPU:{core}" for core in range(CORES)]
        devices = [types.SimpleNamespace(name=name, device_type="TPU") for name in names]
        return tf.tpu.experimental.TPUSystemMetadata(CORES, 1, CORES, None, devices)


@pytest.fixture
def device():
    """What would be placed on a core falls back to the CPU. Nothing is run there."""
    before = tf.config.get_soft_device_placement()
    strategy = tf.distribute.TPUStrategy(Described("local"))
    tf.config.set_soft_device_placement(True)
    strategy._enable_packed_variable_in_eager_mode = False
    strategy.extended._device_input_worker_devices = strategy.extended._host_input_worker_devices
    yield Device("strategy", "tpu", replicas=CORES, strategy=strategy)
    tf.config.set_soft_device_placement(before)


def planned(folder, device, settings=""):
    shards.converted(folder, train=[[0, 1, 2]] * 4, validation=[[0, 1, 2]])
    user = overrides.parse_pairs(f"{SETTINGS},{settings}") | {"data.data_dir": str(folder)}
    plan = planning.make(Choices("auto", user), device)
    return device_settings.on_device(plan.config, device), plan.source


class Traced:
    def __init__(self, loop, dataset):
        function = loop.get_concrete_function(iter(dataset), tf.constant(2))
        self.outputs, graph = function.structured_outputs, function.graph.as_graph_def()
        functions = functions_of(graph)
        nodes = with_called(graph.node, functions)
        replicated = [node for node in nodes if "_tpu_replicate" in node.attr]
        self.on_tpu = list(with_called(replicated, functions))
        self.ops = {node.op for node in self.on_tpu}
        (metadata,) = self.of_type("TPUReplicateMetadata")
        assert metadata.attr["num_replicas"].i == CORES
        assert not metadata.attr["padding_map"].list.s  # Every shape is static.
        assert not self.ops & {"Placeholder", "VarHandleOp", "IteratorGetNext"}
        assert {n.attr["T"].type for n in self.of_type("Conv2D")} == {tf.bfloat16.as_datatype_enum}

    def of_type(self, op):
        return [node for node in self.on_tpu if node.op == op]


@pytest.mark.both_stacks
def test_training_sums_across_cores(device, tmp_path):
    config, source = planned(tmp_path, device)
    _, loop = StrategyEngine(device, source)._train_loop(config)
    traced = Traced(loop, distributed_dataset(device.strategy, config, source, start_step=0))
    # 8 gradients, 4 moving statistics and 3 readings; and two batch norms, forward and back.
    assert len(traced.of_type("CrossReplicaSum")) == 15 + 4
    assert "XlaReplicaId" in traced.ops


@pytest.mark.parametrize(
    ("multi_label", "count", "rows"),
    [
        pytest.param(False, 3, set(), marks=pytest.mark.slow),
        pytest.param(True, 3, {"scores", "labels"}, marks=pytest.mark.both_stacks),
        pytest.param(True, 10**9, {"positives", "negatives"}, marks=pytest.mark.slow),
    ],
    ids=["single-label", "multi-label", "past the budget for scores"],
)
def test_evaluation_changes_nothing_and_gathers_on_the_host(
    device, tmp_path, multi_label, count, rows
):
    config, source = planned(tmp_path, device, f"data.multiclass={multi_label}")
    source = dataclasses.replace(source, eval=dataclasses.replace(source.eval, seen=b"\1\0\0"))
    shard = dataclasses.replace(source.eval.shards[0], records=range(count))
    split = dataclasses.replace(source.eval, shards=(shard,))
    _, loop = StrategyEngine(device, source)._eval_loop(config, split)
    traced = Traced(loop, distributed_dataset(device.strategy, config, source))
    assert not [op for op in traced.ops if op.startswith(("Assign", "CrossReplica"))]
    for subset in ("", "unseen/"):
        assert traced.outputs[f"{subset}correct"].shape == [CLASSES]
        assert traced.outputs[f"{subset}examples"].dtype == tf.float64
        assert {f"{subset}rows/{name}" for name in rows} <= set(traced.outputs)
    assert "rows/outcome/group" in traced.outputs
