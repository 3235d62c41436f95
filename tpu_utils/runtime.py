"""Connects an engine to the hardware that `devices.find` chose."""

from __future__ import annotations

import dataclasses
import logging
import os
import re
import sys
import time
from typing import Any

import tensorflow as tf

from hparams.errors import Failure, UserError, warn
from tpu_utils import memory, storage, topologies
from tpu_utils.devices import INSTALL_JAX, LOCAL, Placement

_log = logging.getLogger(__name__)

_WAIT_SECONDS = 1200
_POLL_SECONDS = 15
_PREEMPTED_STATES = ("PREEMPTED", "TERMINATED")
_FINAL_STATES = (*_PREEMPTED_STATES, "STOPPING", "STOPPED", "DELETING")
_BFLOAT16_COMPUTE_CAPABILITY = (8, 0)  # NVIDIA's Ampere. A T4 has 7.5.


@dataclasses.dataclass(frozen=True)
class Device:
    """The connected hardware of a run, and the engine that uses it."""

    engine: str  # "estimator", "strategy" or "jax".
    kind: str = "cpu"  # "cpu", "gpu" or "tpu".
    description: str = "CPU"
    replicas: int = 1
    hosts: int = 1
    is_chief: bool = True
    strategy: Any = None  # The tf.distribute.Strategy, for the strategy engine.
    mesh: Any = None  # The jax.sharding.Mesh, for the JAX engine.
    resolver: Any = None  # TensorFlow's cluster resolver, for a TPU.
    job_name: str | None = None
    compute_capability: tuple[int, ...] = ()  # That of the oldest GPU. Empty if it is unknown.
    host_mb: int = dataclasses.field(default_factory=memory.of_this_host)

    def __post_init__(self) -> None:
        if self.engine == "strategy" and self.strategy is None:
            object.__setattr__(self, "strategy", tf.distribute.get_strategy())

    @property
    def has_fast_bfloat16(self) -> bool:
        return self.kind == "tpu" or self.compute_capability >= _BFLOAT16_COMPUTE_CAPABILITY

    @property
    def supports_channels_first(self) -> bool:
        """TensorFlow's own CPU kernels do not. The JAX engine uses XLA's."""
        return self.kind != "cpu" or self.engine == "jax"

    @property
    def supports_full_float32(self) -> bool:
        """TensorFlow's servers compile the steps themselves, and our setting cannot reach them."""
        return self.engine == "jax" or not self.has_remote_hosts

    @property
    def has_remote_hosts(self) -> bool:
        """Whether TensorFlow's servers on a TPU's hosts run the steps, and not this process."""
        return self.resolver is not None and bool(self.resolver.cluster_spec())

    @classmethod
    def like(cls, topology: topologies.Topology | None, engine: str = "strategy") -> Device:
        """Describes a TPU of this topology without connecting to one. None describes the CPU."""
        if topology is None:
            return cls(engine)
        device = cls(
            engine,
            kind="tpu",
            description=f"TPU {topology.api_name}",
            replicas=topology.replicas,
            hosts=topology.hosts,
            host_mb=memory.of_tpu_host(topology.replicas, topology.hosts),
        )
        if topology.hosts == 1:
            return device
        # Only the number of addresses matters. Nothing connects to them.
        cluster = tf.train.ClusterSpec({"worker": ["localhost:0"] * topology.hosts})
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster)
        return dataclasses.replace(device, resolver=resolver, job_name="worker")

    def check_reachable(self, **paths: str | None) -> None:
        """Refuses local paths if the TPU has remote hosts. Each keyword is the name of a flag."""
        if not self.has_remote_hosts:
            return
        for flag, path in paths.items():
            if not path or storage.is_remote(path):
                continue
            message = (
                f"{path} is on this machine, so the hosts of {self.description} cannot open it. "
                f"Use a bucket: --{flag}=gs://BUCKET/FOLDER (`gcloud storage cp --recursive` "
                "copies a folder there)."
            )
            if flag == "data_dir":
                message += (
                    " `train` prepares a TFDS set in that folder, and with "
                    "--hparam_str=data.ds_name=null it writes synthetic images there."
                )
            raise UserError(message, code="path_not_shared")

    def was_preempted(self) -> bool:
        """Whether Google has preempted the TPU. Only a TPU that was given by name can be asked."""
        client = _tpu_client(self.resolver)
        try:
            return client is not None and client.state() in _PREEMPTED_STATES
        except Exception:  # The caller is handling another error, which this must not hide.
            _log.debug("The TPU's state could not be read.", exc_info=True)
            return False


