"""Connecting TensorFlow to the hardware that was chosen."""

import importlib.util
import os
import socket
import subprocess
import sys
import types

import pytest

from tests.conftest import ROOT, raises
from tests.tpu_utils.test_devices import tf_config
from tpu_utils import devices

TENSORFLOW_ENGINES = [
    pytest.param("estimator", marks=pytest.mark.estimator),
    pytest.param("strategy", marks=pytest.mark.both_stacks),
]


@pytest.fixture
def runtime():
    return importlib.import_module("tpu_utils.runtime")


@pytest.mark.parametrize("engine", TENSORFLOW_ENGINES)
def test_a_cpu_connects_again_and_again(runtime, engine):
    for _ in range(2):
        device = runtime.connect(devices.find(engine))
        assert device == runtime.Device(engine)
        assert (device.strategy is None) == (engine == "estimator")
        assert not device.was_preempted()
        device.check_reachable(model_dir="/runs/first")


@pytest.mark.parametrize("engine", TENSORFLOW_ENGINES)
def test_a_tpu_that_tensorflow_cannot_see_is_not_a_cpu_run(runtime, engine):
    with raises("tpu_unusable"):
        runtime.connect(devices.Placement(engine, tpu="local", generation="v4"))


@pytest.fixture
def pod(runtime, monkeypatch):
    """The real resolver and client, over a list of the TPU API's answers; the last one lasts."""
    from tensorflow.python.distribute.cluster_resolver.tpu import tpu_cluster_resolver as module

    node = {
        "state": "READY",
        "acceleratorType": "v4-32",
        "tensorflowVersion": "tpu-vm-tf-2.15.1-pod-se",
        "networkEndpoints": [{"ipAddress": "127.0.0.1", "port": 1 + i} for i in range(4)],
    }
    answers = [{}]
    system = types.SimpleNamespace(num_cores=16, num_hosts=4)
    client, resolver = module.client.Client, module.TPUClusterResolver
    monkeypatch.setattr(client, "_fetch_cloud_tpu_metadata", lambda _: node | answers[0])
    monkeypatch.setattr(resolver, "get_tpu_system_metadata", lambda _: system)
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def sleep(seconds):
        clock.now += seconds
        if len(answers) > 1:
            del answers[0]

    clock.sleep = sleep
    monkeypatch.setattr(runtime, "time", clock)
    return answers


def named(engine="auto"):
    return devices.Placement(engine, tpu="my-pod", zone="us-central2-b", project="example")


@pytest.mark.estimator
def test_a_pod_is_waited_for_described_and_watched(runtime, pod):
    pod[:] = [{"state": "CREATING"}, {"health": "UNHEALTHY_MAINTENANCE"}, {}]
    device = runtime.connect(named())
    assert pod == [{}]
    assert (device.engine, device.kind, device.description) == ("estimator", "tpu", "TPU v4-32")
    assert (device.replicas, device.hosts) == (16, 4)
    assert device.resolver.master() == "grpc://127.0.0.1:1"
    device.check_reachable(data_dir="gs://pets/data", export_dir=None)
    with raises("path_not_shared") as raised:
        device.check_reachable(data_dir="gs://pets/data", model_dir="/runs/first")
    assert "--model_dir=gs://" in str(raised.value)
    assert not device.was_preempted()
    pod[:] = [{"state": "PREEMPTED"}]
    assert device.was_preempted()


@pytest.mark.estimator
def test_estimators_preemption_thread_outlives_a_healthy_poll(runtime, pod, monkeypatch):
    from absl import flags
    from tensorflow.python.tpu import preempted_hook

    flags.FLAGS.unparse_flags()
    resolver = runtime.connect(named()).resolver
    pod[:] = [{}, {"state": "PREEMPTED"}]
    monkeypatch.setattr(preempted_hook, "time", runtime.time)
    monkeypatch.setattr(preempted_hook, "os", types.SimpleNamespace(_exit=sys.exit))
    with pytest.raises(SystemExit):
        preempted_hook._TPUPollingThread(resolver, session=None).run()
    assert pod == [{"state": "PREEMPTED"}]


@pytest.mark.estimator
@pytest.mark.parametrize(
    "node",
    [{"acceleratorType": "v5litepod-16"}, {"tensorflowVersion": "tpu-vm-tf-2.15.1-pod-pjrt"}],
)
def test_a_named_tpu_can_rule_the_estimator_out(runtime, pod, node):
    pod[:] = [node]
    with raises("engine_unavailable"):
        runtime.connect(named("estimator"))


@pytest.mark.both_stacks
def test_a_tpu_that_will_not_be_ready_ends_the_wait(runtime, pod):
    pod[:] = [{"state": "PREEMPTED"}]
    with raises("tpu_not_running"):
        runtime.connect(named())
    pod[:] = [{"state": "REPAIRING"}]
    with raises("tpu_not_ready"):
        runtime.connect(named())


@pytest.mark.skipif(importlib.util.find_spec("oauth2client"), reason="the client is installed")
def test_a_missing_api_client_is_named(runtime):
    with raises("missing_extra"):
        runtime.connect(named())


WORKER = """
import os, signal
from tpu_utils import devices
target = devices.find()
import tensorflow as tf
from tpu_utils import runtime
device = runtime.connect(target)
def total():
    share = device.strategy.run(lambda: tf.constant(1.0 if device.is_chief else 10.0))
    return float(device.strategy.reduce("sum", share, axis=None))
print(device.description, device.replicas, device.hosts, device.is_chief, total(), flush=True)
total()
if os.environ["VICTIM"] == str(device.is_chief):
    os.kill(os.getpid(), signal.SIGKILL)
while True:
    total()
"""


@pytest.mark.slow
@pytest.mark.parametrize("chief_dies", [False, True])
def test_workers_join_and_a_dead_one_ends_the_other(chief_dies):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (a, b)]
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER],
            cwd=ROOT,
            env=os.environ
            | {"TF_CONFIG": tf_config(index=index, worker=addresses), "VICTIM": str(chief_dies)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        lines = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert lines == [f"2 workers (CPU) 2 2 {is_chief} 11.0\n" for is_chief in (True, False)]
    assert all(worker.returncode for worker in workers)
