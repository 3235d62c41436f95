import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from training.probe import cross_validation, linear
from training.probe.cross_validation import CrossValidation


def blobs(count=150, width=12, shares=(0.6, 0.3, 0.1), spread=1.5, seed=0):
    """Features far from zero and of very different scales, as pooled ones are."""
    random = np.random.default_rng(0)
    labels = random.choice(len(shares), count, p=shares)
    centres, scales = random.normal(size=(len(shares), width)), np.geomspace(10, 1, width)
    noise = np.random.default_rng(seed + 1).normal(size=(count, width)) * spread
    values = ((centres[labels] + noise) * scales + 20).astype(np.float32)
    return values, labels, np.eye(len(shares), dtype=bool)[labels]


def fitted(values, targets, weights=None, *, prior=None, has_bias=True, **options):
    examples = CrossValidation(targets, weights, **options)
    return linear.fit(values, examples, prior=prior, has_bias=has_bias)


def reference(values, labels, weights, l2, **options):
    model = LogisticRegression(C=1 / (l2 * weights.sum()), solver="newton-cholesky", **options)
    return model.set_params(tol=1e-8).fit(values.astype(float), labels, weights)


@pytest.mark.parametrize("width, has_bias", [(12, True), (200, True), (12, False)])
@pytest.mark.both_stacks
def test_weighted_fit_is_scikit_learns(width, has_bias):
    values, labels, hot = blobs(width=width, spread=width**0.5 / 2)
    weights = np.random.default_rng(1).choice([0, 0.5, 3], len(labels))
    fit = fitted(values, hot, weights, has_bias=has_bias)
    theirs = reference(values, labels, weights, fit.l2, fit_intercept=has_bias)
    ours = special.softmax(values @ fit.kernel + fit.bias, 1)
    np.testing.assert_allclose(ours, theirs.predict_proba(values), atol=0.02)
    assert fit.bias.any() == has_bias


def test_held_out_answers_and_penalty_are_those_of_cross_validation():
    values, labels, hot = blobs()
    fit, ones = fitted(values, hot, seed=3), np.ones(len(labels))
    fold_of = cross_validation.folds(hot, np.arange(len(labels)), seed=3)

    def held_out(l2):
        answers = np.empty(hot.shape)
        for out in (fold_of == fold for fold in range(cross_validation.FOLDS)):
            model = reference(values[~out], labels[~out], ones[~out], l2)
            answers[out] = model.predict_proba(values[out])
        return answers

    np.testing.assert_allclose(fit.validation.probabilities, held_out(fit.l2), atol=0.02)
    assert fit.validation.loss == pytest.approx(log_loss(labels, held_out(fit.l2)), abs=2e-3)
    assert all(fit.validation.loss < log_loss(labels, held_out(fit.l2 * x)) for x in (0.1, 10))
    assert fit.validation.accuracy == pytest.approx(
        np.mean(fit.validation.probabilities.argmax(1) == labels)
    )


def test_several_labels_are_a_regression_each():
    values, _, hot = blobs()
    hot = np.column_stack([hot[:, :2], values[:, 0] + values[:, 3] > 45])
    fit = fitted(values, hot, sigmoid=True)
    ours = special.expit(values @ fit.kernel + fit.bias)
    for index, column in enumerate(hot.T):
        theirs = reference(values, column, np.ones(len(hot)), fit.l2).predict_proba(values)
        np.testing.assert_allclose(ours[:, index], theirs[:, 1], atol=0.02)


def test_groups_stay_whole_so_copies_do_not_flatter_the_score():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 4)
    values = random.normal(size=(40, 60)).astype(np.float32)[groups]
    hot = np.eye(2, dtype=bool)[groups % 2]
    assert fitted(values, hot).validation.accuracy > 0.95
    assert fitted(values, hot, groups=groups).validation.accuracy < 0.7


def test_every_fold_gets_its_share_of_a_rare_class():
    labels = np.array([0] * 5 + [1] * 95)
    fold_of = cross_validation.folds(np.eye(2, dtype=bool)[labels], np.arange(100), seed=0)
    assert sorted(fold_of[:5]) == [0, 1, 2, 3, 4] and set(np.bincount(fold_of)) == {20}


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("groups", [[0, 1, 2], [7, 7, 7]])
def test_one_image_to_a_class_and_none_of_one(groups, sigmoid):
    values = np.eye(3, 5, dtype=np.float32)
    fit = fitted(values, np.eye(3, 4), groups=np.array(groups), sigmoid=sigmoid)
    assert list((values @ fit.kernel + fit.bias).argmax(1)) == [0, 1, 2]
    assert np.isfinite(fit.bias).all() and (sigmoid or fit.validation.accuracy is None)


def test_a_good_prior_is_kept_where_the_examples_say_little():
    values, labels, hot = blobs(count=2000, width=40, spread=3)
    known = fitted(values[:1000], hot[:1000])
    prior = linear.Classifier(known.kernel, known.bias)

    def accuracy(fit):
        return np.mean((values[1000:] @ fit.kernel + fit.bias).argmax(1) == labels[1000:])

    with_prior, without = (fitted(values[:30], hot[:30], prior=p) for p in (prior, None))
    assert accuracy(with_prior) > max(accuracy(known) - 0.05, accuracy(without) + 0.05)


def test_a_class_that_the_prior_knows_needs_no_example():
    values, labels, hot = blobs(count=2000, width=40)
    known = fitted(values[:1000], hot[:1000])
    # A zero-shot classifier's logits differ by about this much.
    factor = 8 / np.ptp(values @ known.kernel + known.bias, axis=1).mean()
    prior = linear.Classifier(factor * known.kernel, factor * known.bias)
    few = np.flatnonzero(labels != 0)[:10]
    fit = fitted(values[few], hot[few], prior=prior)
    assert np.mean((values[labels == 0] @ fit.kernel + fit.bias).argmax(1) == 0) > 0.9


def test_a_large_set_holds_out_only_enough(monkeypatch):
    monkeypatch.setattr(cross_validation, "_ENOUGH_HELD_OUT", 50)
    values, _, hot = blobs()
    assert len(fitted(values, hot).validation.held_out) == 60
    assert list(fitted(values, hot, all_folds=True).validation.held_out) == list(range(150))


def test_only_a_clear_gain_counts():
    def fit(spread, seed):
        values, _, hot = blobs(spread=spread, seed=seed)
        return fitted(values, hot).validation

    good, poor, alike = fit(1, 0), fit(3, 0), fit(3, 1)
    assert good.is_clearly_better_than(poor) and not poor.is_clearly_better_than(good)
    assert not alike.is_clearly_better_than(poor) and not poor.is_clearly_better_than(alike)
