"""TPUEstimator's real graphs, with use_tpu=True, for a v4-32: 4 hosts and 16 cores."""

import collections

import pytest
import tensorflow as tf

from hparams import overrides
from hparams.resolve import Choices
from input_pipeline.datasets import input_fn
from tests import shards
from tests.training.engines.graphs import functions_of, with_called
from tpu_utils import topologies
from tpu_utils.runtime import Device
from training import device_settings, planning
from training.state import READINGS

pytestmark = pytest.mark.estimator

HOSTS = [f"/job:worker/task:{host}/device:CPU:0" for host in range(4)]
EVERY_CORE = [list(range(16))]
TWO_EIGHTS = [list(range(8)), list(range(8, 16))]
SETTINGS = (
    "model.model_name=toy,data.augname=None,train.batch_size=128,eval.batch_size=64,"
    "train.ema_decay=0.9,model.dropout_rate=0.1,data.mixup_alpha=0.2,train.epochs=50"
)


class Built:
    def __init__(self, folder, mode):
        from tputrain.checks import tpu_graph

        shards.converted(folder, train=[[0, 1, 2]] * 4, validation=[[0, 1, 2]])
        device = Device.like(topologies.parse("v4-32"), "estimator")
        user = overrides.parse_pairs(SETTINGS) | {"data.data_dir": str(folder)}
        plan = planning.make(Choices("auto", user), device)
        self.input_calls = []

        def feed(mode, params):
            _, host, hosts, _ = params["context"].current_input_fn_deployment()
            self.input_calls.append((host, hosts, params["batch_size"]))
            return input_fn(mode, params)

        config = device_settings.on_device(plan.config, device)
        graph = tpu_graph.build(config, plan.source, device, mode, feed).as_graph_def()
        functions = functions_of(graph)
        replicated = [node for node in graph.node if "_tpu_replicate" in node.attr]
        self.on_tpu = list(with_called(replicated, functions))
        self.on_hosts = [node for node in graph.node if "_tpu_replicate" not in node.attr]
        self.run_by_hosts = list(with_called(self.on_hosts, functions))  # With their functions.


def of_type(nodes, op):
    return [node for node in nodes if node.op == op]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return Built(tmp_path_factory.mktemp("data"), "train")


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    return Built(tmp_path_factory.mktemp("data"), "eval")


@pytest.mark.parametrize(("graph", "batch"), [("train", 8), ("evaluate", 4)])
def test_each_host_feeds_and_hears_its_own_four_cores(request, graph, batch):
    built = request.getfixturevalue(graph)
    assert built.input_calls == [(host, 4, batch) for host in range(4)]
    (metadata,) = of_type(built.on_tpu, "TPUReplicateMetadata")
    assert metadata.attr["num_replicas"].i == 16
    cores = [(host, ordinal) for host in HOSTS for ordinal in range(4)]
    for op in ("InfeedEnqueueTuple", "OutfeedDequeueTuple"):
        nodes = of_type(built.run_by_hosts, op)
        assert sorted((node.device, node.attr["device_ordinal"].i) for node in nodes) == cores
    (infeed,) = of_type(built.on_tpu, "InfeedDequeueTuple")
    shapes = [tf.TensorShape(shape) for shape in infeed.attr["shapes"].list.shape]
    sent = dict(zip(infeed.attr["dtypes"].list.type, shapes, strict=True))
    assert sent[tf.uint8.as_datatype_enum] == [batch * 16 * 16 * 3]


@pytest.mark.parametrize("graph", ["train", "evaluate"])
def test_the_loop_has_no_placeholder_and_makes_no_variable(request, graph):
    built = request.getfixturevalue(graph)
    assert not {node.op for node in built.on_tpu} & {"Placeholder", "VarHandleOp"}
    types = {node.attr["T"].type for node in of_type(built.on_tpu, "Conv2D")}
    assert types == {tf.bfloat16.as_datatype_enum}


def test_gradients_are_summed_over_all_cores_and_batch_norm_over_eight(train):
    constants = {node.name: node.attr["value"].tensor for node in of_type(train.on_tpu, "Const")}
    groups = collections.Counter(
        str(tf.make_ndarray(constants[node.input[1].split(":")[0]]).tolist())
        for node in of_type(train.on_tpu, "CrossReplicaSum")
    )
    assert groups == {
        # 8 gradients (3 kernels, a bias, 2 gammas and 2 betas), 4 moving statistics, 3 readings.
        str(EVERY_CORE): 15,
        str(TWO_EIGHTS): 4,  # Two layers, forward and back.
    }


def test_the_host_call_writes_summaries_on_the_first_host(train):
    assert len(of_type(train.on_tpu, "OutfeedEnqueueTuple")) == 1
    assert not of_type(train.on_tpu, "WriteSummary")
    writes = of_type(train.run_by_hosts, "WriteSummary")
    assert len(writes) >= len(READINGS) and {node.device for node in writes} == {HOSTS[0]}


def test_evaluation_changes_nothing_and_sums_on_the_host(evaluate):
    assert not [node for node in evaluate.on_tpu if node.op.startswith(("Assign", "CrossReplica"))]
    adds = of_type(evaluate.on_hosts, "AssignAddVariableOp")
    assert sum(node.attr["dtype"].type == tf.float64.as_datatype_enum for node in adds) == 8
