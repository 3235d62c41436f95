"""Connects JAX to the hardware that `devices.find` chose, and to the other hosts' processes."""

from __future__ import annotations

import logging

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from hparams.errors import UserError, warn
from tpu_utils import guards
from tpu_utils.devices import INSTALL_JAX, Placement

_log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 3600  # Hosts install at their own pace, and the chief exports after the rest.


def mesh(placement: Placement) -> Mesh:
    """Every device of every host along one axis, with each host's side by side."""
    if not placement.gpus:  # Left to itself, JAX takes a TPU that is free, and the CPU otherwise.
        jax.config.update("jax_platforms", "tpu,cpu" if placement.tpu else "cpu")
    if (placement.workers > 1 or placement.is_pod) and not jax.distributed.is_initialized():
        _join(placement)
    try:
        devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    except RuntimeError as error:
        if not placement.tpu:
            raise
        raise UserError(
            f"A TPU {placement.generation} is attached, but JAX cannot use it: {error}\nEnd any "
            "other process that holds it, such as a notebook that has run JAX. If there is none, "
            f"JAX and libtpu may not match: {INSTALL_JAX}",
            code="tpu_unusable",
        ) from error
    if placement.gpus and devices[0].platform == "cpu":
        warn(
            "This machine has a GPU that JAX cannot use, so the CPU does the work. "
            "pip install 'jax[cuda12]' adds the libraries.",
            code="gpu_unusable",
        )
    if jax.process_count() > 1:
        # The first collective connects the hosts, and on CPUs it waits for only 30 s. Later the
        # chief may be far behind, as when it converts images.
        multihost_utils.sync_global_devices("connected")
    return Mesh(np.array(devices), ("replica",))


def _join(placement: Placement) -> None:
    _log.info("Waiting for the other hosts, which must run the same command.")
    # It would take SIGTERM for itself. The trainer tells the other hosts of a signal.
    jax.config.update("jax_enable_preemption_service", False)
    # A pod's hosts are found from the TPU VM's own variables and metadata.
    cluster = (
        {}
        if placement.tpu
        else {
            "coordinator_address": placement.chief_address,
            "num_processes": placement.workers,
            "process_id": placement.rank,
            "cluster_detection_method": "deactivate",
        }
    )
    jax.distributed.initialize(
        initialization_timeout=_PATIENCE_SECONDS // 3,
        shutdown_timeout_seconds=_PATIENCE_SECONDS,
        **cluster,
    )
    guards.disconnect = jax.distributed.shutdown