def connect(placement: Placement) -> Device:
    """Connects to the hardware. Call it before any TensorFlow op, or a cluster cannot be joined."""
    if placement.engine == "jax":
        return _connect_jax(placement)
    if placement.tpu:
        return _connect_tpu(placement)
    return _connect_cpu_or_gpu(placement)


def _connect_cpu_or_gpu(placement: Placement) -> Device:
    capabilities = [
        tf.config.experimental.get_device_details(gpu).get("compute_capability", ())
        for gpu in tf.config.list_physical_devices("GPU")
    ]
    capability = min(capabilities, default=())
    gpus = len(capabilities)
    if placement.gpus and not gpus:
        warn(
            "This machine has a GPU that TensorFlow cannot use, so the CPU does the work. "
            "pip install '.[gpu]' in tputrain's folder adds the libraries.",
            code="gpu_unusable",
        )
    kind = "gpu" if gpus else "cpu"
    description = f"{gpus} GPUs" if gpus > 1 else kind.upper()
    if placement.engine == "estimator":
        return Device("estimator", kind, kind.upper(), compute_capability=capability)
    if placement.workers > 1:
        _log.info("Waiting for the %d workers that TF_CONFIG lists.", placement.workers)
        # This starts TensorFlow's coordination service, whose heartbeats end the other workers
        # with an error when one dies.
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        description = f"{placement.workers} workers ({description})"
    elif gpus > 1:
        strategy = tf.distribute.MirroredStrategy()
    else:
        strategy = tf.distribute.get_strategy()
    return Device(
        "strategy",
        kind,
        description,
        replicas=strategy.num_replicas_in_sync,
        hosts=max(placement.workers, 1),
        is_chief=placement.is_chief,
        strategy=strategy,
        compute_capability=capability,
    )


def _connect_jax(placement: Placement) -> Device:
    from tpu_utils import jax_runtime

    if placement.gpus:
        tf.config.set_visible_devices([], "GPU")  # TensorFlow only reads the data, and traces.
    mesh = jax_runtime.mesh(placement)
    kind = mesh.local_devices[0].platform
    hosts = mesh.size // len(mesh.local_devices)
    if kind == "tpu":
        cores = "1 core" if mesh.size == 1 else f"{mesh.size} cores"
        description = f"TPU {placement.generation} ({cores})"
    elif mesh.size == 1:
        description = kind.upper()
    elif kind == "gpu":
        description = f"{mesh.size} GPUs"
    else:
        description = f"{mesh.size} CPU devices"
    if hosts > 1:
        description += f" on {hosts} hosts"
    return Device(
        "jax",
        kind,
        description,
        replicas=mesh.size,
        hosts=hosts,
        is_chief=mesh.local_devices[0].process_index == 0,
        mesh=mesh,
        compute_capability=min(map(_jax_compute_capability, mesh.devices)),
    )


def _jax_compute_capability(device: Any) -> tuple[int, ...]:
    """JAX gives it as text, such as "8.6", for NVIDIA's GPUs. Other devices have none."""
    match = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
    return (int(match[1]), int(match[2])) if match else ()


def _connect_tpu(placement: Placement) -> Device:
    resolver = _cluster_resolver(placement)
    client = _tpu_client(resolver)
    if client:
        # TPUEstimator's preemption thread polls through this client, which reads absl's global
        # flags. We never parse those, so they are marked as parsed and keep their defaults.
        sys.modules[type(client).__module__].FLAGS.mark_as_parsed()
        _wait_until_healthy(client)
        tpu_type = client.accelerator_type()
        placement = dataclasses.replace(  # Checks the engine again, now that the TPU is known.
            placement,
            generation=topologies.parse(tpu_type).generation,
            pjrt="pjrt" in (client.runtime_version() or ""),
        )

    if placement.engine == "estimator":
        strategy = None
        with tf.Graph().as_default():  # In eager mode, this would count this machine's devices.
            system = resolver.get_tpu_system_metadata()
        replicas = system.num_cores
        hosts = system.num_hosts
        _require_cores(placement, replicas)
    else:
        strategy = _tpu_strategy(placement, resolver)
        replicas = strategy.num_replicas_in_sync
        hosts = strategy.extended.num_hosts

    if client:
        description = f"TPU {tpu_type}"
    else:
        description = f"TPU {placement.generation or placement.tpu} ({replicas} cores)"
    is_attached = placement.tpu == LOCAL
    return Device(
        placement.engine,
        "tpu",
        description,
        replicas=replicas,
        hosts=hosts,
        strategy=strategy,
        resolver=resolver,
        job_name=placement.job_name,
        host_mb=memory.of_this_host() if is_attached else memory.of_tpu_host(replicas, hosts),
    )


