"""Connects an engine to the hardware that `devices.find` chose."""

from __future__ import annotations

import dataclasses
import logging
import os
import sys
import time
from typing import Any

import tensorflow as tf

from hparams.errors import Failure, UserError, warn
from tpu_utils import memory, storage, topologies
from tpu_utils.devices import INSTALL_JAX, LOCAL, Placement

_log = logging.getLogger(__name__)

_WAIT_SECONDS, _POLL_SECONDS = 1200, 15
_TAKEN_AWAY = ("PREEMPTED", "TERMINATED")
_NOT_COMING_BACK = (*_TAKEN_AWAY, "STOPPING", "STOPPED", "DELETING")
_MADE_DATA = (
    " `train` prepares a TFDS set in that folder, and with --hparam_str=data.ds_name=null it "
    "writes synthetic images there."
)


@dataclasses.dataclass(frozen=True)
class Device:
    engine: str  # estimator, strategy or jax.
    kind: str = "cpu"  # Or gpu, or tpu.
    description: str = "CPU"
    replicas: int = 1
    hosts: int = 1
    is_chief: bool = True
    strategy: Any = None  # The strategy engine's.
    mesh: Any = None  # The JAX engine's.
    resolver: Any = None
    job_name: str | None = None
    host_mb: int = dataclasses.field(default_factory=memory.of_this_host)

    def __post_init__(self) -> None:
        if self.engine == "strategy" and self.strategy is None:
            object.__setattr__(self, "strategy", tf.distribute.get_strategy())

    @classmethod
    def like(cls, topology: topologies.Topology | None, engine: str = "strategy") -> Device:
        """What `connect` would find on such a TPU, or without one. No address is ever used."""
        if topology is None:
            return cls(engine)
        size = topology.replicas, topology.hosts
        device = cls(
            engine, "tpu", f"TPU {topology.api_name}", *size, host_mb=memory.of_tpu_host(*size)
        )
        if topology.hosts == 1:
            return device
        hosts = tf.train.ClusterSpec({"worker": ["localhost:0"] * topology.hosts})
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(hosts)
        return dataclasses.replace(device, resolver=resolver, job_name="worker")

    def check_reachable(self, **paths: str | None) -> None:
        """Refuses paths that the TPU's hosts cannot open. Each keyword is a flag's name."""
        if self.resolver is None or not self.resolver.cluster_spec():
            return
        for flag, path in paths.items():
            if path and not storage.is_remote(path):
                raise UserError(
                    f"{path} is on this machine, but the hosts of {self.description} open files "
                    f"themselves. Use a bucket: --{flag}=gs://BUCKET/FOLDER (`gcloud storage cp "
                    f"--recursive` copies a folder there).{_MADE_DATA * (flag == 'data_dir')}",
                    code="path_not_shared",
                )

    def was_preempted(self) -> bool:
        """Whether Google took a named TPU away, which tells preemption from a failure."""
        api = _api(self.resolver)
        try:
            return api is not None and api.state() in _TAKEN_AWAY
        except Exception:  # The caller is handling another error, which this must not hide.
            _log.debug("The TPU's state could not be read.", exc_info=True)
            return False


def connect(placement: Placement) -> Device:
    """Call this before any TensorFlow op runs: a cluster cannot be joined afterwards."""
    if placement.engine == "jax":
        return _connect_jax(placement)
    if placement.tpu:
        return _connect_tpu(placement)
    gpus = len(tf.config.list_physical_devices("GPU"))
    if placement.gpus and not gpus:
        warn(
            "This machine has a GPU that TensorFlow cannot use, so the CPU does the work. "
            "pip install 'tensorflow[and-cuda]' adds the libraries.",
            code="gpu_unusable",
        )
    kind = "gpu" if gpus else "cpu"
    description = f"{gpus} GPUs" if gpus > 1 else kind.upper()
    if placement.engine == "estimator":
        return Device("estimator", kind, kind.upper())
    if placement.workers > 1:
        _log.info("Waiting for the %d workers that TF_CONFIG lists.", placement.workers)
        # This starts TensorFlow's coordination service, whose heartbeats end the other workers
        # with an error when one dies.
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        description = f"{placement.workers} workers ({description})"
    else:
        strategy = tf.distribute.MirroredStrategy() if gpus > 1 else tf.distribute.get_strategy()
    return Device(
        "strategy",
        kind,
        description,
        replicas=strategy.num_replicas_in_sync,
        hosts=max(placement.workers, 1),
        is_chief=placement.is_chief,
        strategy=strategy,
    )


def _connect_jax(placement: Placement) -> Device:
    from tpu_utils import jax_runtime

    if placement.gpus:
        tf.config.set_visible_devices([], "GPU")  # TensorFlow only reads the data, and traces.
    mesh = jax_runtime.mesh(placement)
    kind, count = mesh.local_devices[0].platform, mesh.size
    hosts = count // len(mesh.local_devices)
    if kind == "tpu":
        description = f"TPU {placement.generation} ({count} core{'s' * (count > 1)})"
    else:
        plural = f"{count} GPUs" if kind == "gpu" else f"{count} CPU devices"
        description = plural if count > 1 else kind.upper()
    if hosts > 1:
        description += f" on {hosts} hosts"
    is_chief = mesh.local_devices[0].process_index == 0
    return Device("jax", kind, description, count, hosts, is_chief, mesh=mesh)


