import numpy as np
import pytest
import scipy.spatial
import scipy.special
from sklearn.metrics import f1_score, precision_recall_curve

from hparams import make_config, overrides
from tputrain.serving import fitting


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
    fit = fitting.fit_temperature(config(loss), temperature * logits, labels)
    assert fit.temperature == pytest.approx(temperature, rel=0.05)
    assert fit.ece_cross_validated < 0.03 and fit.ece_before > 0.06


def test_a_model_without_mistakes_is_not_made_certain(warned):
    labels = np.arange(40)[:, None] % 4
    logits = np.eye(4, dtype=np.float32)[labels[:, 0]]
    assert fitting.fit_temperature(config(), logits, labels).temperature == 1
    assert warned == ["no_mistakes_to_calibrate"]


def test_no_temperature_is_published_that_cross_validation_finds_worse():
    kept = []
    for seed in range(8):  # The logits are already calibrated, so a fit to 30 finds only noise.
        random = np.random.default_rng(seed)
        logits = random.normal(0, 2, (30, 4)).astype(np.float32)
        labels = (logits + random.gumbel(size=logits.shape)).argmax(1)[:, None]
        fit = fitting.fit_temperature(config(), logits, labels)
        assert fit.ece_cross_validated <= fit.ece_before
        kept.append(fit.temperature == 1)
    assert sum(kept) > 4


def test_no_thresholds_are_published_that_cross_validation_finds_worse():
    random = np.random.default_rng(0)
    hot = random.random((20, 50)) < 0.1
    probabilities = np.float32(np.where(hot, 0.51, 0) + 0.48 * random.random(hot.shape))
    fit = fitting.fit_thresholds(probabilities, padded(hot))
    assert (fit.thresholds == 0.5).all() and fit.macro_f1_cross_validated == 1


@pytest.mark.both_stacks
def test_each_threshold_has_the_best_f1_even_among_ties(warned):
    random = np.random.default_rng(0)
    hot = random.random((300, 4)) < [0.5, 0.1, 0.02, 0]
    noisy = scipy.special.expit(2 * hot + random.normal(-2, 1, hot.shape))
    probabilities = noisy.round(2).astype(np.float32)
    fit = fitting.fit_thresholds(probabilities, padded(hot))
    for truth, column, threshold in zip(hot.T[:3], probabilities.T, fit.thresholds, strict=False):
        precision, recall, _ = precision_recall_curve(truth, column)
        best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
        assert f1_score(truth, column >= threshold) == pytest.approx(best)
    assert fit.thresholds[3] == 0.5
    assert warned == ["classes_without_threshold"]
    before = f1_score(hot[:, :3], probabilities[:, :3] > 0.5, average="macro")
    assert fit.macro_f1_before == pytest.approx(before)


def test_thresholds_fitted_to_noise_get_no_credit_for_it():
    random = np.random.default_rng(0)
    hot, noise = random.random((60, 200)) < 0.05, random.random((60, 200), np.float32)
    fit = fitting.fit_thresholds(noise, padded(hot))
    present = hot.any(0)
    fitted = f1_score(hot[:, present], (noise >= fit.thresholds)[:, present], average="macro")
    assert fit.macro_f1_cross_validated < 0.15 < 0.18 < fitted


def test_the_asked_share_of_new_images_is_rejected():
    random = np.random.default_rng(0)
    means, labels = random.normal(size=(4, 32)), random.integers(0, 3, 9000)
    lighting = random.normal(0, 2, (9000, 1)) * random.normal(size=32)  # It varies most.
    embeddings = (means[labels] + 0.5 * random.normal(size=(9000, 32)) + lighting).astype(
        np.float32
    )
    batches = [(embeddings[at : at + 500], labels[at : at + 500, None]) for at in (0, 500)]
    centroids = fitting.fit_centroids(batches, num_classes=4)
    limit, rate = fitting.fit_max_distance(embeddings[1000:3000], centroids, 0.05)
    assert np.mean(centroids.distance(embeddings[3000:]) > limit) == pytest.approx(0.05, abs=0.012)
    others = (means[3] + embeddings - means[labels]).astype(np.float32)
    plain = [
        scipy.spatial.distance.cdist(x, means[:3], "cosine").min(1) for x in (embeddings, others)
    ]
    assert np.mean(plain[1] > np.quantile(plain[0], 0.95)) < 0.7
    assert len(centroids.directions) == 3 and np.mean(centroids.distance(others) > limit) > 0.95
    assert rate == pytest.approx(0.05, abs=0.005)