def _tpu_strategy(placement: Placement, resolver: Any) -> Any:
    """Initialises the TPU and returns its TPUStrategy."""
    if placement.tpu != LOCAL:
        join_hosts(resolver)
    _require_cores(placement, len(tf.config.list_logical_devices("TPU")))
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def join_hosts(resolver: Any) -> None:
    """Connects to the cluster's hosts, and makes remote ops synchronous.

    By default a remote op is only queued: a checkpoint or a summary is not yet written when the
    call returns, a file may be removed before it is read, and an error comes out of a later op.
    """
    os.environ["TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE"] = "false"
    tf.config.experimental_connect_to_cluster(resolver)


def _cluster_resolver(placement: Placement) -> Any:
    try:
        return tf.distribute.cluster_resolver.TPUClusterResolver(
            placement.tpu,
            placement.zone,
            placement.project,
            job_name=placement.job_name or "worker",
        )
    except OSError as error:  # It asks the metadata server for a missing zone or project.
        raise UserError(
            f"The zone and project of TPU {placement.tpu} are unknown, since this machine is not "
            "on Google Cloud. Pass --tpu_zone and --gcp_project.",
            code="missing_flag",
        ) from error


def _tpu_client(resolver: Any) -> Any:
    """Returns the Cloud TPU API client of a TPU that was given by name, or None."""
    if resolver is None:
        return None
    # There are two implementations: cloud-tpu-client, and TensorFlow's copy of it. The resolver has
    # imported one, and importing the other would define an absl flag twice.
    client = resolver._cloud_tpu_client
    return client if client and client.api_available() else None


def _wait_until_healthy(client: Any) -> None:
    """Waits until the TPU is ready. Raises at once if it has been stopped or preempted.

    The client's own `wait_for_healthy` would wait its full 20 minutes for a preempted TPU, and for
    one that reports no health.
    """
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        state, health = _state_and_health(client)
        if state == "READY" and health in (None, "HEALTHY", "HEALTH_UNSPECIFIED"):
            return
        if state in _FINAL_STATES:
            raise UserError(
                f"TPU {client.name()} is {state}. Start it or create it again, then run the same "
                "command; `tputrain job submit` does that by itself.",
                code="tpu_not_running",
            )
        status = f"TPU {client.name()} is {state}, with health {health or 'unknown'}"
        if time.monotonic() > deadline:
            raise Failure(
                f"{status}, after {_WAIT_SECONDS // 60} minutes. Create it again.",
                code="tpu_not_ready",
            )
        _log.info("%s. Waiting.", status)
        time.sleep(_POLL_SECONDS)


def _state_and_health(client: Any) -> tuple[str | None, str | None]:
    try:
        return client.state(), client.health()
    except RuntimeError as error:  # The client raises this one for missing packages.
        raise UserError(
            "Finding a TPU by name needs Google's API client: "
            "pip install google-api-python-client oauth2client",
            code="missing_extra",
        ) from error
    except Exception as error:  # Its HTTP and credential libraries share no base class.
        raise UserError(
            f"TPU {client.name()} could not be looked up: {error}\nCheck --tpu, --tpu_zone and "
            "--gcp_project against `gcloud compute tpus tpu-vm list --zone=ZONE`, and that this "
            "account has roles/tpu.viewer (`gcloud auth application-default login` signs in).",
            code="tpu_lookup_failed",
        ) from error


def _require_cores(placement: Placement, cores: int) -> None:
    """Raises a UserError that explains why, if TensorFlow found no TPU cores."""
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
        f"supports every TPU: {INSTALL_JAX} For TensorFlow's engines, replace that package with "
        "tensorflow-tpu. To run without the TPU, pass --use_tpu=false.",
        code="tpu_unusable",
    )
