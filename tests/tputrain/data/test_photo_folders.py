"""A folder of images as --data_dir."""

import csv
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hparams import Config, overrides
from hparams.resolve import Choices
from input_pipeline import manifest
from tests import shards
from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import finish, raises, start, tputrain
from tests.runs import snapshot
from tests.tputrain.data.converting import image_table, make
from tpu_utils.runtime import Device
from tputrain.commands.common import image_folders
from tputrain.data import shapes as drawing
from tputrain.data.convert import examine, photo_folder
from tputrain.data.convert import shards as writing
from training.run.folder import Run, RunRecord

TOY = {"model_name": "toy", "image_size": 16, "batch_size": 8, "engine": "strategy"}


@pytest.fixture
def folder(tmp_path):
    drawing.draw_folder(str(tmp_path / "photos"), per_class=5, side=16)
    return tmp_path / "photos"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def converted(folder, run, **user):
    choices = Choices(user={"data.data_dir": str(folder), **user})
    with image_folders.for_training(choices, Device("estimator"), Run(run)) as choices:
        return choices.user["data.data_dir"]


def splits_by_image(data_dir):
    return {x["pixel_digest"]: x["split"] for x in image_table(data_dir).values() if x["split"]}


def forbid_reading(monkeypatch):
    monkeypatch.setattr(examine, "examine", lambda *_: pytest.fail("The images were read."))


def run_with(tmp_path, **data):
    run = Run(tmp_path / "run")
    config = overrides.apply(Config(), {f"data.{key}": value for key, value in data.items()})
    run.write(RunRecord(config, "auto", 1))
    return run


def scored(folder, run, **user):
    with image_folders.for_scoring({"data.data_dir": str(folder), **user}, run) as user:
        return manifest.read(user["data.data_dir"])


@pytest.mark.slow
def test_training_converts_once_and_again_when_the_images_change(folder, tmp_path, monkeypatch):
    run, before = tmp_path / "run", contents(folder)
    first = tputrain("train", data_dir=folder, model_dir=run, epochs=1, **TOY)
    (kept,) = (run / "shards").glob("*/")
    assert first.json["step"] == 2 and str(kept) in first.err
    assert contents(folder) == before
    assert tputrain("convert", input=folder, data_dir=tmp_path / "data").json
    assert manifest.read(str(kept)) == manifest.read(str(tmp_path / "data"))
    with monkeypatch.context() as patch:
        forbid_reading(patch)
        assert converted(folder, run) == str(kept)
        (folder / "star").mkdir()
        (folder / "star/0.jpg").write_bytes(shards.picture(0))
        assert tputrain("train", data_dir=folder, model_dir=run).refusal == "unknown_class"

    (folder / "star/0.jpg").rename(folder / "cross/0000.png")
    (folder / "cross/new.jpg").write_bytes(shards.picture(1))
    (folder / "square/new.jpg").write_bytes(shards.picture(2))
    second = tputrain("train", data_dir=folder, model_dir=run, epochs=2, **TOY)
    assert second.json["step"] == 4 and "training_images_changed" in second.warnings
    (new,) = (run / "shards").glob("*/")
    assert new != kept and f"Removing {kept}" in second.err
    shutil.rmtree(folder)
    assert tputrain("eval", model_dir=run, engine="strategy").json["num_examples"] == 4


@pytest.mark.slow
def test_images_keep_their_split_when_others_are_added(folder, tmp_path):
    run = tmp_path / "run"
    assert tputrain("train", data_dir=folder, model_dir=run, epochs=1, **TOY).json
    longer = {"train.epochs": 2}
    before = splits_by_image(kept := converted(folder, run))
    written = {path: x for path, x in contents(Path(kept)).items() if "-of-" in path.name}
    for seed in range(15):
        (folder / f"cross/more-{seed}.jpg").write_bytes(shards.picture(seed))
    after = splits_by_image(converted(folder, run, **longer))
    assert len(before) == 20 and after.items() >= before.items()
    assert sorted(after[key] for key in after.keys() - before.keys()).count("validation") == 3
    assert contents(Path(kept)).items() > written.items()

    (folder / "ant").mkdir()
    (folder / "ant/0.jpg").write_bytes(shards.picture(99))
    (folder / "cross/more-0.jpg").unlink()
    fresh = converted(folder, tmp_path / "next", **{"train.ft_init_ckpt": str(run)})
    assert manifest.read(fresh).class_names == [*manifest.read(kept).class_names, "ant"]
    assert len(splits_by_image(fresh).items() & after.items()) == 34

    shutil.rmtree(folder / "ant")
    for path in folder.glob("cross/more-*"):
        path.unlink()
    assert splits_by_image(converted(folder, run)) == before


def test_an_interrupted_conversion_is_repeated(folder, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing, "_record", interrupt)
        converted(folder, tmp_path / "run")
    (folder / "cross/0000.png").unlink()
    written = manifest.read(converted(folder, tmp_path / "run"))
    assert sum(sum(split.class_counts) for split in written.splits.values()) == 19
    assert len(list((tmp_path / "run/shards").glob("*/"))) == 1


def test_a_run_inside_the_folder_is_no_class(folder):
    first = converted(folder, folder / "run")
    (folder / "run/model.ckpt-1.data-00000-of-00001").write_bytes(b"weights")
    (folder / "run/preview.jpg").write_bytes(shards.picture(0))
    assert converted(folder, folder / "run") == first
    with raises("output_inside_input"):
        converted(folder, folder)


