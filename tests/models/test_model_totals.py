import dataclasses
import math
import re

import keras
import numpy as np
import pytest

from hparams import architectures, catalog
from models import model_names, registry
from models.parts import Parts
from models.transformer_layers import SelfAttention
from models.weights import timm_weights
from tests.conftest import tputrain
from tests.models.test_models import model_config
from tputrain.api.results import Catalog
from tputrain.commands.models import describe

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
    "convnext-tiny": 28_589_128,
    "convnext-small": 50_223_688,
    "convnext-base": 88_591_464,
    "convnext-large": 197_767_336,
}


@pytest.fixture
def measure(monkeypatch):
    """Counts a model's weights and multiply-adds, without allocating or tracing anything.

    Each layer's own `build` and `compute_output_shape` run. Keras's bookkeeping, which takes
    minutes over all of the models, does not.
    """
    sizes, products = [], []

    @dataclasses.dataclass
    class Shaped:
        shape: tuple

    def add_weight(layer, name=None, shape=None, **options):
        sizes.append((name, int(np.prod(tuple(shape)))))

    def apply(layer, inputs, value=None):
        shapes = [x.shape for x in inputs] if isinstance(inputs, list) else inputs.shape
        before = len(sizes)
        type(layer).build(layer, shapes)
        shape = tuple(layer.compute_output_shape(shapes))
        kernels = sum(size for name, size in sizes[before:] if name.endswith("kernel"))
        products.append(kernels * math.prod(shape[1:-1]))
        if isinstance(layer, SelfAttention):
            products.append(2 * shape[1] ** 2 * shape[2])
        return Shaped(shape)

    def count(config, size=64):
        sizes.clear()
        products.clear()
        family = registry._FAMILIES[architectures.family(config.model_name)]
        assert family(Parts(config, 0), Shaped((None, size, size, 3))).shape == (None, 1000)
        return sum(size for _, size in sizes), sum(products)

    monkeypatch.setattr(keras.layers.Layer, "add_weight", add_weight)
    monkeypatch.setattr(keras.layers.Layer, "__call__", apply)
    monkeypatch.setattr(keras.layers.Conv2D.__base__, "kernel", None, raising=False)
    return count


def rounded(number):
    return float(f"{number:.3g}")


@pytest.mark.parametrize("name", model_names())
def test_parameter_totals_and_the_catalogs_figures(name, measure):
    parameters, products = measure(model_config(name), catalog.default_size(name))
    assert name not in TOTALS or parameters == TOTALS[name]
    assert catalog.SIZES[name] == (rounded(parameters / 1e6), rounded(products / 1e9))


@pytest.mark.any_stack
def test_the_listed_weights_are_of_models_that_we_build_at_the_listed_cost(measure):
    for each in catalog.WEIGHTS:
        products = measure(model_config(each.model_name), each.image_size)[1]
        assert each.gmacs == rounded(products / 1e9), each.location
        if match := re.fullmatch(r"hf://timm/(\w+)\..*", each.location):
            assert timm_weights.our_names()[match[1]] == each.model_name


@pytest.mark.any_stack
def test_the_command_lists_the_published_costs():
    listed = tputrain("models").json
    costs = {each["model_name"]: each["gmacs"] for each in listed["architectures"]}
    published = {
        "resnet50": 4.1,
        "vit-base-patch16": 17.6,
        "convnext-tiny": 4.5,
        "mobilenet": 0.569,
    }
    assert {name: costs[name] for name in published} == pytest.approx(published, rel=0.01)
    text = describe(Catalog.from_json(listed))
    assert re.search(r"(?m)^vit-base-patch16 +86.6 M +224 px +17.6$", text)
    assert re.search(r"(?m)^hf://facebook/dinov2-small\* .* Apache-2.0 ", text)


def test_every_published_model_has_a_total():
    assert set(model_names()) - set(TOTALS) == {"toy", "resnet9", "airbench"}


def test_keys_that_change_the_totals(measure):
    def count(name, **keys):
        return measure(model_config(name, **keys))[0]

    assert count("efficientnet-b3", rounding_guard=True) == 12_320_528
    assert count("mobilenet", width_coefficient=0.5) == 1_342_536  # As Keras's, with alpha=0.5.
    # DenseNet-121 in arithmetic: four numbers to a normalised channel.
    width, total = 64, 7 * 7 * 3 * 64 + 4 * 64
    for block, layers in enumerate((6, 12, 24, 16)):
        if block:
            width, total = width // 2, total + width * (4 + width // 2)
        for _ in range(layers):
            width, total = width + 12, total + width * (4 + 9 * 12)
    total += 4 * width + 1000 * (width + 1)
    assert count("densenet121", growth_rate=12, bottleneck=False) == total
