"""The size and cost of the real models, against published counts and TensorFlow's FLOP counter."""

import re

import pytest
import tensorflow as tf
from tensorflow.python.framework import ops

from hparams import catalog
from models import build_model, model_names, registry
from models.weights import timm_architectures
from tests.conftest import tputrain
from tests.models.test_models import model_config
from tputrain.api.requests import Models
from tputrain.commands import models as models_command

# With the moving statistics, at 1,000 classes, as upstream's tests, Keras and timm count them.
TOTALS = {
    "efficientnetv2-b0": 7_200_312,
    "efficientnetv2-b1": 8_212_124,
    "efficientnetv2-b2": 10_178_374,
    "efficientnetv2-b3": 14_467_622,
    "efficientnetv2-s": 21_612_360,
    "efficientnetv2-m": 54_431_388,
    "efficientnetv2-l": 119_027_848,
    "efficientnetv2-xl": 208_896_832,
    "efficientnet-b0": 5_330_564,
    "efficientnet-b1": 7_856_232,
    "efficientnet-b2": 9_177_562,
    "efficientnet-b3": 12_314_268,
    "efficientnet-b4": 19_466_816,
    "efficientnet-b5": 30_562_520,
    "efficientnet-b6": 43_265_136,
    "efficientnet-b7": 66_658_680,
    "efficientnet-b8": 87_793_174,
    "efficientnet-l2": 481_399_996,
    "resnet18": 11_699_112,
    "resnet34": 21_814_696,
    "resnet50": 25_610_152,
    "resnet101": 44_654_504,
    "resnet152": 60_344_232,
    "densenet121": 8_062_504,
    "densenet169": 14_307_880,
    "densenet201": 20_242_984,
    "mobilenet": 4_253_864,
    "mobilenetv3-small": 2_554_968,
    "mobilenetv3-large": 5_507_432,
    "nasnetmobile": 5_326_716,
    "vit-tiny-patch14": 5_694_376,
    "vit-tiny-patch16": 5_717_416,
    "vit-tiny-patch32": 6_131_560,
    "vit-small-patch14": 22_004_584,
    "vit-small-patch16": 22_050_664,
    "vit-small-patch32": 22_878_952,
    "vit-base-patch14": 86_475_496,
    "vit-base-patch16": 86_567_656,
    "vit-base-patch32": 88_224_232,
    "vit-large-patch14": 304_203_752,
    "vit-large-patch16": 304_326_632,
    "vit-large-patch32": 306_535_400,
    "dinov2-small": 22_441_192,
    "dinov2-base": 87_348_712,
    "dinov2-large": 305_392_616,
    # timm adds the class token's position embedding into the token.
    "dinov2-small-reg": 22_442_344 + 384,
    "dinov2-base-reg": 87_351_016 + 768,
    "dinov2-large-reg": 305_395_688 + 1024,
    # transformers' SiglipVisionModel, and a classifier.
    "siglip-base-patch16": 92_884_224 + 769_000,
    "siglip-large-patch16": 315_894_784 + 1_025_000,
    "convnext-tiny": 28_589_128,
    "convnext-small": 50_223_688,
    "convnext-base": 88_591_464,
    "convnext-large": 197_767_336,
}
UNPUBLISHED = {"toy", "resnet9", "airbench"}
QUICK = {"resnet18", "vit-tiny-patch16", "airbench"}
PRODUCT_OPS = {"Conv2D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2"}
THREE_DIGITS = 0.006  # The catalog rounds to three significant digits.


def measure(config, image_size):
    """Builds the model, and returns its number of parameters and its GMACs for one image."""
    # In a graph, which needs Keras 2, no weight is allocated. The largest model's would take 2 GB.
    with tf.Graph().as_default() as graph:
        model = build_model(config, image_size)
        variables = registry.variables(model).values()
        num_ops_before = len(graph.get_operations())
        model(tf.zeros([1, image_size, image_size, 3]), training=False)
    flops = 0
    for op in graph.get_operations()[num_ops_before:]:
        if op.type in PRODUCT_OPS:
            flops += ops.get_stats_for_node_def(graph, op.node_def, "flops").value
    return sum(variable.shape.num_elements() for variable in variables), flops / 2e9


