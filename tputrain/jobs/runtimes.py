"""Which VM image, which engine and which packages suit a TPU."""

from __future__ import annotations

import re

from hparams.errors import UserError
from tpu_utils.topologies import Topology
from tputrain.jobs import pins

_BASE_IMAGES = {"v5e": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
_IMAGE_FAMILIES = {  # Compute Engine's.
    **dict.fromkeys(("v5p", "v6e"), "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"),
    "tpu7x": "ubuntu-accel-2404-amd64-tpu-tpu7x",
}


def default(topology: Topology, asked: str = "auto", compute_engine: bool = False) -> str:
    """The image for the engine `asked`."""
    generation, is_pod = topology.generation, topology.hosts > 1
    if compute_engine or generation == "tpu7x":
        return _IMAGE_FAMILIES[generation]
    if is_pod and asked == "strategy":
        # The 2.18 pod images are reported to crash, but 2.16 is older than v6e.
        is_v6e = generation == "v6e"
        return "tpu-vm-tf-2.18.0-pod-pjrt-v5e-and-v6" if is_v6e else "tpu-vm-tf-2.16.1-pod-pjrt"
    if topology.runs_estimator and asked != "jax":
        return "tpu-vm-tf-2.15.1-pod-se" if is_pod else "tpu-vm-tf-2.15.1-se"
    return _BASE_IMAGES.get(generation, "tpu-ubuntu2204-base")


def engine(topology: Topology, runtime: str, asked: str) -> str:
    """The engine to run, once it is clear that the TPU, the image and `asked` work together.

    What this machine has installed plays no part."""
    own = "estimator" if _has_estimator(runtime) else "strategy" if _has_tf(runtime) else "jax"
    chosen = own if asked == "auto" else asked
    suited = default(topology, asked)
    if chosen != "jax" and not topology.runs_tensorflow:
        raise UserError(
            f"TensorFlow does not run on TPU7x. Use --engine=jax, on {suited}.",
            code="engine_tpu_mismatch",
        )
    if runtime.endswith("-se") and not topology.runs_estimator:
        raise UserError(
            f"The runtime {runtime} cannot drive {topology.api_name}. Use {suited}.",
            code="runtime_tpu_mismatch",
        )
    if chosen == "jax" and own != "jax":
        raise UserError(
            f"--engine=jax needs a base image, and {runtime} is not. Use {suited}.",
            code="engine_runtime_mismatch",
        )
    if chosen == "estimator" and own != "estimator":
        raise UserError(
            f"TPUEstimator needs TPU v2 to v4 and a tpu-vm-tf-2.15 runtime that ends in -se, not "
            f"{topology.api_name} with {runtime}. Use --engine=jax or --engine=strategy.",
            code="engine_runtime_mismatch",
        )
    if chosen != "jax" and topology.hosts > 1 and not serves_tensorflow(runtime):
        raise UserError(
            f"{topology.api_name} has {topology.hosts} hosts, and the runtime {runtime} starts no "
            f"TensorFlow server on them. Use {suited}.",
            code="not_a_pod_runtime",
        )
    return chosen


def stack(runtime: str, engine: str) -> str:
    """The name of the VM's pins."""
    if not _has_tf(runtime):
        return "jax" if engine == "jax" else "tensorflow-tpu"
    name = re.sub(r"^(tpu-vm-tf-\d+\.\d+).*", r"\1", runtime)
    if name not in pins.STACKS:
        known = ", ".join(each for each in pins.STACKS if _has_tf(each))
        raise UserError(
            f"tputrain has no packages for the runtime {runtime}. It knows {known}.",
            code="unsupported_runtime",
        )
    return name


def serves_tensorflow(runtime: str) -> bool:
    """Whether each host runs a TensorFlow server, through which one trainer drives them all."""
    return _has_tf(runtime) and "-pod" in runtime


def _has_tf(runtime: str) -> bool:
    return runtime.startswith("tpu-vm-tf-")


def _has_estimator(runtime: str) -> bool:
    return runtime.startswith("tpu-vm-tf-2.15.") and runtime.endswith("-se")
