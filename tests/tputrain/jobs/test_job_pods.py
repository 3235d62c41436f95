"""Pods: with JAX every host trains, and with TensorFlow the first one drives the others."""

# ruff: noqa: F811
import socket

import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tests.tputrain.jobs.jobs import (
    background,  # noqa: F401
    code_state_reason,
    either_gcloud,
    flags,  # noqa: F401
    job,
    submit_unwatched,
    wait_for_run,
)
from tests.tputrain.jobs.tpu_api import cloud, wait_until  # noqa: F401
from tputrain import cli
from tputrain.jobs import payload


def heartbeats(gcs, count):
    """Returns once the first host has reported so many more times."""

    def so_far():
        return sum(name.endswith("report.json") for name in gcs.written)

    target = so_far() + count
    wait_until(lambda: so_far() >= target)


class TestJax:
    @pytest.fixture
    def pod(self, cloud, flags):
        """A v5p-16, whose two hosts have yet to boot."""
        cloud.boots = False
        name = submit_unwatched(flags, tpu_type="v5p-16")
        cloud.boots = True
        return name

    def test_the_hosts_start_together_and_the_last_to_finish_is_waited_for(self, cloud, gcs, pod):
        cloud.boot(pod, 0, RUN="0")
        wait_until(lambda: any(name.endswith("installed-0") for name in gcs.objects))
        heartbeats(gcs, 3)
        assert not cloud.calls("tputrain")

        cloud.boot(pod, 1, RUN='"wait"')
        wait_for_run(cloud, 2)
        wait_until(lambda: "A library's words" in job("logs").json["log"])  # The first has ended.
        heartbeats(gcs, 3)
        assert job("status").json["state"] == "training"

        cloud.release()
        wait_until(lambda: cloud.is_empty)
        assert job("status").json["state"] == "finished" and cloud.deleted == [(pod, "vm")]
        first, second = cloud.calls("tputrain")
        assert first == second and first[-2:] == ["--engine=jax", "--use_tpu"]
        assert [each["TPUTRAIN_TPU_HOSTS"] for each in cloud.calls("environment")] == ["2", "2"]
        assert all("jax==0.10.2" in packages for packages in cloud.calls("pip"))

    @pytest.mark.parametrize("first", [pytest.param('"hang"', marks=pytest.mark.slow), "134"])
    def test_another_hosts_error_is_the_jobs(self, cloud, pod, first):
        cloud.boot(pod, 0, RUN=first)
        cloud.boot(pod, 1, RUN="2")
        wait_until(lambda: cloud.is_empty)
        reason = "On host 1: The trainer's own words."
        assert code_state_reason(job("status", watch=True)) == (2, "failed", reason)
        assert "A library's words" in job("logs").json["log"].partition("==> Host 1")[2]

    def test_a_stop_waits_for_whichever_host_writes_the_checkpoint(self, cloud, pod):
        cloud.boot(pod, 0, RUN='"hang"')
        cloud.boot(pod, 1, RUN='"hang"', SAVE_SECONDS="1.5")
        wait_for_run(cloud, 2)
        assert job("stop").json["state"] == "stopped"
        assert len(cloud.calls("checkpoint")) == 2 and cloud.is_empty

    def test_the_preemption_of_one_host_ends_the_others(self, cloud, pod):
        for host in (0, 1):
            cloud.boot(pod, host, RUN='"hang"')
        wait_for_run(cloud, 2)
        cloud.preempted.add(pod)
        cloud.run_script("shutdown-script", pod, 1)
        wait_until(lambda: cloud.is_empty)
        assert job("status").json["state"] == "preempted" and len(cloud.calls("checkpoint")) == 2

    @either_gcloud
    def test_the_users_own_pod_is_reached_host_by_host(self, cloud, flags):
        endpoints = [{"ipAddress": f"127.0.0.{n}"} for n in (1, 2)]
        fields = {"runtimeVersion": "v2-alpha-tpuv5", "networkEndpoints": endpoints}
        cloud.add_tpu("mine", acceleratorType="v5p-16", **fields)
        cloud.script_trainer(0, 0)
        submit_unwatched(flags, tpu="mine", tpu_type="", internal_ips=True)
        wait_until(lambda: len(cloud.calls("tputrain")) == 2 and not cloud.processes())
        assert job("status").json["state"] == "finished" and "mine" in cloud.nodes


def test_a_preempted_tensorflow_host_stays_up_until_the_checkpoint_is_written(
    cloud, flags, background
):
    cloud.boots = False
    name = submit_unwatched(flags, tpu_type="v4-16", poll_seconds=3)
    cloud.boots = True
    for host in (1, 0):
        cloud.boot(name, host, RUN='"hang"', SAVE_SECONDS="1")
    wait_for_run(cloud)
    cloud.preempted.add(name)
    first = background(cloud.run_script, "shutdown-script", name, 0)
    cloud.run_script("shutdown-script", name, 1)
    assert cloud.calls("checkpoint")
    first.result()


@pytest.mark.parametrize(
    ("endpoints", "hosts"),
    [
        ("a:7:127.0.0.1,b:8:localhost", ["127.0.0.1", "localhost"]),
        pytest.param("localhost,127.0.0.1", ["localhost", "127.0.0.1"], marks=pytest.mark.slow),
    ],
)
def test_tensorflow_is_given_the_hosts_of_the_metadata_once_they_listen(
    cloud, gcs, flags, monkeypatch, endpoints, hosts
):
    from tensorflow.python.distribute.cluster_resolver.tpu.tpu_cluster_resolver import (
        TPUClusterResolver,
    )

    cloud.endpoints = endpoints
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        monkeypatch.setattr(payload, "SERVER_PORT", port)
        submit_unwatched(flags, tpu_type="v4-16")
        wait_until(lambda: "Installed" in job("logs").json["log"])
        heartbeats(gcs, 3)
        assert not cloud.calls("tputrain")
        server.listen()
        wait_until(lambda: cloud.is_empty)
    resolver = TPUClusterResolver(cli.parse(cloud.calls("tputrain")[0]).request.tpu)
    assert resolver.cluster_spec().as_dict() == {"worker": [f"{host}:{port}" for host in hosts]}
    assert not resolver._cloud_tpu_client.api_available()
