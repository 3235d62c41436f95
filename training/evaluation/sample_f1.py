"""Each image's F1: the score that compares models on multi-label data."""

import numpy as np


def sample_f1(targets: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Takes booleans [images, classes]. An image without labels is right if none is predicted."""
    total = targets.sum(axis=1) + predicted.sum(axis=1)
    num_found = (targets & predicted).sum(axis=1)
    return np.where(total > 0, 2 * num_found / np.maximum(total, 1), 1.0)
