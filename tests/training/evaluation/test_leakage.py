"""A run knows by content which images it has trained on, and its scores say so."""

import json
import shutil

import numpy as np
import pytest

from input_pipeline.sources import digests
from input_pipeline.sources.digests import Digests
from tests import shards
from tests.conftest import ROOT, tputrain
from tests.runs import quick_on_strategy, train
from tests.tputrain.second_run import folders
from training.evaluation import leakage
from training.run import history
from training.run.history import History

STRATEGY = {"engine": "strategy"}
RELEASED = ROOT / "tests/released"


def convert(root, name, train, validation, **flags):
    """Pictures by seed. A picture's class is its seed's parity."""
    for split, seeds in {"train": train, "validation": validation}.items():
        for seed in seeds:
            path = root / name / "images" / split / "ab"[seed % 2] / f"{name}-{seed}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(shards.picture(seed, (40, 40)))
    folder = root / name
    assert tputrain("convert", input=folder / "images", data_dir=folder / "data", **flags).json
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A run on pictures 0 to 31, and new data whose validation split has 7 of those."""
    root = tmp_path_factory.mktemp("seen")
    first = convert(root, "first", range(32), range(100, 110), max_side=20)
    convert(root, "second", range(7, 42), [*range(7), *range(100, 110)], max_side=20, num_shards=5)
    convert(root, "third", range(200, 216), [0, 1, 2, 40, 41, 300], max_side=24)
    scores = train(first, root / "run", "data.augname=None", **STRATEGY).json["eval"]
    assert (scores["num_seen"], scores["without_seen"]) == (0, None)
    return root


@quick_on_strategy
def test_eval_counts_seen_images_and_scores_without_them(root, engine):
    outcome = tputrain("eval", model_dir=root / "run", data_dir=root / "second/data", engine=engine)
    assert (outcome.json["num_examples"], outcome.json["num_seen"]) == (17, 7)
    assert "evaluated_on_training_images" in outcome.warnings and "7 of the 17" in outcome.err
    clean = tputrain("eval", model_dir=root / "run", **STRATEGY).json  # Pictures 100 to 109.
    without = outcome.json["without_seen"]
    assert without.pop("intervals") == clean["intervals"] and outcome.json["intervals"] == {}
    assert without == pytest.approx({name: clean[name] for name in without}, abs=1e-5)
    assert without["loss"] != pytest.approx(outcome.json["loss"], abs=1e-5)


@pytest.mark.slow
def test_the_report_says_so_whatever_size_the_images_were_stored_at(root, tmp_path):
    flags = {"data_dir": root / "third/data", "output": tmp_path / "report.html"}
    found = tputrain("report", model_dir=root / "run", **flags).json
    assert (found["num_seen"], found["without_seen"]["num_examples"]) == (3, 3)
    assert "was trained on 3 of these images" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_record_follows_resumes_and_fine_tuning(root, tmp_path):
    run = shutil.copytree(root / "run", tmp_path / "run")
    resumed = train(root / "second", run, "train.epochs=4", **STRATEGY)
    assert "10 are new, and 7 are gone" in resumed.err and resumed.json["eval"]["num_seen"] == 7
    assert "training_images_changed" in resumed.warnings
    assert resumed.warnings.count("evaluated_on_training_images") == 1
    third = {"data_dir": root / "third/data", **STRATEGY}
    assert tputrain("eval", model_dir=run, checkpoint=4, **third).json["num_seen"] == 3
    last = f"{run}/model.ckpt-{resumed.json['step']}"
    tuned = train(root / "third", tmp_path / "tuned", init_from=last, **STRATEGY)
    assert tuned.json["eval"]["num_seen"] == 5 and "training_images_changed" not in tuned.warnings


@pytest.mark.slow
def test_what_cannot_be_known_is_null(root, tmp_path):
    run = shutil.copytree(root / "run", tmp_path / "run")
    shards.converted(tmp_path / "data", "ab", validation=[[0, 1]])  # It has no sources' digests.
    assert (
        tputrain("eval", model_dir=run, data_dir=tmp_path / "data", **STRATEGY).json["num_seen"]
        is None
    )
    (run / history.FILE_NAME).unlink()  # As in a run of format 1.
    assert (
        train(root / "second", run, "train.epochs=3", **STRATEGY).json["eval"]["num_seen"] is None
    )


@pytest.mark.slow
def test_records_of_two_conversions_give_null_but_their_matches_are_warned_of(root, tmp_path):
    """Format 1 has no digests of the sources, and another --max_side would hide a match."""
    for name in ("first", "second"):
        path = shutil.copytree(root / name / "data", tmp_path / name / "data") / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"digests": None}))
    assert train(tmp_path / "first", tmp_path / "run", **STRATEGY).json["eval"]["num_seen"] == 0
    flags = {"model_dir": tmp_path / "run", "data_dir": tmp_path / "second/data"}
    outcome = tputrain("eval", **flags, **STRATEGY)
    assert outcome.json["num_seen"] is None and "At least 7 of the 17" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("table", ["missing", "damaged"])
def test_a_run_needs_no_table(root, tmp_path, table):
    path = shutil.copytree(root / "third", tmp_path / "third") / "data/images.parquet"
    path.write_bytes(path.read_bytes()[:-1])
    if table == "missing":
        path.unlink()
    outcome = train(tmp_path / "third", tmp_path / "run", init_from=root / "run", **STRATEGY)
    assert outcome.json["eval"]["num_seen"] is None


def test_a_table_that_is_gone_is_warned_of(root, tmp_path, warned):
    data = shutil.copytree(root / "third/data", tmp_path / "data")
    (data / "images.parquet").unlink()
    assert history.read(str(root / "run")).has_seen(digests_of(data, "eval")) is None
    assert warned == ["damaged_digests"]


def digests_of(data_dir, role):
    source = shards.opened(data_dir)
    return digests.of_split(source, getattr(source, role))


def converted_copy(tmp_path, name, edit=None):
    """Converts the images of the released folders, in which `edit` has changed every file."""
    images = shutil.copytree(RELEASED / "a28edab/images", tmp_path / f"{name}-images")
    for path in sorted(images.rglob("*.png")):
        if edit:
            edit(path)
        path.rename(path.with_name(f"{name}-{path.name}"))
    assert tputrain("convert", input=images, data_dir=tmp_path / name).json
    return tmp_path / name


@pytest.mark.parametrize("edit", [lambda path: folders.retag(path, "holiday"), folders.resave])
def test_an_image_is_its_pixels(tmp_path, edit, warned):
    first = converted_copy(tmp_path, "first")
    second = converted_copy(tmp_path, "second", edit)
    before, after = digests_of(first, "train"), digests_of(second, "train")
    assert not np.isin(after.values, before.values).any()
    history.write(str(tmp_path), History().with_training_on(0, before))
    past = history.read(str(tmp_path))
    assert past.inherited().has_seen(after).tolist() == [True] * 16
    assert past.has_seen(digests_of(second, "eval")).tolist() == [False] * 8
    assert not past.differs_from(after)
    past.with_training_on(5, after)
    assert "training_images_changed" not in warned
    assert leakage.are_same_images(images_id(first), images_id(second))


def images_id(data_dir, hparams=""):
    source = shards.opened(data_dir, hparams)
    return leakage.images_id(source, digests.of_split(source, source.eval))


@pytest.mark.parametrize("release", ["format-2", "format-5"])
def test_older_runs_and_folders_are_compared_with_new_ones_by_their_files(tmp_path, release):
    new_data = converted_copy(tmp_path, "new")
    old_data = RELEASED / release / "data"
    old_run = history.read(str(RELEASED / release / "run"))
    new_run = History().with_training_on(0, digests_of(new_data, "train"))
    for run, data in [(old_run, new_data), (new_run, old_data)]:
        assert run.has_seen(digests_of(data, "train")).tolist() == [True] * 16
        assert run.has_seen(digests_of(data, "eval")).tolist() == [False] * 8


def test_the_split_that_chose_an_older_runs_model_is_recognised(tmp_path):
    best = json.loads((RELEASED / "format-5/run/archive/best.json").read_text())
    data = converted_copy(tmp_path, "new")
    assert leakage.are_same_images(best["images_id"], images_id(data))
    assert not leakage.are_same_images(best["images_id"], images_id(data, "eval.split=train"))


def extended_copy(tmp_path, release):
    data = shutil.copytree(RELEASED / release / "data", tmp_path / "data")
    path = tmp_path / "more/train/circle/new.jpg"
    path.parent.mkdir(parents=True)
    path.write_bytes(shards.picture(0))
    assert tputrain("convert", "--extend", input=tmp_path / "more", data_dir=data).json
    return data


def test_an_older_run_on_an_extended_folder_is_told_only_of_the_new_images(tmp_path, logged):
    images = digests_of(extended_copy(tmp_path, "format-5"), "train")
    past = history.read(str(RELEASED / "format-5/run")).with_training_on(4, images)
    assert "1 are new, and 0 are gone" in logged[-1]
    assert past.before(4).has_seen(images).sum() == 16
    retagged = converted_copy(tmp_path, "new", lambda path: folders.retag(path, "holiday"))
    assert past.has_seen(digests_of(retagged, "train")).all()


def test_a_folder_begun_without_digests_is_comparable_only_with_itself(tmp_path):
    before = digests_of(RELEASED / "a28edab/data", "train")
    after = digests_of(extended_copy(tmp_path, "a28edab"), "train")
    assert History().with_training_on(0, before).has_seen(after).sum() == 16
    other = digests_of(converted_copy(tmp_path, "new"), "train")
    assert History().with_training_on(0, other).has_seen(after) is None
    assert History().with_training_on(0, after).has_seen(other) is None


def test_others_records_are_hashed_only_while_they_are_small(tmp_path, monkeypatch):
    shards.write(tmp_path / "train-0", shards.rows([0, 1] * 4))
    shards.write(tmp_path / "validation-0", shards.rows([0, 1] * 2, seed=6))
    source = shards.opened(tmp_path)
    past = History().with_training_on(0, digests.of_split(source, source.train))
    assert past.has_seen(digests.of_split(source, source.eval)).tolist() == [1, 1, 0, 0]
    monkeypatch.setattr(digests, "_MOST_BYTES_TO_READ", 100)
    assert digests.of_split(source, source.eval) is None


def test_the_record_takes_eight_bytes_an_image_and_forgets_steps_that_are_redone(tmp_path):
    values = np.random.default_rng(0).integers(2**63, size=10_100).astype(digests.DTYPE)
    past = (
        History()
        .with_training_on(0, Digests("file", values[:10_000]))
        .with_training_on(5, Digests("file", values[100:]))
    )
    history.write(str(tmp_path), past)
    assert (tmp_path / history.FILE_NAME).stat().st_size < 8.3 * len(values)
    past = history.read(str(tmp_path))
    assert past.has_seen(Digests("file", values)).all()
    assert past.before(5).has_seen(Digests("file", values)).sum() == 10_000
    assert past.has_seen(Digests("array", values)) is None
