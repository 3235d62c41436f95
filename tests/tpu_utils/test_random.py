import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

from tpu_utils import random


@pytest.mark.both_stacks
@pytest.mark.parametrize(
    ("sample", "distribution"), [(random.uniform, "uniform"), (random.normal, "norm")]
)
def test_samples_follow_the_distribution_and_match_under_xla(sample, distribution):
    seed = tf.constant([3, 2**30])
    shape = [7, 31, 45]
    values = sample(shape, seed).numpy()
    compiled = tf.function(lambda seed: sample(shape, seed), jit_compile=True)(seed)
    np.testing.assert_allclose(compiled, values, atol=0 if distribution == "uniform" else 5e-5)
    assert scipy.stats.kstest(values.ravel(), distribution).pvalue > 0.01
