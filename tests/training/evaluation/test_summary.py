"""Scores as text."""

import pytest

from training.evaluation.summary import summary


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
