import pytest

from tests.conftest import raises
from tpu_utils import topologies


@pytest.mark.parametrize(
    ("tpu_type", "api_name", "hosts", "replicas", "hbm_gib"),
    [
        ("v2-8", "v2-8", 1, 8, 8),
        ("v3-32", "v3-32", 4, 32, 16),
        ("v4-8", "v4-8", 1, 4, 32),
        ("v4-128", "v4-128", 16, 64, 32),
        ("v5e-1", "v5litepod-1", 1, 1, 16),
        ("v5e-8", "v5litepod-8", 1, 8, 16),
        (" V5LitePod-16 ", "v5litepod-16", 4, 16, 16),
        ("v5p-16", "v5p-16", 2, 8, 95),
        ("v6e-4", "v6e-4", 1, 4, 32),
        ("v6e-256", "v6e-256", 64, 256, 32),
        ("TPU7x-8", "tpu7x-8", 1, 8, 96),
    ],
)
def test_what_a_type_stands_for(tpu_type, api_name, hosts, replicas, hbm_gib):
    topology = topologies.parse(tpu_type)
    assert (topology.api_name, topology.hosts, topology.replicas) == (api_name, hosts, replicas)
    assert topology.hbm_bytes == hbm_gib * 2**30
    assert topology.runs_estimator == (tpu_type[:2] in ("v2", "v3", "v4"))


@pytest.mark.parametrize(
    "tpu_type",
    ["", "v4", "v5-8", "tpu7x-4", "v4-0", "v4-4", "v3-9", "v5e-2", "v5e-12", "v6e-512", "v2-16"],
)
def test_a_type_that_does_not_exist(tpu_type):
    with raises("unknown_tpu_type"):
        topologies.parse(tpu_type)
    assert topologies.lookup(tpu_type) is None