def _connect_tpu(placement: Placement) -> Device:
    resolver = _resolve(placement)
    label = placement.generation or placement.tpu
    if api := _api(resolver):
        # TPUEstimator's preemption thread polls through this client, which reads flags of its own
        # from absl's global set. Nothing parses that set, so its defaults stand.
        sys.modules[type(api).__module__].FLAGS.mark_as_parsed()
        _wait_until_healthy(api)
        label = api.accelerator_type()
        placement = dataclasses.replace(  # Checks the engine again, now that the TPU is known.
            placement,
            generation=topologies.parse(label).generation,
            pjrt="pjrt" in (api.runtime_version() or ""),
        )
    strategy = None
    if placement.engine == "estimator":
        with tf.Graph().as_default():  # In eager mode, this would count this machine's devices.
            system = resolver.get_tpu_system_metadata()
        replicas, hosts = system.num_cores, system.num_hosts
        _require_cores(placement, replicas)
    else:
        if placement.tpu != LOCAL:
            join_hosts(resolver)
        _require_cores(placement, len(tf.config.list_logical_devices("TPU")))
        tf.tpu.experimental.initialize_tpu_system(resolver)
        strategy = tf.distribute.TPUStrategy(resolver)
        replicas, hosts = strategy.num_replicas_in_sync, strategy.extended.num_hosts
    return Device(
        placement.engine,
        "tpu",
        f"TPU {label}" if api else f"TPU {label} ({replicas} cores)",
        replicas=replicas,
        hosts=hosts,
        strategy=strategy,
        resolver=resolver,
        job_name=placement.job_name,
        host_mb=(
            memory.of_this_host() if placement.tpu == LOCAL else memory.of_tpu_host(replicas, hosts)
        ),
    )


def join_hosts(resolver: Any) -> None:
    """From here on, ops run on the cluster's hosts, and each has finished when it returns.

    By default a remote op is only queued: a checkpoint or a summary is not yet written when the
    call returns, a file may be removed before it is read, and an error comes out of a later op.
    """
    os.environ["TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE"] = "false"
    tf.config.experimental_connect_to_cluster(resolver)


def _resolve(placement: Placement) -> Any:
    try:
        return tf.distribute.cluster_resolver.TPUClusterResolver(
            placement.tpu,
            placement.zone,
            placement.project,
            job_name=placement.job_name or "worker",
        )
    except OSError as error:  # It asks the metadata server for whichever was not given.
        raise UserError(
            f"The zone and project of TPU {placement.tpu} are unknown, since this machine is not "
            "on Google Cloud. Pass --tpu_zone and --gcp_project.",
            code="missing_flag",
        ) from error


def _api(resolver: Any) -> Any:
    """A named TPU's client, as TensorFlow's own preemption hook gets it: cloud-tpu-client where
    that is installed, else TensorFlow's copy. Importing the other would define a flag twice."""
    client = resolver and resolver._cloud_tpu_client
    return client if client and client.api_available() else None


def _wait_until_healthy(api: Any) -> None:
    """The client's own `wait_for_healthy` would sit out its 20 minutes on a preempted TPU, and on
    one that reports no health."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        state, health = _status(api)
        if state == "READY" and health in (None, "HEALTHY", "HEALTH_UNSPECIFIED"):
            return
        if state in _NOT_COMING_BACK:
            raise UserError(
                f"TPU {api.name()} is {state}. Start it or create it again, then run the same "
                "command; `tputrain job submit` does that by itself.",
                code="tpu_not_running",
            )
        status = f"TPU {api.name()} is {state}, with health {health or 'unknown'}"
        if time.monotonic() > deadline:
            raise Failure(
                f"{status}, after {_WAIT_SECONDS // 60} minutes. Create it again.",
                code="tpu_not_ready",
            )
        _log.info("%s. Waiting.", status)
        time.sleep(_POLL_SECONDS)


def _status(api: Any) -> tuple[str | None, str | None]:
    try:
        return api.state(), api.health()
    except RuntimeError as error:  # The client raises this one for missing packages.
        raise UserError(
            "Finding a TPU by name takes Google's API client: "
            "pip install google-api-python-client oauth2client",
            code="missing_extra",
        ) from error
    except Exception as error:  # Its HTTP and credential libraries share no base class.
        raise UserError(
            f"TPU {api.name()} could not be looked up: {error}\nCheck --tpu, --tpu_zone and "
            "--gcp_project against `gcloud compute tpus tpu-vm list --zone=ZONE`, and that this "
            "account has roles/tpu.viewer (`gcloud auth application-default login` signs in).",
            code="tpu_lookup_failed",
        ) from error


def _require_cores(placement: Placement, cores: int) -> None:
    if cores:
        return
    if placement.tpu != LOCAL:
        raise UserError(
            f"{placement.tpu} answers, but has no TPU cores. Create it with a TensorFlow runtime "
            "for pods, such as tpu-vm-tf-2.15.1-pod-se.",
            code="tpu_has_no_cores",
        )
    raise UserError(
        f"A TPU {placement.generation} is attached, but TensorFlow cannot use it. Either another "
        "process holds it, or this is the stock `tensorflow` package. For --engine=jax, which "
        f"drives every TPU: {INSTALL_JAX} For TensorFlow's engines, replace that package with "
        "tensorflow-tpu. To run without the TPU, pass --use_tpu=false.",
        code="tpu_unusable",
    )
