"""The chips, hosts and memory of each TPU type, such as `v4-32` or `v5e-8`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from hparams.errors import UserError


class _Generation(NamedTuple):
    api_name: str
    units_per_chip: int  # 2 if the number in a type's name counts TensorCores, 1 if chips.
    replicas_per_chip: int  # In v4 and v5p, a chip's two cores act as one device.
    max_single_host_chips: int  # A larger slice is a pod, which has four chips on each host.
    hbm_gib: int  # The memory of one replica.
    sizes: tuple[int, ...] = ()  # The valid sizes. Empty means every multiple of 8.

    def has_size(self, size: int) -> bool:
        if self.sizes:
            return size in self.sizes
        return size > 0 and size % 8 == 0


_2D_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)  # From 1x1 chips to 16x16.
_GENERATIONS = {
    "v2": _Generation("v2", 2, 2, 4, 8, (8, 32, 128, 256, 512)),
    "v3": _Generation("v3", 2, 2, 4, 16),
    "v4": _Generation("v4", 2, 1, 4, 32),
    "v5e": _Generation("v5litepod", 1, 1, 8, 16, _2D_SIZES),
    "v5p": _Generation("v5p", 2, 1, 4, 95),
    "v6e": _Generation("v6e", 1, 1, 8, 32, _2D_SIZES),
    "tpu7x": _Generation("tpu7x", 2, 2, 4, 96),
}


@dataclass(frozen=True)
class Topology:
    generation: str
    api_name: str  # As gcloud takes it: v5litepod-8 for v5e-8.
    chips: int
    hosts: int
    replicas: int
    hbm_bytes: int  # The memory of one replica.

    @property
    def runs_estimator(self) -> bool:
        """TPUEstimator's infeed needs the stream-executor runtime, which ended with v4."""
        return self.generation in ("v2", "v3", "v4")

    @property
    def runs_tensorflow(self) -> bool:
        return self.generation != "tpu7x"


def parse(tpu_type: str) -> Topology:
    """Returns the topology of a TPU type. Raises a UserError if there is no such type."""
    topology = lookup(tpu_type)
    if topology:
        return topology
    name, _ = _split_type(tpu_type)
    if name not in _GENERATIONS:
        raise UserError(
            f"Unknown TPU type {tpu_type!r}. Write a generation "
            f"({', '.join(_GENERATIONS)}) and a size, such as v4-8 or v5e-16.",
            code="unknown_tpu_type",
        )
    sizes = ", ".join(map(str, _GENERATIONS[name].sizes or (8, 32, 128)))
    raise UserError(
        f"There is no TPU {tpu_type}. Sizes of {name} include {sizes}.", code="unknown_tpu_type"
    )


def lookup(tpu_type: str) -> Topology | None:
    """Returns the topology of a TPU type, or None if there is no such type."""
    name, size = _split_type(tpu_type)
    generation = _GENERATIONS.get(name)
    if generation is None or not generation.has_size(size):
        return None
    chips = size // generation.units_per_chip
    return Topology(
        generation=name,
        api_name=f"{generation.api_name}-{size}",
        chips=chips,
        hosts=1 if chips <= generation.max_single_host_chips else chips // 4,
        replicas=chips * generation.replicas_per_chip,
        hbm_bytes=generation.hbm_gib << 30,
    )


def _split_type(tpu_type: str) -> tuple[str, int]:
    """Splits "v4-32" into ("v4", 32). Text of any other form gives ("", 0)."""
    match = re.fullmatch(r"(\w+)-(\d+)", tpu_type.strip().lower().replace("v5litepod", "v5e"))
    if match is None:
        return "", 0
    return match[1], int(match[2])


def smaller(topology: Topology) -> list[Topology]:
    """Returns the common slices of the same generation that have fewer chips."""
    name = topology.generation
    sizes = _GENERATIONS[name].sizes or [2**exponent for exponent in range(3, 13)]
    candidates = [parse(f"{name}-{size}") for size in sizes]
    return [candidate for candidate in candidates if candidate.chips < topology.chips]
