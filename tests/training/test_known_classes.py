import numpy as np
import pytest

from hparams import make_config
from models import registry
from models.weights.pretrained import Pretrained
from training import initial, known_classes
from training.state import model_for

pytestmark = pytest.mark.any_stack
THEIRS = (
    "tench, Tinca tinca",
    "crane",
    "golf ball",
    "crane",
    "Cardigan, corgi",
    "cardigan",
    "café",
)


@pytest.mark.parametrize(
    "name, row",
    [
        ("tench, Tinca tinca", 0),
        ("tench", 0),
        ("tinca_tinca", 0),
        ("Golf-Ball", 2),
        ("cardigan", 5),
        ("cafe\u0301", 6),
        ("crane", None),
        ("ball", None),
        ("tench, young", None),
    ],
)
def test_a_name_matches_the_one_class_that_it_can_mean(name, row):
    assert known_classes.matches(["new", name], THEIRS) == ({} if row is None else {1: row})


def test_the_same_classes_match_though_a_name_repeats():
    assert list(known_classes.matches(THEIRS, THEIRS).values()) == list(range(7))


def test_adding_a_class_keeps_the_others_rows(logged):
    config = make_config("toy", "data.num_classes=3,data.class_names=dog|new|cat")
    model = model_for(config, 12)
    fresh = {name: each.numpy() for name, each in registry.variables(model).items()}
    kernel = np.random.default_rng(0).normal(size=(len(fresh["classifier/kernel"]), 2))
    theirs = fresh | {
        "classifier/kernel": np.float32(kernel),
        "classifier/bias": np.float32([-7, -5]),
    }
    initial.restore(config, model, Pretrained({}, theirs, 2, ("cat", "dog")))
    ours, bias = model.get_layer("classifier").get_weights()
    np.testing.assert_allclose(ours[:, [2, 0]], kernel, rtol=1e-6)
    assert np.array_equal(ours[:, 1], fresh["classifier/kernel"][:, 1])
    assert list(bias) == [-5, -6, -7] and "for 1 of the 3 classes" in logged[0]
