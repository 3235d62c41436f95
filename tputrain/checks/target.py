"""The TPU that a run is checked for. This module does not import TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass

from tpu_utils.topologies import Topology
from tputrain.checks.findings import Findings


@dataclass(frozen=True)
class Target:
    topology: Topology
    runtime: str  # The VM's image.
    engine: str
    data_is_in_bucket: bool  # True if a job will read the data from a bucket.
    max_hours: float | None = None  # A job's time limit.

    def expected_checks(self) -> list[str]:
        """The names of the checks that run for this target, unless an earlier one fails."""
        names = ["data", "plan", "batch", "files", "input", "CPU step", "lowering"]
        if self.engine == "estimator":
            names.append("TPU graph")
        elif self.engine == "jax":
            names.append("JAX program")
        return [*names, "compiler", "estimate"]


def check_tpu(findings: Findings, target: Target) -> None:
    """Describes the TPU, and warns of an engine that is known to fail on it."""
    topology = target.topology
    detail = (
        f"{topology.api_name}: {topology.hosts} host(s) and {topology.replicas} core(s), on "
        f"the runtime {target.runtime}, with the {target.engine} engine."
    )
    if topology.generation == "v6e" and target.engine != "jax":
        detail += " Users report that TensorFlow crashes at start-up on v6e."
        fix = "Use --engine=jax, and leave out --runtime_version to get a runtime for it."
        findings.add_warning("TPU", detail, fix, code="tensorflow_on_v6e")
    else:
        findings.add_pass("TPU", detail)
