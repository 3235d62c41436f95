import numpy as np
import pytest
import tensorflow as tf

from hparams import architectures
from models import build_model, feature_maps, registry
from tests.conftest import raises
from tests.models.test_custom import NESTED, config_of  # noqa: F401
from tests.models.test_models import IMAGES, model_config, tiny_efficientnet, values
from tests.models.test_modern_families import shaken, tiny

slow = pytest.mark.slow
WITH_POOLING_INSIDE = """
def build_model(num_classes, image_size):
    shape = (image_size, image_size, 3)
    base = [L.Conv2D(5, 3, 4), L.BatchNormalization(), L.ReLU(), L.GlobalAveragePooling2D()]
    base = keras.Sequential([keras.Input(shape), *base])
    return keras.Sequential([keras.Input(shape), base, L.Dense(num_classes)])
"""


def layer_depths(config):
    depths = registry.block_depths(build_model(config, 32))
    return {name.partition("/")[0]: depth for name, depth in depths.items()}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (model_config("toy"), {"conv1_bn": 0, "conv2": 1, "classifier": 2}),
        (tiny_efficientnet(), {"block0_project": 1, "block4_se_reduce": 5, "head_bn": 6}),
        (tiny("dinov2-small-reg").model, {"tokens": 0, "blocks_0_norm1": 1, "blocks_1_ls2": 2}),
        (tiny("convnext-tiny").model, {"stem_1": 0, "stages_1_downsample_0": 2, "classifier": 4}),
        pytest.param(model_config("resnet18"), {"layer2_0_downsample_0": 3}, marks=slow),
        pytest.param(model_config("resnet9"), {"stem": 0, "stage3_res2": 3}, marks=slow),
        pytest.param(model_config("mobilenet"), {"conv_pw_13": 13}, marks=slow),
        pytest.param(model_config("densenet121"), {"transition1_conv": 6}, marks=slow),
        pytest.param(model_config("nasnetmobile"), {"cell15_input": 16}, marks=slow),
    ],
    ids=lambda value: getattr(value, "model_name", ""),
)
def test_a_family_declares_its_blocks(config, expected):
    depths = layer_depths(config)
    assert {name: depths[name] for name in expected} == expected
    last = depths.pop("classifier")
    assert set(depths.values()) == set(range(last))


@pytest.mark.both_stacks
def test_in_a_users_model_each_kernel_begins_a_block(config_of):  # noqa: F811
    depths = layer_depths(config_of(NESTED))
    assert list(depths.values()) == [0, 0, 1, 1, 2, 3, 3, 4]
    assert (depths["mine"], depths["classifier"]) == (1, 4)


def test_families_list_real_keys_and_a_name_alone_does_not_make_one():
    listed = {key for family in architectures.FAMILIES.values() for key in family.keys}
    assert listed <= set(vars(model_config("toy")))
    assert "model.bn_momentum" in architectures.unused_keys("dinov2-base")
    assert "model.survival_prob" not in architectures.unused_keys("convnext-tiny")
    with raises("unknown_name"):
        architectures.family("resnet19")


@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.both_stacks
def test_under_mean_pooling_the_gradient_is_the_classifiers_row(is_custom, config_of):  # noqa: F811
    model = build_model(config_of(WITH_POOLING_INSIDE) if is_custom else model_config("toy"), 32)
    classes = [2, 0, 1, 1]
    maps, gradients = tf.function(feature_maps.with_gradients(model))(IMAGES, classes)
    assert maps.shape[1:3] == (8, 8)
    features = registry.with_embeddings(model)(IMAGES)[1]
    np.testing.assert_allclose(np.mean(maps, (1, 2)), features, atol=1e-6)
    rows = values(model)["classifier/kernel"].T[classes] / 64
    np.testing.assert_allclose(gradients, np.broadcast_to(rows[:, None, None], maps.shape), 1e-5)


@pytest.mark.both_stacks
def test_a_transformers_map_is_its_patches_in_place():
    model = shaken(build_model(tiny("dinov2-small-reg", "model.depths=1").model, 32))
    changed = IMAGES.copy()
    changed[:, 8:12, 20:24] += 1
    maps_and_gradients = feature_maps.with_gradients(model)
    (before, gradients), (after, _) = (
        maps_and_gradients(x, [0, 1, 2, 0]) for x in (IMAGES, changed)
    )
    assert np.argwhere(np.abs(after - before).max((0, 3)) > 1e-5).tolist() == [[2, 5]]
    assert gradients.shape == (4, 8, 8, 16) and np.abs(gradients).max(3).min() > 0
