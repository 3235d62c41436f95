"""A quantised file is published unless it clearly loses too much."""

import numpy as np
import pytest
import scipy.stats

from hparams import make_config
from hparams.errors import GateFailed
from tests.conftest import raises
from tputrain.serving.quantization_loss import PairedOutputs
from training.evaluation.intervals import lower_bound


def outputs(probabilities):
    return {"classes": probabilities.argmax(1), "probabilities": probabilities}


def passes(count, changed, has_labels=True, max_loss=2):
    """The float model is always right, and the quantised one is wrong on `changed` images."""
    labels = np.arange(count) % 4
    wrong = np.where(np.arange(count) < changed, (labels + 1) % 4, labels)
    paired = PairedOutputs(make_config("toy"))
    given = labels[:, None] if has_labels else None
    paired.add(outputs(np.eye(4)[labels]), outputs(np.eye(4)[wrong]), given)
    try:
        paired.check(max_loss)
    except GateFailed:
        return False
    return True


def test_the_bound_of_a_mean_is_students():
    values = np.random.default_rng(0).normal(size=25)
    expected = scipy.stats.ttest_1samp(values, 0, alternative="greater").confidence_interval().low
    assert lower_bound(lambda images: values[images].mean(), 25) == pytest.approx(expected)


@pytest.mark.parametrize("has_labels", [True, False])
def test_the_same_share_is_noise_in_a_small_split_and_a_loss_in_a_large_one(has_labels, warned):
    assert passes(40, 2, has_labels)
    assert warned == ["quantization_loss_uncertain"]
    assert not passes(2000, 100, has_labels)
    assert not passes(50, 11, has_labels)
    assert passes(2000, 30, has_labels) and passes(2000, 100, has_labels, max_loss=5)


def test_several_labels_are_judged_by_mean_ap_too():
    random = np.random.default_rng(0)
    labels = np.column_stack([np.zeros(200, int), random.integers(1, 4, 200)])
    exact = np.eye(4)[labels[:, 1]] / 2 + [0.9, 0, 0, 0]
    blurred = np.column_stack([exact[:, 0], random.random((200, 3)) / 2])
    paired = PairedOutputs(make_config("toy", "data.multiclass=true"))
    paired.add(outputs(exact), outputs(blurred), labels)
    assert paired.agreement == 1
    with raises("quantization_loss") as raised:
        paired.check(2)
    assert "mean AP" in str(raised.value)
