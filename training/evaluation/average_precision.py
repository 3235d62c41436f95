"""Average precision over the probabilities that an export returns, at any scale of logits.

A ranking does not add up over batches, so the step returns rows, which the engines concatenate:
every probability while they fit a budget, and past it a sketch of each batch's ranking.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from hparams.config import MAX_KEPT_SCORES

# A sketch's bucket spans this share of its rank. So the count of negatives above any threshold is
# off by at most half of that, and a precision by at most an eighth.
_BUCKET_GROWTH = 0.02
_ABSENT = -2.0  # Below every probability, and below the -1 of one that is not finite.


def batch_rows(
    probabilities: tf.Tensor, labels: tf.Tensor, hot: tf.Tensor, valid: tf.Tensor, num_examples: int
) -> dict[str, tf.Tensor]:
    """float32 tensors of static shape. `num_examples` is the whole split's."""
    scores = tf.where(tf.math.is_finite(probabilities), probabilities, -1.0)
    scores = tf.where(valid[:, None], scores, _ABSENT)
    if num_examples * scores.shape[1] <= MAX_KEPT_SCORES:
        return {"scores": scores, "labels": tf.cast(labels, tf.float32)}
    most_labels = min(labels.shape[1], scores.shape[1])
    positives = tf.math.top_k(tf.where(hot > 0, scores, _ABSENT), most_labels).values
    ranked = tf.sort(tf.reshape(tf.where(hot > 0, _ABSENT, scores), [-1]), direction="DESCENDING")
    edges = [0]
    while edges[-1] < ranked.shape[0]:
        edges.append(edges[-1] + max(1, int(edges[-1] * _BUCKET_GROWTH)))
    ends = tf.minimum(edges, tf.reduce_sum(tf.cast(ranked > _ABSENT, tf.int32)))
    middles = tf.minimum((ends[:-1] + ends[1:]) // 2, ranked.shape[0] - 1)
    return {
        "positives": tf.reshape(positives, [-1]),
        "negatives": tf.gather(ranked, middles),
        "negative_counts": tf.cast(ends[1:] - ends[:-1], tf.float32),
    }


def scores(rows: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    """`global_ap` ranks all pairs of an image and a class; `mean_ap` each class that has images."""
    if "scores" not in rows:
        order = np.argsort(rows["negatives"])
        counts = rows["negative_counts"][order]
        positives = rows["positives"][rows["positives"] > _ABSENT]
        return {"global_ap": _of(positives, rows["negatives"][order], counts), "mean_ap": None}
    valid = rows["scores"][:, 0] > _ABSENT
    kept, labels = rows["scores"][valid], rows["labels"][valid].astype(int)
    hot = np.zeros((len(kept), kept.shape[1] + 1), bool)
    np.put_along_axis(hot, labels, True, 1)  # Padding, which is -1, marks the spare column.
    hot = hot[:, :-1]
    per_class = [_of(s[h], np.sort(s[~h])) for s, h in zip(kept.T, hot.T, strict=True) if h.any()]
    mean = float(np.mean(np.array(per_class, float))) if per_class else None
    return {"global_ap": _of(kept[hot], np.sort(kept[~hot])), "mean_ap": mean}


def _of(
    positives: np.ndarray, negatives: np.ndarray, counts: np.ndarray | None = None
) -> float | None:
    """The mean precision at each positive's score, with ties on its side, as in scikit-learn.
    `negatives` rise, and each stands for its count."""
    if not len(positives):
        return None
    positives = np.sort(positives)
    true = len(positives) - np.searchsorted(positives, positives)
    below = np.searchsorted(negatives, positives)
    false = len(negatives) - below
    if counts is not None:
        cumulative = np.concatenate([[0], np.cumsum(counts, dtype=np.float64)])
        false = cumulative[-1] - cumulative[below]
    return float(np.mean(true / (true + false)))
