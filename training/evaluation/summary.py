"""Scores, in words. Printing a result needs no TensorFlow."""

from collections.abc import Mapping
from typing import Any


def summary(scores: Mapping[str, Any]) -> str:
    what = f"{scores['num_examples']:,} images, {scores['weights']} weights"
    what += ", with test-time augmentation" * bool(scores.get("tta"))
    if scores.get("chose_model"):
        what += "; this split chose the model"
    lines = [f"Step {scores['step']}, {scores['split']} ({what}): {figures(scores)}"]
    if unseen := scores["without_seen"]:
        lines.append(f"Without the {scores['num_seen']:,} that it trained on: {figures(unseen)}")
    return "\n".join(lines)


def figures(scores: Mapping[str, Any]) -> str:
    shares = {"top-1": "acc_top1", "top-5": "acc_top5", "balanced": "balanced_accuracy"}
    shares |= {"global AP": "global_ap", "mean AP": "mean_ap"}
    words = [f"{name} {scores[k]:.2%}" for name, k in shares.items() if scores.get(k) is not None]
    loss = "not finite" if scores["loss"] is None else f"{scores['loss']:.4f}"
    return ", ".join([*words, f"loss {loss}"])
