"""The checks that `audit` makes, on arrays."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tputrain.data import neighbours
from tputrain.data.audit import flaws, labels


def scene(seed, size=(96, 64)):
    """Blocks of colour, whose edges are sharp."""
    blocks = np.random.default_rng(seed).integers(0, 200, (5, 7, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def clusters(count, classes=4, width=16, spread=0.3):
    random = np.random.default_rng(0)
    ids = np.arange(count) % classes
    noise = spread * random.normal(size=(count, width))
    return (random.normal(size=(classes, width))[ids] + noise).astype(np.float32), ids


def test_poor_images_are_told_apart_and_a_dim_set_is_not_flagged():
    images = [np.asarray(scene(seed)) for seed in range(12)]
    images[1], images[2] = (
        np.full((1, 1, 3), 3, np.uint8),
        np.full((9, 9, 3), (255, 0, 0), np.uint8),
    )
    images[3], images[4] = images[3] // 6, images[4] // 12
    images[5] = np.asarray(scene(5).filter(ImageFilter.GaussianBlur(3)))
    images[6] = np.pad(images[6][:20, :20], ((30, 30), (30, 30), (0, 0)))  # An object on black.

    def flagged(images):
        found = flaws.low_quality(np.array([flaws.quality(image) for image in images]))
        return {kind: list(each) for kind, each in found.items()}

    assert flagged(images) == {"blank": [1, 2], "dark": [4, 3], "blurred": [5]}
    assert not any(flagged([image // 6 for image in images[7:]]).values())


def test_an_outlier_cannot_hide_among_its_near_duplicates():
    vectors, _ = clusters(100, width=64)
    vectors[:5] = np.random.default_rng(1).normal(size=64) + 0.01 * vectors[:5]
    group = np.maximum(np.arange(100), 4)
    assert sorted(flaws.outliers(neighbours.nearest(vectors), group)) == [0, 1, 2, 3, 4]


def check(vectors, targets, groups=None, decided=(), multi_label=False):
    every_image = np.arange(len(vectors))
    groups = every_image if groups is None else groups
    return labels.check(vectors, targets, groups, np.isin(every_image, decided), multi_label)


def test_only_changed_labels_are_listed_with_their_true_class():
    vectors, true = clusters(160)
    assert check(vectors, np.eye(4, dtype=bool)[true]) == ([], pytest.approx(1))

    given, changed = true.copy(), [3, 50, 101]
    given[changed] = (true[changed] + 1) % 4
    given[9] = 4  # No other image has this class, so nothing can be said of it.
    targets = np.eye(5, dtype=bool)[given]
    suspects, accuracy = check(vectors, targets)
    assert {x.image: x.suggested for x in suspects} == {image: [true[image]] for image in changed}
    confidences = [suspect.confidence for suspect in suspects]
    assert confidences == sorted(confidences, reverse=True)
    assert accuracy == pytest.approx(156 / 159)
    assert {x.image for x in check(vectors, targets, decided=[50]).suspects} == {3, 101}


def test_a_poor_probe_accuses_few_right_labels():
    vectors, true = clusters(400, spread=3)
    suspects, accuracy = check(vectors, np.eye(4, dtype=bool)[true])
    assert 0.5 < accuracy < 0.75 and len(suspects) <= 4


def test_many_wrong_labels_are_not_taken_for_a_poor_probe():
    vectors, true = clusters(400)
    random = np.random.default_rng(1)
    changed = random.permutation(400)[:120]
    given = true.copy()
    given[changed] = (true[changed] + random.integers(1, 4, 120)) % 4
    listed = {suspect.image for suspect in check(vectors, np.eye(4, dtype=bool)[given]).suspects}
    assert listed <= set(changed) and len(listed) > len(changed) / 2


def test_near_duplicates_do_not_confirm_the_wrong_label_that_they_share():
    vectors, given = clusters(80, width=200, spread=1)
    vectors[:24:4], given[:24:4] = vectors[0], 1
    targets, groups = np.eye(4, dtype=bool)[given], np.arange(80)
    assert not check(vectors, targets, groups).suspects
    groups[:24:4] = 0
    suspects = check(vectors, targets, groups).suspects
    assert {x.image: x.suggested for x in suspects} == {image: [0] for image in range(0, 24, 4)}


def test_of_several_labels_a_missing_and_a_surplus_one_are_found():
    random = np.random.default_rng(0)
    true = random.random((200, 3)) < 0.4
    true[:2] = [True, True, False], [False, False, False]
    vectors = (true - 0.5) @ random.normal(size=(3, 16)) + 0.1 * random.normal(size=(200, 16))
    given = true.copy()
    given[0, 1], given[1, 2] = False, True
    suspects = check(vectors.astype(np.float32), given, multi_label=True).suspects
    assert {x.image: x.suggested for x in suspects} == {0: [0, 1], 1: []}


def test_with_one_class_or_one_group_no_label_is_checked():
    vectors, ids = clusters(12)
    assert check(vectors, np.ones((12, 1), bool)) == ([], None)
    assert check(vectors, np.eye(4, dtype=bool)[ids], np.zeros(12)) == ([], None)
