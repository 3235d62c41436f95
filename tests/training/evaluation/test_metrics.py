import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, roc_auc_score

from hparams import make_config
from training import losses
from training.evaluation import average_precision, metrics

MULTI_LABEL = "data.multiclass=true,train.loss_type=custom"


def scores(logits, labels, valid, text="", batch_size=128, **features):
    config = make_config("toy", f"data.num_classes={logits.shape[1]},{text}")
    batches = tf.data.Dataset.from_tensor_slices((logits, ({"valid": valid, **features}, labels)))
    totals = [metrics.batch_totals(config, sum(valid), *b) for b in batches.batch(batch_size)]
    found = metrics.scores(metrics.merged(totals), list(map(str, range(logits.shape[1]))))
    assert (found.pop("num_seen"), found.pop("without_seen")) == (None, None)
    return found


def wilson(right, count):
    return pytest.approx(list(binomtest(right, count).proportion_ci(method="wilson")))


@pytest.mark.both_stacks
def test_scores_match_numpy_and_leave_out_the_padding():
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(200, 9)).astype(np.float32), random.integers(0, 8, 200)
    found = scores(logits, labels[:, None], np.arange(200) < 150)
    logits, labels = logits[:150], labels[:150]
    guesses, ranks = logits.argmax(1), (logits > logits[range(150), labels, None]).sum(1)
    recalls = [np.mean(guesses[labels == index] == index) for index in range(8)]
    rows, confidence = found.pop("per_class"), scipy.special.softmax(logits, 1).max(1)
    gaps, _ = np.histogram(confidence, 15, (0, 1), weights=confidence - (guesses == labels))
    probabilities = scipy.special.softmax(logits, 1)
    assert found.pop("intervals") == {
        "acc_top1": wilson((ranks < 1).sum(), 150),
        "acc_top5": wilson((ranks < 5).sum(), 150),
    }
    assert found == pytest.approx(
        {
            "num_examples": 150,
            "acc_top1": np.mean(ranks < 1),
            "acc_top5": np.mean(ranks < 5),
            "loss": np.mean(np.log(np.exp(logits).sum(1)) - logits[range(150), labels]),
            "balanced_accuracy": np.mean(recalls),
            "acc_majority": np.bincount(labels).max() / 150,
            "roc_auc": roc_auc_score(np.eye(8)[labels], probabilities[:, :8]),
            "ece": np.abs(gaps).sum() / 150,
        },
        rel=1e-5,
    )
    assert [row["recall"] for row in rows] == pytest.approx([*recalls, None])
    precisions = [np.mean(labels[guesses == index] == index) for index in range(9)]
    assert [row["precision"] for row in rows] == pytest.approx(precisions)
    expected = [wilson(sum(guesses[labels == x] == x), sum(labels == x)) for x in range(8)]
    assert [row["recall_interval"] for row in rows] == [*expected, None]


def test_copies_in_a_group_do_not_narrow_the_intervals():
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(40, 3)).astype(np.float32), random.integers(0, 3, (40, 1))
    once = scores(logits, labels, [True] * 40, group=np.full(40, -1))
    rows = random.permutation(200) % 40
    copied = scores(logits[rows], labels[rows], [True] * 200, group=rows)
    assert copied["intervals"]["acc_top1"] == pytest.approx(once["intervals"]["acc_top1"])
    for ours, theirs in zip(copied["per_class"], once["per_class"], strict=True):
        assert ours["recall_interval"] == pytest.approx(theirs["recall_interval"])


@pytest.mark.both_stacks
def test_tied_and_broken_logits_do_not_flatter():
    labels = np.arange(10)[:, None]
    tied = scores(np.zeros((10, 10), np.float32), labels, [True] * 10)
    assert (tied["acc_top1"], tied["acc_top5"], tied["roc_auc"]) == (0.1, 0.5, 0.5)
    broken = scores(np.full((10, 10), np.nan, np.float32), labels, [True] * 10)
    assert (broken["acc_top1"], broken["acc_top5"], broken["loss"]) == (0, 0, None)
    assert broken["ece"] is None and broken["roc_auc"] is None


def tagged(count, classes):
    """Logits that favour each example's two or three labels. The last class has no example."""
    random = np.random.default_rng(0)
    labels = np.stack([random.permutation(classes - 1)[:3] for _ in range(count)])
    labels[::2, 2] = -1
    hot = np.eye(classes + 1, classes)[labels].sum(1)
    return (random.normal(size=hot.shape) + 2 * hot - 1).astype(np.float32), labels, hot


@pytest.mark.both_stacks
def test_multi_label_scores_match_keras():
    logits, labels, hot = tagged(300, 12)
    found = scores(logits, labels, [True] * 300, MULTI_LABEL)
    theirs = {
        **{f"precision_at_{k}": keras.metrics.Precision(top_k=k) for k in (1, 5)},
        **{f"recall_at_{k}": keras.metrics.Recall(top_k=k) for k in (1, 5)},
    }
    for name, metric in theirs.items():
        assert found[name] == pytest.approx(float(metric(hot, tf.sigmoid(logits))), abs=1e-6)


@pytest.mark.parametrize("loss", ["custom", pytest.param("softmax", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (1, -12), (1, 9), (1e-4, 0), (60, 0), (0, 0)]
)
def test_average_precision_is_scikit_learns_at_any_scale(loss, scale, offset, monkeypatch):
    logits, labels, hot = tagged(300, 100)
    logits, valid = logits * scale + offset, np.arange(300) < 250
    text = f"{MULTI_LABEL},train.loss_type={loss}"
    served = losses.probabilities(make_config("toy", text), logits).numpy()[:250]
    hot, present = hot[:250], hot[:250].any(0)
    micro = average_precision_score(hot, served, average="micro")
    macro = average_precision_score(hot[:, present], served[:, present])
    found = scores(logits, labels, valid, text)
    assert (found["global_ap"], found["mean_ap"]) == pytest.approx((micro, macro), abs=1e-6)
    assert found["roc_auc"] == pytest.approx(roc_auc_score(hot[:, present], served[:, present]))

    monkeypatch.setattr(average_precision, "MAX_KEPT_SCORES", 250 * 100 - 1)
    sketched = scores(logits, labels, valid, text)
    assert sketched["global_ap"] == pytest.approx(micro, abs=0.0025)
    assert sketched["mean_ap"] is None and sketched["roc_auc"] is None
