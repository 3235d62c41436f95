"""The cache of decoded images, and resuming without reading back. Each record has its own label."""

import gc
import io
import weakref

import numpy as np
import pytest
from PIL import Image

from input_pipeline import cache
from input_pipeline.datasets import train_dataset
from input_pipeline.source import RecordFormat, Shard, Source, Split
from tests import shards
from tests.input_pipeline.test_datasets import config_of, labels_of
from training.engines.loops import KeptIterator

PLAIN = "data.preprocessing=default,data.augname=None,runtime.transpose_input=false"


def written(folder, sizes, image=lambda label: shards.picture(label, (40, 30)), padding=0):
    """Files of those lengths. `padding` counts towards each record's bytes, but is not written."""
    files = []
    first = 0
    for index, size in enumerate(sizes):
        rows = [{"image": image(label), "label": label} for label in range(first, first + size)]
        num_bytes = shards.write(folder / str(index), rows)[-1] + size * padding
        files.append(Shard(str(folder / str(index)), range(size), num_bytes))
        first += size
    names = tuple(map(str, range(first)))
    return Source(RecordFormat("image", "label"), names, Split("train", tuple(files)), None, 30)


def pixels_of(dataset, batches):
    return np.concatenate([features["image"] for features, _ in dataset.take(batches)])


@pytest.mark.parametrize("holds_records", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.both_stacks
def test_a_partly_cached_run_resumes_exactly(tmp_path, holds_records):
    source, config = written(tmp_path, [7, 9, 8]), config_of(PLAIN)
    place = {"batch_size": 12, "budget": cache.Budget(holds_records, 10, 300)}
    whole = pixels_of(train_dataset(config, source, **place), 6)
    resumed = pixels_of(train_dataset(config, source, start_step=3, **place), 3)
    assert np.array_equal(resumed, whole[36:])


def test_cached_files_are_read_once(tmp_path):
    source = written(tmp_path, [12, 12])
    config = config_of(f"{PLAIN},data.cache_records_mb=0")
    batches = iter(train_dataset(config, source, batch_size=12))
    for _ in range(30):  # Past all that was read ahead while the cache was filling.
        next(batches)
    for path in tmp_path.iterdir():
        path.unlink()
    labels = [next(batches)[1] for _ in range(40)]
    assert (np.sort(np.reshape(labels, (20, 24))) == np.arange(24)).all()


def test_a_stage_s_cache_is_freed_before_the_next_is_made(tmp_path, monkeypatch):
    source, config, caches = written(tmp_path, [12]), config_of(PLAIN), weakref.WeakSet()
    load = cache.ImageCache.load

    def track_and_load(image_cache, *arguments):
        caches.add(image_cache)
        return load(image_cache, *arguments)

    monkeypatch.setattr(cache.ImageCache, "load", track_and_load)
    kept = KeptIterator(lambda config, step: len(caches))
    gc.disable()
    try:
        kept.keep(iter(train_dataset(config, source, batch_size=12)), config, 0)
        assert (len(caches), kept.take(config_of(f"{PLAIN},train.isize=24"), 0)) == (1, 0)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("format", "size"),
    [("JPEG", (1600, 1200)), pytest.param("PNG", (300, 500), marks=pytest.mark.slow)],
)
def test_a_downscaled_image_gives_the_crops_that_a_streamed_one_does(tmp_path, format, size):
    def photo(label):
        file = io.BytesIO()
        colours = np.random.default_rng(label).integers(0, 256, (3, 4, 3), np.uint8)
        Image.fromarray(colours).resize(size, Image.BICUBIC).save(file, format)
        return file.getvalue()

    source = written(tmp_path, [4], photo)
    settings = f"{PLAIN},eval.isize=32,data.cache_records_mb=0"  # For one order on both sides.
    cached, streamed = (
        pixels_of(train_dataset(config, source, batch_size=12), 1).astype(int)
        for config in (config_of(f"{settings},data.cache={x}") for x in (True, False))
    )
    assert 0 < np.abs(cached - streamed).mean() < 2


@pytest.mark.parametrize(
    ("settings", "num_images", "most_pixels"),
    [
        ("data.cache_mb=400000", 100_000, 200_000),  # Until a crop of 5% has 100 x 100 pixels.
        ("data.cache_mb=400000,data.min_crop_area=0.5", 100_000, 20_000),
        ("data.cache_mb=400000,data.whole_image=true", 100_000, 10_000),
        ("data.cache_mb=30000", 100_000, 104_356),  # All fit, a little smaller.
        ("data.cache_mb=10000", 43_418, 80_000),  # Any smaller would lose detail.
        ("data.cache_mb=0", 0, 80_000),
        ("data.cache=false", 0, 0),
    ],
)
def test_the_budget_prefers_more_images_to_larger_ones(settings, num_images, most_pixels):
    files = (Shard("a", range(100_000), 10**10),)
    source = Source(RecordFormat("image", "label"), ("a",), Split("train", files), None, 200)
    config = config_of(f"{PLAIN},eval.isize=100,data.cache_records_mb=1024,{settings}")
    budget = cache.budget(config, source, files)
    assert budget[:3] == (False, num_images, most_pixels)
    assert 3 * num_images * most_pixels <= budget.num_bytes <= config.data.cache_mb << 20


def uneven(folder):
    """More files than are open at once, and a shuffle buffer of five records."""
    sizes = np.random.default_rng(0).integers(1, 12, 40).tolist()
    return written(folder, [*sizes, -sum(sizes) % 12 + 12], lambda _: shards.picture(0), 200_000)


@pytest.mark.parametrize("step", [1, 9, 19, 30])
@pytest.mark.slow
def test_a_streamed_run_seeks_to_where_it_would_have_been(tmp_path, step):
    source, config = uneven(tmp_path), config_of(f"{PLAIN},data.cache=false,data.shuffle_mb=1")
    whole = labels_of(train_dataset(config, source, batch_size=12), step + 22)
    resumed = labels_of(train_dataset(config, source, batch_size=12, start_step=step), 22)
    assert resumed == whole[12 * step :]


def test_seeking_opens_no_file_that_was_finished(tmp_path):
    source = written(tmp_path, [3] * 80, lambda _: shards.picture(0), 500_000)
    config = config_of(f"{PLAIN},data.cache=false,data.shuffle_mb=1")
    whole = labels_of(train_dataset(config, source, batch_size=12), 20)
    for index in {label // 3 for label in whole[:120]} - {label // 3 for label in whole[120:]}:
        (tmp_path / str(index)).unlink()
    assert labels_of(train_dataset(config, source, batch_size=12, start_step=16), 4) == whole[192:]


@pytest.mark.parametrize(
    ("settings", "step", "labels"),
    [
        ("data.cache_mb=1024", 30, [60, 45, 189, 1, 48, 160, 49, 135, 159, 124, 183, 24]),
        pytest.param(
            "data.cache_mb=8",
            9,
            [211, 93, 147, 180, 60, 52, 24, 148, 12, 79, 139, 25],
            marks=pytest.mark.slow,
        ),
        ("data.cache=false", 30, [242, 50, 156, 184, 140, 172, 84, 43, 123, 51, 181, 18]),
    ],
)
@pytest.mark.both_stacks
def test_the_order_is_that_of_earlier_releases(tmp_path, settings, step, labels):
    config = config_of(f"{PLAIN},data.shuffle_mb=1,{settings}")
    dataset = train_dataset(config, uneven(tmp_path), batch_size=12, start_step=step)
    assert labels_of(dataset, 1) == labels
