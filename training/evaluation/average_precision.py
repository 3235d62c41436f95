"""Average precision (AP) for multi-label data, computed from the probabilities.

AP depends on the ranking of all scores, so it cannot be summed over batches. Each step instead
returns rows, which the engines concatenate. The rows hold every probability if those fit in memory.
Otherwise they hold the positives' scores and a histogram of the negatives', which is approximate.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from hparams.config import MAX_KEPT_SCORES

# The width of a histogram bucket, as a fraction of its rank. The count of negatives above any
# threshold is then wrong by at most half of this fraction, and a precision by at most an eighth.
_BUCKET_GROWTH = 0.02
_NOT_FINITE = -1.0  # Replaces a NaN, so that it ranks below every probability.
_MASKED = -2.0  # Marks an entry to ignore, such as padding. It ranks last.


def keeps_scores(num_examples: int, num_classes: int) -> bool:
    """Whether every probability of a split fits in memory."""
    return num_examples * num_classes <= MAX_KEPT_SCORES


def batch_rows(
    probabilities: tf.Tensor,
    labels: tf.Tensor,
    targets: tf.Tensor,
    valid: tf.Tensor,
    num_examples: int,
) -> dict[str, tf.Tensor]:
    """Returns one batch's rows, as float32 tensors of static shape.

    `labels` are class ids, and `targets` the same as multi-hot. `valid` is False for padding.
    `num_examples` is the size of the entire split.
    """
    scores = tf.where(tf.math.is_finite(probabilities), probabilities, _NOT_FINITE)
    scores = tf.where(valid[:, None], scores, _MASKED)
    num_classes = scores.shape[1]
    if keeps_scores(num_examples, num_classes):
        return {"scores": scores, "labels": tf.cast(labels, tf.float32)}

    max_labels = min(labels.shape[1], num_classes)
    positives = tf.math.top_k(tf.where(targets > 0, scores, _MASKED), max_labels).values
    negatives, negative_counts = _histogram(tf.where(targets > 0, _MASKED, scores))
    return {
        "positives": tf.reshape(positives, [-1]),
        "negatives": negatives,
        "negative_counts": negative_counts,
    }


def _histogram(scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each bucket's median score and size. The buckets of high scores are the smallest."""
    ranked = tf.sort(tf.reshape(scores, [-1]), direction="DESCENDING")
    edges = [0]
    while edges[-1] < ranked.shape[0]:
        edges.append(edges[-1] + max(1, int(edges[-1] * _BUCKET_GROWTH)))
    num_unmasked = tf.reduce_sum(tf.cast(ranked > _MASKED, tf.int32))
    clipped_edges = tf.minimum(edges, num_unmasked)
    starts = clipped_edges[:-1]
    ends = clipped_edges[1:]
    middles = tf.minimum((starts + ends) // 2, ranked.shape[0] - 1)
    return tf.gather(ranked, middles), tf.cast(ends - starts, tf.float32)


def scores(rows: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    """Computes `global_ap` (micro-averaged) and `mean_ap` (macro-averaged) from all the rows.

    `mean_ap` leaves out classes without examples. It is None if only histograms were kept.
    """
    if "scores" not in rows:
        positives = rows["positives"][rows["positives"] > _MASKED]
        order = np.argsort(rows["negatives"])
        negatives = rows["negatives"][order]
        counts = rows["negative_counts"][order]
        return {"global_ap": _average_precision(positives, negatives, counts), "mean_ap": None}

    probabilities, is_positive = kept_scores(rows)
    per_class = []
    for column, mask in zip(probabilities.T, is_positive.T, strict=True):
        if mask.any():
            per_class.append(_average_precision(column[mask], np.sort(column[~mask])))
    return {
        "global_ap": _average_precision(
            probabilities[is_positive], np.sort(probabilities[~is_positive])
        ),
        "mean_ap": float(np.mean(np.array(per_class, float))) if per_class else None,
    }


def kept_scores(rows: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the probabilities, and which are of true labels. Both are [examples, classes]."""
    valid = rows["scores"][:, 0] > _MASKED
    probabilities = rows["scores"][valid]
    labels = rows["labels"][valid].astype(int)
    num_examples, num_classes = probabilities.shape
    # Labels are padded with -1, which indexes the extra last column.
    is_positive = np.zeros((num_examples, num_classes + 1), bool)
    np.put_along_axis(is_positive, labels, True, axis=1)
    return probabilities, is_positive[:, :-1]


def _average_precision(
    positives: np.ndarray, sorted_negatives: np.ndarray, counts: np.ndarray | None = None
) -> float | None:
    """Averages the precision with each positive's score as the threshold, as scikit-learn does.

    `sorted_negatives` are in ascending order. `counts` says how many examples each one stands for.
    """
    if len(positives) == 0:
        return None
    positives = np.sort(positives)
    true_positives = len(positives) - np.searchsorted(positives, positives)
    negatives_below = np.searchsorted(sorted_negatives, positives)
    if counts is None:
        false_positives = len(sorted_negatives) - negatives_below
    else:
        cumulative = np.concatenate([[0], np.cumsum(counts, dtype=np.float64)])
        false_positives = cumulative[-1] - cumulative[negatives_below]
    return float(np.mean(true_positives / (true_positives + false_positives)))
