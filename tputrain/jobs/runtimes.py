"""Which VM image and which engine suit a TPU."""

from __future__ import annotations

from hparams.errors import UserError
from tpu_utils.topologies import Topology

_BASE_IMAGES = {"v5e": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}


def default(topology: Topology) -> str:
    if topology.runs_estimator:
        return "tpu-vm-tf-2.15.1-pod-se" if topology.hosts > 1 else "tpu-vm-tf-2.15.1-se"
    if topology.hosts == 1:
        return _BASE_IMAGES[topology.generation]  # install.sh adds TensorFlow.
    return "tpu-vm-tf-2.18.0-pod-pjrt" + ("" if topology.generation == "v5p" else "-v5e-and-v6")


def engine(topology: Topology, runtime: str, asked: str) -> str:
    """The engine to run, once it is clear that the TPU, the image and `asked` work together."""
    suited = default(topology)
    if topology.hosts > 1 and "-pod" not in runtime:
        raise UserError(
            f"{topology.api_name} has {topology.hosts} hosts, and the runtime {runtime} starts no "
            f"TensorFlow server on them. Use {suited}."
        )
    if runtime.endswith("-se") and not topology.runs_estimator:
        raise UserError(f"The runtime {runtime} cannot drive {topology.api_name}. Use {suited}.")
    if _has_estimator(runtime):
        return "estimator" if asked == "auto" else asked
    if asked == "estimator":
        raise UserError(
            f"TPUEstimator needs TPU v2 to v4 and a tpu-vm-tf-2.15 runtime that ends in -se, not "
            f"{topology.api_name} with {runtime}. Use --engine=strategy."
        )
    return "strategy"


def packages(runtime: str) -> list[str]:
    """What TensorFlow needs, beyond tputrain's requirements, to find a pod's hosts by its name."""
    if "-pod" not in runtime:
        return []
    if _has_estimator(runtime):
        return ["cloud-tpu-client==0.10"]
    return ["google-api-python-client", "oauth2client"]  # cloud-tpu-client's pins are too old.


def _has_estimator(runtime: str) -> bool:
    return runtime.startswith("tpu-vm-tf-2.15.") and runtime.endswith("-se")
