"""Where a run is to happen, and which checks that calls for. None of this needs TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass

from tpu_utils.topologies import Topology
from tputrain.checks.checks import Check

_ENGINE_CHECKS = {"estimator": ["TPU graph"], "jax": ["JAX program"]}


@dataclass(frozen=True)
class Setting:
    topology: Topology
    runtime: str
    engine: str
    stages_data: bool  # A job copies the folder that --data_dir names to its bucket.
    max_hours: float | None = None  # A job's limit.

    def in_full(self, checks: list[Check]) -> list[Check]:
        """The TPU's row, these checks, and a row for each that a failure kept from running."""
        due = ["data", "plan", "batch", "files", "input", "CPU step", "lowering"]
        due += [*_ENGINE_CHECKS.get(self.engine, []), "compiler", "estimate"]
        missing = [name for name in due if all(check.name != name for check in checks)]
        skipped = [Check(name, "skipped", "A failure above comes first.") for name in missing]
        return [self._tpu(), *checks, *skipped]

    def _tpu(self) -> Check:
        topology = self.topology
        detail = (
            f"{topology.api_name}: {topology.hosts} host(s) and {topology.replicas} core(s), on "
            f"the runtime {self.runtime}, with the {self.engine} engine."
        )
        if topology.generation == "v6e" and self.engine != "jax":
            detail += " Users report that TensorFlow crashes on v6e as it starts."
            return Check("TPU", "warning", detail, "Use --engine=jax, on a base image.")
        return Check("TPU", "passed", detail)
