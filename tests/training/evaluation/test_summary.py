"""Scores as text."""

import pytest

from training.evaluation.summary import full_summary, summary


def scores_for(num_classes, **more):
    return {
        "step": 1,
        "split": "validation",
        "weights": "raw",
        "num_examples": 1200,
        "acc_top1": 0.5,
        "acc_top5": 0.975,
        "loss": 0.25,
        "num_seen": 0,
        "without_seen": None,
        "per_class": [{}] * num_classes,
        **more,
    }


def test_only_a_checkpoint_that_is_no_probe_names_its_step_and_weights():
    figures = "top-1 50.00%, loss 0.2500"
    assert summary(scores_for(2)) == f"Step 1, validation (1,200 images, raw weights): {figures}"
    assert summary(scores_for(2, probe=True)) == f"Probe, validation (1,200 images): {figures}"


@pytest.mark.parametrize(("num_classes", "times_shown"), [(2, 0), (5, 0), (6, 2)])
def test_top_5_is_shown_only_for_more_than_five_classes(num_classes, times_shown):
    unseen = {"acc_top1": 0.4, "acc_top5": 0.975, "loss": None}
    text = summary(scores_for(num_classes, num_seen=3, without_seen=unseen))
    assert text.count("97.50%") == times_shown


@pytest.mark.parametrize(("recall", "is_listed"), [(0.85, False), (0.8, True)])
def test_the_classes_are_listed_if_their_recall_is_uneven(recall, is_listed):
    per_class = [
        {"class_name": "crack", "num_examples": 200, "precision": 0.5, "recall": recall},
        {"class_name": "good", "num_examples": 1000, "precision": 0.9, "recall": 0.9},
        {"class_name": "absent", "num_examples": 0, "precision": None, "recall": None},
    ]
    scores = scores_for(3, per_class=per_class, acc_majority=1000 / 1200)
    text = full_summary(scores)
    assert "good, would score 83.3%" in text
    assert ("crack" in text) == is_listed
    assert "crack" in full_summary(scores, always_lists_classes=True)
