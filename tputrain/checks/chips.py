"""The speed, host size and price that Google publishes for each TPU generation."""

from __future__ import annotations

from typing import NamedTuple

from tpu_utils.topologies import Topology

PRICE_DATE = "2026-10"


class Chip(NamedTuple):
    dollars_per_hour: tuple[float, float]  # The lowest and highest on-demand list price.
    flops_per_second: float  # In bfloat16.
    bytes_per_second: float  # The bandwidth of its memory (HBM).
    host_vcpus: dict[int, int]  # From the number of chips in a host to that host's vCPUs.


CHIPS = {
    "v2": Chip((1.24, 1.50), 45e12, 600e9, {4: 96}),
    "v3": Chip((2.00, 2.20), 123e12, 900e9, {4: 96}),
    "v4": Chip((3.22, 3.22), 275e12, 1200e9, {4: 240}),
    "v5e": Chip((1.20, 1.20), 197e12, 819e9, {1: 24, 4: 112, 8: 224}),
    "v5p": Chip((4.20, 4.20), 459e12, 2765e9, {4: 208}),
    "v6e": Chip((2.70, 2.70), 918e12, 1638e9, {1: 44, 4: 180, 8: 360}),
    "tpu7x": Chip((12.00, 12.00), 2307e12, 7380e9, {4: 224}),
}


def total_vcpus(topology: Topology) -> int:
    """The number of vCPUs in all of the TPU's hosts together."""
    chips_per_host = topology.chips // topology.hosts
    return CHIPS[topology.generation].host_vcpus[chips_per_host] * topology.hosts
