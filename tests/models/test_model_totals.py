import dataclasses

import keras
import numpy as np
import pytest

from hparams import architectures
from models import model_names, registry
from models.parts import Parts
from tests.models.test_models import model_config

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
}


@pytest.fixture
def count_parameters(monkeypatch):
    """Counts the weights that a model's layers ask for, without allocating or tracing anything.

    Each layer's own `build` and `compute_output_shape` run. Keras's bookkeeping, which takes
    minutes over all of the models, does not.
    """
    sizes = []

    @dataclasses.dataclass
    class Shaped:
        shape: tuple

    def add_weight(layer, name=None, shape=None, **options):
        sizes.append(int(np.prod(tuple(shape))))

    def apply(layer, inputs):
        shapes = [x.shape for x in inputs] if isinstance(inputs, list) else inputs.shape
        type(layer).build(layer, shapes)
        return Shaped(tuple(layer.compute_output_shape(shapes)))

    def count(config):
        sizes.clear()
        family = registry._FAMILIES[architectures.family(config.model_name)]
        assert family(Parts(config, 0), Shaped((None, 64, 64, 3))).shape == (None, 1000)
        return sum(sizes)

    monkeypatch.setattr(keras.layers.Layer, "add_weight", add_weight)
    monkeypatch.setattr(keras.layers.Layer, "__call__", apply)
    monkeypatch.setattr(keras.layers.Conv2D.__base__, "kernel", None, raising=False)
    return count


@pytest.mark.parametrize("name", TOTALS)
def test_parameter_totals(name, count_parameters):
    assert count_parameters(model_config(name)) == TOTALS[name]


def test_every_published_model_has_a_total():
    assert set(model_names()) - set(TOTALS) == {"toy", "resnet9"}


def test_keys_that_change_the_totals(count_parameters):
    def count(name, **keys):
        return count_parameters(model_config(name, **keys))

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
