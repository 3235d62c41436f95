import numpy as np
import pytest
import scipy.spatial
import scipy.special
from sklearn.metrics import f1_score, precision_recall_curve

from hparams import make_config, overrides
from tputrain.serving import fitting

pytestmark = pytest.mark.any_stack


def config(loss="softmax"):
    plain = make_config("toy", f"data.num_classes=4,train.loss_type={loss}")
    return overrides.apply(plain, {"data.class_names": tuple("abcd")})


def padded(hot):
    return np.where(hot, np.arange(hot.shape[1]), -1)


@pytest.mark.parametrize(("loss", "temperature"), [("softmax", 3), ("softmax", 0.4), ("custom", 2)])
def test_the_temperature_that_spoiled_true_probabilities_is_found(loss, temperature):
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (4000, 4)).astype(np.float32)
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)[:, None]
    if loss == "custom":
        labels = padded(random.random(logits.shape) < scipy.special.expit(logits))
    found, figures = fitting.calibrate(config(loss), temperature * logits, labels)
    assert found == pytest.approx(temperature, rel=0.05)
    assert figures["ece_cross_validated"] < 0.03 and figures["ece_before"] > 0.06


def test_a_model_without_mistakes_is_not_made_certain(logged):
    labels = np.arange(40)[:, None] % 4
    logits = np.eye(4, dtype=np.float32)[labels[:, 0]]
    assert fitting.calibrate(config(), logits, labels)[0] == 1 and "no mistake" in logged[0]


def test_no_temperature_is_published_that_cross_validation_finds_worse():
    kept = []
    for seed in range(8):  # The logits are already calibrated, so a fit to 30 finds only noise.
        random = np.random.default_rng(seed)
        logits = random.normal(0, 2, (30, 4)).astype(np.float32)
        labels = (logits + random.gumbel(size=logits.shape)).argmax(1)[:, None]
        temperature, figures = fitting.calibrate(config(), logits, labels)
        assert figures["ece_cross_validated"] <= figures["ece_before"]
        kept.append(temperature == figures["temperature"] == 1)
    assert sum(kept) > 4


def test_no_thresholds_are_published_that_cross_validation_finds_worse():
    random = np.random.default_rng(0)
    hot = random.random((20, 50)) < 0.1
    probabilities = np.float32(np.where(hot, 0.51, 0) + 0.48 * random.random(hot.shape))
    thresholds, figures = fitting.choose_thresholds(probabilities, padded(hot))
    assert (thresholds == 0.5).all() and figures["macro_f1_cross_validated"] == 1


def test_each_threshold_has_the_best_f1_even_among_ties(logged):
    random = np.random.default_rng(0)
    hot = random.random((300, 4)) < [0.5, 0.1, 0.02, 0]
    noisy = scipy.special.expit(2 * hot + random.normal(-2, 1, hot.shape))
    probabilities = noisy.round(2).astype(np.float32)
    thresholds, figures = fitting.choose_thresholds(probabilities, padded(hot))
    for truth, column, threshold in zip(hot.T[:3], probabilities.T, thresholds, strict=False):
        precision, recall, _ = precision_recall_curve(truth, column)
        best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
        assert f1_score(truth, column >= threshold) == pytest.approx(best)
    assert thresholds[3] == 0.5 and "1 of the classes" in logged[0]
    before = f1_score(hot[:, :3], probabilities[:, :3] > 0.5, average="macro")
    assert figures["macro_f1_before"] == pytest.approx(before)


def test_thresholds_fitted_to_noise_get_no_credit_for_it():
    random = np.random.default_rng(0)
    hot, noise = random.random((60, 200)) < 0.05, random.random((60, 200), np.float32)
    thresholds, figures = fitting.choose_thresholds(noise, padded(hot))
    present = hot.any(0)
    fitted = f1_score(hot[:, present], (noise >= thresholds)[:, present], average="macro")
    assert figures["macro_f1_cross_validated"] < 0.15 < 0.18 < fitted


def test_the_asked_share_of_new_images_is_turned_away():
    random = np.random.default_rng(0)
    means, labels = random.normal(size=(4, 32)), random.integers(0, 3, 9000)
    lighting = random.normal(0, 2, (9000, 1)) * random.normal(size=32)  # It varies most.
    embeddings = (means[labels] + 0.5 * random.normal(size=(9000, 32)) + lighting).astype(
        np.float32
    )
    batches = [(embeddings[at : at + 500], labels[at : at + 500, None]) for at in (0, 500)]
    centres = fitting.centroids(batches, num_classes=4)
    limit, figures = fitting.limit_distance(embeddings[1000:3000], centres, 0.05)
    assert np.mean(centres.distance(embeddings[3000:]) > limit) == pytest.approx(0.05, abs=0.012)
    others = (means[3] + embeddings - means[labels]).astype(np.float32)
    plain = [
        scipy.spatial.distance.cdist(x, means[:3], "cosine").min(1) for x in (embeddings, others)
    ]
    assert np.mean(plain[1] > np.quantile(plain[0], 0.95)) < 0.7
    assert len(centres.directions) == 3 and np.mean(centres.distance(others) > limit) > 0.95
    assert figures["unknown_rate_cross_validated"] == pytest.approx(0.05, abs=0.005)
