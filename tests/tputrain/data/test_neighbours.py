"""The search for nearest neighbours."""

import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

from tputrain.data import neighbours


@pytest.mark.parametrize(("count", "recall"), [(2, 1), (21, 1), (300, 1), (3000, 0.97)])
def test_neighbours_are_those_of_an_exact_search(count, recall):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(count, 10)) @ random.normal(size=(10, 100))
    found = neighbours.nearest(vectors)
    exact = NearestNeighbors(n_neighbors=min(count - 1, neighbours.COUNT), metric="cosine")
    distances, indexes = exact.fit(vectors).kneighbors()
    assert np.mean(found.indexes[:, :5] == indexes[:, :5]) >= recall
    assert np.mean(np.abs(found.distances - distances) < 1e-5) >= recall - 0.1
