import math

import numpy as np
import pytest

from models import build_model, registry
from models.initializers import whitening_kernel
from tests.conftest import raises
from tests.models.test_models import model_config, values


def convolved(x, kernel, pad):
    x = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel.shape[:2], (1, 2))
    return np.einsum("nhwcij,ijco->nhwo", windows, kernel)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def pooled(x):
    half = x.shape[1] // 2
    return x[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, -1).max((2, 4))


@pytest.mark.parametrize("size", [3, pytest.param(13, marks=pytest.mark.both_stacks), 16])
def test_the_network_matches_numpy(size):
    model = build_model(model_config("airbench", widths=(4, 6)), size)
    random = np.random.default_rng(0)
    for variable in registry.variables(model).values():
        variable.assign_add(random.uniform(-0.3, 0.3, variable.shape).astype(np.float32))
    images, weights = random.normal(size=(2, size, size, 3)).astype(np.float32), values(model)
    x = gelu(convolved(images, weights["whitening/kernel"], 0))
    for name in ("stage1_1", "stage1_2", "stage2_1", "stage2_2"):
        x = convolved(x, weights[f"{name}/kernel"], 1)
        x = pooled(x) if name.endswith("_1") and x.shape[1] > 1 else x
        deviation = np.sqrt(weights[f"{name}_bn/moving_variance"] + 1e-5)
        x = gelu((x - weights[f"{name}_bn/moving_mean"]) / deviation + weights[f"{name}_bn/beta"])
    expected = x.max((1, 2)) / 8 @ weights["classifier/kernel"] + weights["classifier/bias"]
    np.testing.assert_allclose(model(images, training=False), expected, rtol=1e-3, atol=1e-3)


def test_convolutions_start_as_the_identity_and_the_first_is_frozen():
    model = build_model(model_config("airbench", widths=(16, 20), width_coefficient=2.0), 8)
    x = np.random.default_rng(0).normal(size=(1, 5, 5, 32))
    y = convolved(x, values(model)["stage2_1/kernel"], 1)
    np.testing.assert_array_equal(y[..., :32], x)
    assert y.shape[-1] == 40 and y[..., 32:].std() > 0.1
    assert "whitening/kernel" not in registry.trainable_names(model)


def test_a_kernel_from_grey_images_whitens_them_and_ignores_colour():
    random = np.random.default_rng(0)
    grey = np.repeat(random.normal(size=(500, 4)) + 3 * random.normal(size=(500, 1)), 3, 1)
    filters = whitening_kernel(grey.T @ grey / 500, (2, 2, 3, 24)).reshape(12, 24)
    np.testing.assert_array_equal(filters[:, :12], -filters[:, 12:])
    outputs = grey @ filters[:, :12]
    np.testing.assert_allclose(outputs.T @ outputs / 500, np.diag([0] * 8 + [1] * 4), atol=1e-3)
    np.testing.assert_allclose(np.tile([1, 0, -1], 4) @ filters, 0, atol=1e-5)


def test_stages_must_be_given():
    with raises("bad_config_value"):
        build_model(model_config("airbench", widths=None), 8)
