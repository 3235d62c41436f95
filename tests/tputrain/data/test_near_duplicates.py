"""Thumbnails, and the groups of near-duplicates that a split keeps together."""

import csv
import io
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage
from sklearn.datasets import load_digits

from tputrain.data import near_duplicates, neighbours, shapes


def scene(seed, size=(96, 64)):
    blocks = np.random.default_rng(seed).integers(0, 200, (9, 11, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def exposure(seed, number):
    """Returns the scene a little brighter, and cropped a little more, for each `number`."""
    cropped = scene(seed, (200, 150)).crop((number, 0, 200, 150 - number))
    return ImageEnhance.Brightness(cropped).enhance(0.6 + 0.12 * number)


def thumbnails_of(images):
    joined = b"".join(near_duplicates.thumbnail(image) for image in images)
    return np.frombuffer(joined, np.uint8).reshape(-1, near_duplicates.THUMBNAIL_BYTES)


def groups_of(images, classes=None, share=0.2):
    thumbnails = thumbnails_of(images)
    classes = np.zeros(len(thumbnails), int) if classes is None else np.asarray(classes)
    return near_duplicates.groups_for_split(thumbnails, classes, share)


def read_folder(folder):
    """Returns the files, classes and groups of FOLDER/CLASS/NAME."""
    files = sorted(folder.glob("*/*"))
    _, classes = np.unique([file.parent.name for file in files], return_inverse=True)
    return files, classes, groups_of(map(Image.open, files), classes)


def draw_validation(group_of, classes, seed, share=0.2):
    """Gives validation each group that is under twice what its class still needs."""
    random = np.random.default_rng(seed)
    is_validation, is_placed = np.zeros((2, len(classes)), bool)
    for label in np.unique(classes):
        in_class = classes == label
        for group in random.permutation(np.unique(group_of[in_class & ~is_placed])):
            needed = share * in_class.sum() - is_validation[in_class].sum()
            in_group = group_of == group
            is_validation[in_group] = (in_group & in_class).sum() < 2 * needed
            is_placed[in_group] = True
    return is_validation


def chained_thumbnails(count):
    """Returns thumbnails that vary in five ways, so that many are near the limits on distance."""
    random = np.random.default_rng(0)
    values = random.normal(size=(count, 5)) @ random.normal(size=(5, 256))
    values += 0.2 * random.normal(size=values.shape)
    return (values * 127 / np.abs(values).max()).astype(np.int8).view(np.uint8)


def test_a_thumbnail_is_the_high_pass_filtered_centre():
    grey = scene(0, (100, 100)).convert("F")
    centre = np.asarray(grey.resize((20, 20), Image.Resampling.BILINEAR))[2:-2, 2:-2]
    expected = centre - ndimage.gaussian_filter(centre, 2, mode="nearest")
    expected -= expected.mean()
    expected *= 127 / np.abs(expected).max()
    found = np.frombuffer(near_duplicates.thumbnail(grey), np.int8)
    np.testing.assert_allclose(found, expected.ravel(), atol=0.51)


def test_copies_are_grouped_in_any_mode_size_and_range():
    original = scene(0, (640, 480))
    coarse = io.BytesIO()
    original.save(coarse, "JPEG", quality=20)
    levels = np.asarray(original.convert("F"))
    copies = [
        Image.open(coarse),
        original.convert("L"),
        original.resize((32, 32)),
        original.resize((2001, 333)),
        original.crop((12, 0, 640, 470)),
        ImageEnhance.Brightness(original).enhance(1.4),
        Image.fromarray(levels / 255),
        Image.fromarray(levels * 200 + 3000),
    ]
    others = [scene(seed) for seed in range(1, 41)]
    assert groups_of([*others, original, *copies]).tolist() == [*range(40)] + [40] * 9


def test_blank_images_stay_alone():
    faint = scene(0).point(lambda level: 100 + level // 40)
    blanks = [
        Image.new("RGB", (50, 40), "red"),
        Image.new("L", (1, 1), 7),
        Image.new("F", (333, 77), 0.3),
        Image.new("F", (30, 30), float("nan")),
        faint,
    ]
    assert groups_of([scene(0), *blanks, *blanks], range(11)).tolist() == [*range(11)]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_very_few_images(count):
    found = groups_of([scene(seed) for seed in range(count)])
    assert found.tolist() == [*range(count)]
    assert found.dtype.kind == "i"


@pytest.mark.parametrize("share", [0.1, 0.2])
@pytest.mark.parametrize("sizes", [(4, 4, 4), (6, 6, 6), (4, 6, 5), (4, 4, 6, 6, 5)])
def test_a_class_of_a_few_bursts_keeps_them_whole(sizes, share):
    images = [exposure(seed, number) for seed, size in enumerate(sizes) for number in range(size)]
    firsts = np.cumsum(sizes) - sizes
    assert groups_of(images, share=share).tolist() == np.repeat(firsts, sizes).tolist()


def test_a_video_with_pauses_stays_whole_in_a_large_class():
    random = np.random.default_rng(0)
    panorama = np.asarray(scene(0, (220, 64)).convert("F"))
    # The jump to the second pause is further than any frame's 20 nearest.
    lefts = [*range(100), *[100] * 50, *[104] * 50]
    views = [panorama[:, left : left + 96] + random.normal(0, 4, (64, 96)) for left in lefts]
    frames = [Image.fromarray(view.astype(np.float32)) for view in views]
    others = [scene(seed, (32, 32)) for seed in range(1, 4801)]
    assert groups_of(frames + others).tolist() == [0] * 200 + [*range(200, 5000)]


def test_a_chain_that_is_most_of_a_class_is_cut_and_other_groups_are_not():
    panorama = scene(0, (400, 64))
    frames = [panorama.crop((left, 0, left + 200, 64)) for left in range(0, 120, 2)]
    burst = [exposure(1, number % 6) for number in range(12)]
    others = [scene(seed) for seed in range(2, 30)]
    group_of = groups_of(frames + burst + others)
    sizes = np.unique(group_of[:60], return_counts=True)[1]
    assert sizes.max() <= 10 and len(sizes) <= 12
    assert group_of[60:].tolist() == [60] * 12 + [*range(72, 100)]


def test_tiny_classes_of_one_drawing_can_still_be_split():
    classes = np.arange(10) // 5
    group_of = groups_of([exposure(0, number % 5) for number in range(10)], classes)
    assert np.bincount(classes[draw_validation(group_of, classes, 0)]).tolist() == [1, 1]


def assert_splits_at_the_share(group_of, classes):
    for seed in range(3):
        is_validation = draw_validation(group_of, classes, seed)
        shares = np.bincount(classes, is_validation) / np.bincount(classes)
        assert np.abs(shares - 0.2).max() < 0.08


def test_digits_split_at_the_share():
    digits = load_digits()
    images = [Image.fromarray(image.astype(np.float32)) for image in digits.images]
    assert_splits_at_the_share(groups_of(images, digits.target), digits.target)


def test_drawings_split_at_the_share(tmp_path):
    shapes.draw_folder(str(tmp_path), per_class=450)
    _, classes, group_of = read_folder(tmp_path)
    assert_splits_at_the_share(group_of, classes)


@pytest.mark.parametrize("count", [1500, 3000])
def test_groups_do_not_depend_on_the_order_of_the_rows(count):
    thumbnails, classes = chained_thumbnails(count), np.arange(count) % 2
    order = np.random.default_rng(1).permutation(count)
    group_of = near_duplicates.groups_for_split(thumbnails, classes, 0.2)
    shuffled = near_duplicates.groups_for_split(thumbnails[order], classes[order], 0.2)
    expected = near_duplicates.members(group_of)
    found = [sorted(order[images].tolist()) for images in near_duplicates.members(shuffled)]
    assert len(expected) > 10
    assert sorted(found) == expected


_GROUP_IN_A_PROCESS = """
import os, sys
if sys.argv[2] == "1" and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np
from tputrain.data import near_duplicates
thumbnails = np.load(sys.argv[1])
print(near_duplicates.groups_for_split(thumbnails, np.arange(len(thumbnails)) % 2, 0.2).tolist())
print(sorted({"scipy", "tensorflow", "voyager"} & set(sys.modules)))
"""


@pytest.mark.parametrize(("count", "imported"), [(2000, []), (3000, ["scipy", "voyager"])])
def test_groups_are_the_same_on_any_number_of_threads(tmp_path, count, imported):
    np.save(tmp_path / "thumbnails.npy", chained_thumbnails(count))
    outputs = []
    for threads in ("1", "4"):
        command = [sys.executable, "-c", _GROUP_IN_A_PROCESS, tmp_path / "thumbnails.npy", threads]
        variables = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
        outputs.append(subprocess.check_output(command, env=variables, text=True))
    assert outputs[0] == outputs[1]
    assert outputs[0].splitlines()[-1] == str(imported)


def linked_sets(vectors, rule):
    pairs = near_duplicates.links(neighbours.nearest(vectors), rule).pairs
    return near_duplicates.members(near_duplicates.groups(len(vectors), [pairs]))


def test_crowds_of_copies_neither_break_the_index_nor_hide_a_pair():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(3000, 80))
    vectors[:300] = vectors[0]
    vectors[300:900] = vectors[300] + 1e-4 * random.normal(size=(600, 80))
    vectors[2999] = vectors[1000] + 0.05 * random.normal(size=80)
    expected = [[*range(300)], [*range(300, 900)], [1000, 2999]]
    assert linked_sets(vectors, near_duplicates.BY_THUMBNAIL) == expected


def test_in_a_class_of_lookalikes_only_copies_are_near_duplicates():
    random = np.random.default_rng(0)
    noise = 0.12 * random.normal(size=(200, 64))
    vectors = random.normal(size=(4, 64))[np.arange(200) % 4] + noise
    assert neighbours.nearest(vectors).distances[:, 0].max() < 0.03
    vectors[7] = vectors[3] + 0.03 * np.random.default_rng(1).normal(size=64)
    assert linked_sets(vectors, near_duplicates.BY_EMBEDDING) == [[3, 7]]


def test_real_exposures_of_a_tile_stay_in_one_split(real_data):
    root = real_data("tiles") / "tiles"
    with open(root / "tiles.csv", newline="") as table:
        tile_of = {root / row["file"]: row["tile"] for row in csv.DictReader(table)}
    files, classes, group_of = read_folder(root / "known")
    tiles = np.array([tile_of[file] for file in files])
    leaked = []
    for seed in range(10):
        is_validation = draw_validation(group_of, classes, seed)
        assert is_validation.mean() == pytest.approx(0.2, abs=0.05)
        leaked.append(np.isin(tiles[is_validation], tiles[~is_validation]).mean())
    assert max(leaked) <= 0.45


def test_real_photos_are_hardly_grouped(real_data):
    files, _, group_of = read_folder(real_data("flowers") / "flowers")
    assert len(files) == 1000
    assert sum(map(len, near_duplicates.members(group_of))) < 30
