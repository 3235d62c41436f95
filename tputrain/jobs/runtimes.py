"""Chooses the runtime (the VM's image), the engine and the packages for a TPU."""

from __future__ import annotations

import re

from hparams.errors import UserError
from tpu_utils.topologies import Topology
from tputrain.jobs import pins

# The Cloud TPU API's images without TensorFlow.
_BASE_IMAGES = {"v5e": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
_COMPUTE_ENGINE_IMAGES = {
    "v5p": "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e",
    "v6e": "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e",
    "tpu7x": "ubuntu-accel-2404-amd64-tpu-tpu7x",
}


def default_runtime(topology: Topology, engine: str = "auto", compute_engine: bool = False) -> str:
    """Returns the image that suits this TPU and engine."""
    generation = topology.generation
    is_pod = topology.hosts > 1
    if compute_engine or generation == "tpu7x":
        return _COMPUTE_ENGINE_IMAGES[generation]
    if is_pod and engine == "strategy":
        # The 2.18 pod images are reported to crash, but 2.16 is too old for v6e.
        if generation == "v6e":
            return "tpu-vm-tf-2.18.0-pod-pjrt-v5e-and-v6"
        return "tpu-vm-tf-2.16.1-pod-pjrt"
    if topology.runs_estimator and engine != "jax":
        return "tpu-vm-tf-2.15.1-pod-se" if is_pod else "tpu-vm-tf-2.15.1-se"
    return _BASE_IMAGES.get(generation, "tpu-ubuntu2204-base")


def choose_engine(topology: Topology, runtime: str, requested: str) -> str:
    """Resolves --engine=auto, and checks that the TPU, the runtime and the engine work together.

    The packages that are installed on this machine play no part.
    """
    engine = _default_engine(runtime) if requested == "auto" else requested
    suitable_runtime = default_runtime(topology, requested)
    if engine != "jax" and not topology.runs_tensorflow:
        raise UserError(
            f"TensorFlow does not run on TPU7x. Use --engine=jax, on {suitable_runtime}.",
            code="engine_tpu_mismatch",
        )
    if runtime.endswith("-se") and not topology.runs_estimator:
        raise UserError(
            f"The runtime {runtime} does not support {topology.api_name}. Use {suitable_runtime}.",
            code="runtime_tpu_mismatch",
        )
    if engine == "jax" and _has_tensorflow(runtime):
        raise UserError(
            f"--engine=jax needs a runtime without TensorFlow, but {runtime} has it. Use "
            f"{suitable_runtime}.",
            code="engine_runtime_mismatch",
        )
    if engine == "estimator" and not _has_estimator(runtime):
        raise UserError(
            f"TPUEstimator needs TPU v2 to v4 and a tpu-vm-tf-2.15 runtime that ends in -se, not "
            f"{topology.api_name} with {runtime}. Use --engine=jax or --engine=strategy.",
            code="engine_runtime_mismatch",
        )
    if engine != "jax" and topology.hosts > 1 and not runs_tensorflow_servers(runtime):
        raise UserError(
            f"{topology.api_name} has {topology.hosts} hosts, and the runtime {runtime} starts no "
            f"TensorFlow server on them. Use {suitable_runtime}.",
            code="not_a_pod_runtime",
        )
    return engine


def find_stack(runtime: str, engine: str) -> str | None:
    """Returns the key in `pins.STACKS` for this runtime and engine, or None if there is none."""
    if not _has_tensorflow(runtime):
        return "jax" if engine == "jax" else "tensorflow-tpu"
    name = re.sub(r"^(tpu-vm-tf-\d+\.\d+).*", r"\1", runtime)  # Without patch version and suffix.
    return name if name in pins.STACKS else None


def require_stack(runtime: str, engine: str) -> str:
    """Like `find_stack`, but refuses a runtime that has no pinned packages."""
    name = find_stack(runtime, engine)
    if name is None:
        supported = ", ".join(stack for stack in pins.STACKS if _has_tensorflow(stack))
        raise UserError(
            f"tputrain has no packages for the runtime {runtime}. It supports {supported}.",
            code="unsupported_runtime",
        )
    return name


def runs_tensorflow_servers(runtime: str) -> bool:
    """Whether each host runs a TensorFlow server, so that one trainer can drive them all."""
    return _has_tensorflow(runtime) and "-pod" in runtime


def _default_engine(runtime: str) -> str:
    if _has_estimator(runtime):
        return "estimator"
    if _has_tensorflow(runtime):
        return "strategy"
    return "jax"


def _has_tensorflow(runtime: str) -> bool:
    return runtime.startswith("tpu-vm-tf-")


def _has_estimator(runtime: str) -> bool:
    return runtime.startswith("tpu-vm-tf-2.15.") and runtime.endswith("-se")