@pytest.mark.estimator
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in model_names()],
)
def test_a_model_has_the_published_parameters_and_the_listed_cost(name):
    parameters, gmacs = measure(model_config(name), catalog.default_size(name))
    if name not in UNPUBLISHED:
        assert parameters == TOTALS[name]
    assert catalog.SIZES[name] == pytest.approx((parameters / 1e6, gmacs), rel=THREE_DIGITS)


@pytest.mark.estimator
@pytest.mark.slow
@pytest.mark.parametrize("weights", catalog.WEIGHTS, ids=lambda weights: weights.location)
def test_known_weights_have_the_listed_cost(weights):
    _, gmacs = measure(model_config(weights.model_name), weights.image_size)
    assert weights.gmacs == pytest.approx(gmacs, rel=THREE_DIGITS)


def test_the_listed_timm_weights_load_as_the_listed_model():
    from_timm = [entry for entry in catalog.WEIGHTS if entry.location.startswith("hf://timm/")]
    assert from_timm
    for weights in from_timm:
        architecture = weights.location.removeprefix("hf://timm/").partition(".")[0]
        assert (
            timm_architectures.supported()[architecture]["model.model_name"] == weights.model_name
        )


def test_the_command_lists_the_published_sizes_and_costs():
    listed = {entry["model_name"]: entry for entry in tputrain("models").json["architectures"]}
    assert set(listed) == set(TOTALS) | UNPUBLISHED
    for name, total in TOTALS.items():
        assert listed[name]["million_parameters"] == pytest.approx(total / 1e6, rel=THREE_DIGITS)
    published_gmacs = {
        "resnet50": 4.1,
        "vit-base-patch16": 17.6,
        "convnext-tiny": 4.5,
        "mobilenet": 0.569,
    }
    for name, gmacs in published_gmacs.items():
        assert listed[name]["gmacs"] == pytest.approx(gmacs, rel=0.01)
    text = models_command.describe(models_command.run(Models()))
    assert re.search(r"(?m)^vit-base-patch16 +86.6 M +224 px +17.6$", text)
    assert re.search(r"(?m)^hf://facebook/dinov2-small\* .* Apache-2.0 ", text)


def densenet121_parameters_without_bottlenecks(growth_rate):
    """Batch norm has four numbers for each channel."""
    channels = 64
    total = 7 * 7 * 3 * channels + 4 * channels
    for block, num_layers in enumerate((6, 12, 24, 16)):
        if block > 0:
            total += channels * (4 + channels // 2)
            channels //= 2
        for _ in range(num_layers):
            total += channels * (4 + 3 * 3 * growth_rate)
            channels += growth_rate
    return total + 4 * channels + 1000 * (channels + 1)


@pytest.mark.estimator
@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        # As Keras's MobileNet with alpha=0.5.
        pytest.param("mobilenet", {"width_coefficient": 0.5}, 1_342_536, marks=pytest.mark.slow),
        # As timm's mobilenetv3_small_050 and mobilenetv3_large_075.
        pytest.param(
            "mobilenetv3-small", {"width_coefficient": 0.5}, 1_599_720, marks=pytest.mark.slow
        ),
        pytest.param(
            "mobilenetv3-large", {"width_coefficient": 0.75}, 4_012_616, marks=pytest.mark.slow
        ),
        (
            "densenet121",
            {"growth_rate": 12, "bottleneck": False},
            densenet121_parameters_without_bottlenecks(growth_rate=12),
        ),
        pytest.param(
            "efficientnet-b3", {"rounding_guard": True}, 12_320_528, marks=pytest.mark.slow
        ),
    ],
)
def test_keys_that_change_the_totals(name, keys, expected):
    parameters, _ = measure(model_config(name, **keys), 64)
    assert parameters == expected
