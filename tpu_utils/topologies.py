"""What an accelerator type such as `v4-32` or `v5e-8` stands for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from hparams.errors import UserError


class _Generation(NamedTuple):
    api_name: str
    units_per_chip: int  # The number in a type's name counts TensorCores, or chips.
    replicas_per_chip: int  # In v4 and v5p, a chip's two cores act as one device.
    chips_on_lone_host: int  # The largest slice with one host. Pods have four chips to a host.
    hbm_gib: int  # Of one replica.
    sizes: tuple[int, ...] = ()  # Where they are few. The others go up in hosts.


_FLAT_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)  # From 1x1 chips to 16x16.
_GENERATIONS = {
    "v2": _Generation("v2", 2, 2, 4, 8, (8, 32, 128, 256, 512)),
    "v3": _Generation("v3", 2, 2, 4, 16),
    "v4": _Generation("v4", 2, 1, 4, 32),
    "v5e": _Generation("v5litepod", 1, 1, 8, 16, _FLAT_SIZES),
    "v5p": _Generation("v5p", 2, 1, 4, 95),
    "v6e": _Generation("v6e", 1, 1, 8, 32, _FLAT_SIZES),
    "tpu7x": _Generation("tpu7x", 2, 2, 4, 96),
}


@dataclass(frozen=True)
class Topology:
    generation: str
    api_name: str  # As gcloud takes it: v5litepod-8 for v5e-8.
    chips: int
    hosts: int
    replicas: int
    hbm_bytes: int

    @property
    def runs_estimator(self) -> bool:
        """TPUEstimator's infeed needs the stream-executor runtime, which ended with v4."""
        return self.generation in ("v2", "v3", "v4")

    @property
    def runs_tensorflow(self) -> bool:
        return self.generation != "tpu7x"


def parse(tpu_type: str) -> Topology:
    match = re.fullmatch(r"(\w+)-(\d+)", tpu_type.strip().lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in _GENERATIONS:
        raise UserError(
            f"Unknown TPU type {tpu_type!r}. Write a generation "
            f"({', '.join(_GENERATIONS)}) and a size, such as v4-8 or v5e-16.",
            code="unknown_tpu_type",
        )
    name, size = match[1], int(match[2])
    generation = _GENERATIONS[name]
    if not (size in generation.sizes if generation.sizes else size > 0 and size % 8 == 0):
        sizes = ", ".join(map(str, generation.sizes or (8, 32, 128)))
        raise UserError(
            f"There is no TPU {tpu_type}. Sizes of {name} include {sizes}.", code="unknown_tpu_type"
        )
    chips = size // generation.units_per_chip
    return Topology(
        generation=name,
        api_name=f"{generation.api_name}-{size}",
        chips=chips,
        hosts=1 if chips <= generation.chips_on_lone_host else chips // 4,
        replicas=chips * generation.replicas_per_chip,
        hbm_bytes=generation.hbm_gib << 30,
    )


def smaller(topology: Topology) -> list[Topology]:
    """The usual slices of its generation that have fewer chips."""
    name = topology.generation
    sizes = _GENERATIONS[name].sizes or [8 << doublings for doublings in range(10)]
    slices = (parse(f"{name}-{size}") for size in sizes)
    return [each for each in slices if each.chips < topology.chips]
