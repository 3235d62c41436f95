"""Folders that earlier releases converted, which have no images.parquet."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.conftest import ROOT, tputrain
from tests.tputrain.data.converting import contents, make, records

RELEASED = ROOT / "tests/released"
OWN_SPLITS = ["--input=images", "--data_dir=data"]
MULTI_LABEL = ["--input=images", "--labels=tags.csv", "--data_dir=data-multi"]
DRAWN = ["--input=images", "--data_dir=data"]
SHRUNK = ["--input=images", "--max_side=8", "--data_dir=data-shrunk"]
GROUPED = ["--input=images", "--labels=groups.csv", "--split=60/20/20", "--data_dir=data-grouped"]


def case(release, flags, *marks):
    return pytest.param((release, flags), marks=marks, id=f"{release}-{flags[-1][11:]}")


@pytest.fixture(
    params=[
        case("a28edab", OWN_SPLITS),
        case("a28edab", MULTI_LABEL, pytest.mark.slow),
        case("format-2", OWN_SPLITS, pytest.mark.slow),
        case("format-4", OWN_SPLITS, pytest.mark.slow),
        case("format-4", MULTI_LABEL, pytest.mark.slow),
        case("manifest-3-drawn", DRAWN, pytest.mark.slow),
        case("manifest-3-drawn", SHRUNK),
        case("manifest-3-drawn", GROUPED, pytest.mark.slow),
    ]
)
def flags(request, here):
    """Those of the command that made a folder. Its release's files are copied here."""
    release, flags = request.param
    skipped = shutil.ignore_patterns("run*", "export")
    shutil.copytree(RELEASED / release, ".", dirs_exist_ok=True, ignore=skipped)
    return flags


@pytest.fixture
def data(flags):
    return Path(flags[-1].partition("=")[2])


def add_images():
    folder = min(Path("images").rglob("*.*")).parent.relative_to("images")
    names = [f"{folder}/new{i}.jpg" for i in range(5)]
    make("images", *names)
    for table in Path().glob("*.csv"):
        lines = table.read_text().splitlines()
        cells = lines[1].partition(",")[2]
        table.write_text("\n".join([*lines, *(f"{name},{cells}" for name in names)]))
    return set(names)


def test_the_same_command_finds_it_done(flags, data):
    before = contents(data)
    assert tputrain("convert", *flags).json["already_done"]
    assert tputrain("convert", *flags, "--extend").json["already_done"]
    assert contents(data) == before


@pytest.mark.parametrize(
    "splits", [["train"], ["validation"], ["train", "validation"]], ids="+".join
)
def test_the_same_command_mends_it(flags, data, splits):
    before = list(records(data).items())
    for split in splits:
        min(data.glob(f"{split}-*")).write_bytes(b"damaged")
    assert not tputrain("convert", *flags).json["already_done"]
    assert list(records(data).items()) == before
    assert tputrain("convert", *flags).json["already_done"]


@pytest.mark.parametrize("again", ["--extend", "--overwrite"])
def test_every_image_keeps_its_split(flags, data, again):
    before = records(data)
    added = add_images()
    assert tputrain("convert", *flags).refusal == "data_dir_not_empty"
    assert tputrain("convert", *flags, again).json
    after = records(data)
    assert after.keys() - before.keys() == added and after.items() > before.items()


@pytest.mark.parametrize("again", ["--extend", "--overwrite"])
def test_images_that_were_saved_again_keep_their_split(flags, data, again):
    before = records(data)
    for path in Path("images").rglob("*.*"):
        Image.open(path).save(path, "PNG", compress_level=0)
    assert tputrain("convert", *flags, again).json
    if again == "--overwrite" or flags != SHRUNK:
        after = {(name, record.split, *record.classes) for name, record in records(data).items()}
    else:  # Of a shrunk image only the file's digest is known, so it is added beside itself.
        rows = pq.read_table(data / "images.parquet").to_pylist()
        after = {(row["file"], row["split"], *row["labels"]) for row in rows}
    assert after == {(name, record.split, *record.classes) for name, record in before.items()}


@pytest.mark.parametrize(
    "other",
    [
        "--seed=1",
        "--max_side=5",
        pytest.param("--num_shards=3", marks=pytest.mark.slow),
        pytest.param("--resplit", marks=pytest.mark.slow),
    ],
)
def test_another_command_is_not_called_done(flags, other):
    assert tputrain("convert", *flags, other).refusal == "data_dir_not_empty"