@pytest.mark.parametrize(
    "flags", [{"model_name": "resnt50"}, {"init_from": "nowhere"}, {"hparam_str": "data.augname=x"}]
)
def test_a_mistake_is_found_before_the_conversion(folder, tmp_path, monkeypatch, flags):
    forbid_reading(monkeypatch)
    assert tputrain("train", data_dir=folder, model_dir=tmp_path / "run", **flags).refusal
    assert not (tmp_path / "run").exists()


def test_records_come_before_images_beside_them(folder):
    def is_photos(**data):
        data = {f"data.{key}": x for key, x in {"data_dir": str(folder), **data}.items()}
        return photo_folder.is_one(overrides.apply(Config(), data).data)

    (folder / "cross/scan_001").write_bytes(shards.picture(0))  # Named like a shard.
    shards.write(folder / "monday.bin", shards.rows([0, 1]))
    assert is_photos()
    assert not is_photos(**{"splits.train.files": "mon*"})
    assert not is_photos(ds_name="null")
    assert not is_photos(ds_name="tfds:cifar10")
    (folder / "monday.bin").rename(folder / "train.tfrecord")
    assert not is_photos()


@pytest.mark.slow
def test_eval_matches_classes_by_name(shapes, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    own = tputrain("eval", model_dir=trained, engine="strategy").json["per_class"][-1]
    name, fresh, before = own["class_name"], tmp_path / "fresh", snapshot(trained)
    shutil.copytree(shapes / "images/validation" / name, fresh / "val" / name)
    (fresh / "train" / name).mkdir(parents=True)
    shutil.copy(shapes / "images/train" / name / "0000.png", fresh / "train" / name)
    (fresh / "val" / name / "broken.jpg").write_bytes(b"no image")
    table = tmp_path / "answers.csv"
    flags = {"data_dir": fresh, "split": "all", "csv": table, "engine": "strategy"}
    done = tputrain("eval", model_dir=trained, **flags)
    counts = [row["num_examples"] for row in done.json["per_class"]]
    assert counts == [0, 0, 0, 27] and done.json["num_seen"] == 1
    assert done.json["without_seen"]["acc_top1"] == pytest.approx(own["recall"])
    assert "skipped_images" in done.warnings and f"val/{name}/broken.jpg" in done.err
    with table.open(encoding="utf-8-sig") as file:
        listed = {row["file"] for row in csv.DictReader(file)}
    assert listed == {str(path.relative_to(fresh)) for path in fresh.rglob("*.png")}
    assert snapshot(trained) == before and not list(tmp_path.glob("tputrain-shards-*"))


def test_scoring_pools_the_splits_only_if_asked(shapes, tmp_path):
    names = sorted((path.name for path in (shapes / "images/train").iterdir()), reverse=True)
    run = run_with(tmp_path, class_names=tuple(names))

    def counts(**user):
        splits = scored(shapes / "images", run, **user).splits
        return {name: split.class_counts for name, split in splits.items()}

    validation = [25 if name == "cross" else 26 for name in names]
    assert counts() == counts(**{"eval.split": "val"}) == {"validation": validation}
    assert counts(**{"eval.split": "all"}) == {"pooled": [40 + n for n in validation]}
    with raises("no_such_split"):
        counts(**{"eval.split": "test"})


def test_scoring_takes_names_as_names_and_the_runs_pixel_range(tmp_path):
    (tmp_path / "deep/1/monday").mkdir(parents=True)
    Image.fromarray(np.full((8, 8), 900, np.uint16)).save(tmp_path / "deep/1/monday/a.png")
    run = run_with(tmp_path, class_names=("1", "20"), pixel_range=(0.0, 4095.0))
    written = scored(tmp_path / "deep", run)
    assert written.splits["pooled"].class_counts == [1, 0]
    assert tuple(written.pixel_range) == (0, 4095)
    (tmp_path / "deep/1/monday").rename(tmp_path / "deep/0")
    with raises("unknown_class") as raised:
        scored(tmp_path / "deep", run)
    assert "'0'" in str(raised.value)
    assert "'20'" in str(raised.value)


@pytest.mark.parametrize(
    "names, code",
    [
        (["a/1.jpg", "b/1.jpg"], "one_image_per_class"),
        (["train/1.jpg", "test/2.jpg"], "no_class_folders"),
        ([f"all/{kind}_{i}.jpg" for kind in ("cat", "dog") for i in range(5)], "no_class_folders"),
    ],
)
def test_advice_about_converts_flags_names_that_command_once(tmp_path, names, code):
    outcome = tputrain("inspect", data_dir=make(tmp_path / "photos", *names))
    assert outcome.refusal == code
    assert outcome.error.count(f"tputrain convert --input={tmp_path}/photos ") == 1


def test_other_commands(folder, tmp_path):
    assert tputrain("inspect", data_dir=folder).json["splits"] == {"train": 16, "validation": 4}
    outcome = tputrain("preflight", data_dir=folder, tpu_type="v4-8")
    assert outcome.refusal == "needs_shards"
    assert f"tputrain convert --input={folder} " in outcome.error
    assert (
        tputrain("eval", "--watch", model_dir=tmp_path, csv="a.csv").refusal == "conflicting_flags"
    )


@pytest.mark.slow
def test_shards_stay_with_a_run_in_a_bucket(folder, gcs):  # noqa: F811
    flags = {"data_dir": folder, "model_dir": gcs.url("run"), **TOY}
    assert finish(start("train", epochs=1, **flags)).json["step"] == 2
    (folder / "cross/new.jpg").write_bytes(shards.picture(0))
    assert finish(start("train", epochs=2, **flags)).json["step"] == 4
    assert sum(name.endswith("/manifest.json") for name in gcs.objects) == 1
