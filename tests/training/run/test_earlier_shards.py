"""Runs on a folder in which `convert --extend` has replaced shards."""

import dataclasses
import json
import shutil

import pytest

from hparams import overrides
from hparams.resolve import Choices
from tests import shards
from tests.conftest import ROOT, raises, tputrain
from tests.runs import assert_same, checkpoint
from tests.tputrain.second_run import folders
from tpu_utils.runtime import Device
from training import planning
from training.run.folder import Run

RELEASED = ROOT / "tests/released"
IMAGES = RELEASED / "a28edab/images"  # Every release's data was made from these.
ENGINE = {"engine": "strategy"}


def extend(data, added=(), rows=()):
    """Adds images under the names `added`, and applies rows of `file,label,exclude`."""
    images = shutil.copytree(IMAGES, data.parent / "input", dirs_exist_ok=True)
    for name in added:
        (images / name).parent.mkdir(exist_ok=True)
        (images / name).write_bytes(shards.picture(list(name.encode()), (16, 16)))
    (images / "tputrain-corrections.csv").write_text("\n".join(["file,label,exclude", *rows]))
    assert tputrain("convert", "--extend", input=images, data_dir=data).json


def correct(data, added=()):
    rows = ["train/circle/0000.png,square,", "train/cross/0000.png,,true"]
    extend(data, added, [*rows, "validation/circle/0000.png,square,"])


def resume_plan(root, **user):
    choices = Choices(user={"data.data_dir": str(root / "data"), **user})
    return planning.make(choices, Device("strategy"), Run(root / "run"))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run that stopped at step 3 of 8, on a folder of two parts and 17 training images."""
    root = tmp_path_factory.mktemp("stopped")
    assert tputrain("convert", input=IMAGES, data_dir=root / "data", num_shards=4).json
    extend(root / "data", ["train/circle/new.jpg"])
    assert folders.train(root / "data", root / "run", "train.max_steps=3", epochs=4).json
    return root


@pytest.fixture
def root(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "moved")


@pytest.mark.slow
def test_an_unfinished_run_ends_as_an_unbroken_one_and_then_takes_the_corrections(root):
    data, run = root / "data", root / "run"
    assert folders.train(data, root / "unbroken", epochs=4).json["step"] == 8
    correct(data)
    resumed = folders.train(data, run, epochs=4)
    assert resumed.warnings.count("resumed_on_earlier_data") == 1
    assert "training_images_changed" not in resumed.warnings
    assert_same(checkpoint(run, 8), checkpoint(root / "unbroken", 8), tolerance=0)

    per_class = tputrain("eval", model_dir=run, **ENGINE).json["per_class"]
    assert [row["num_examples"] for row in per_class] == [1, 2, 3, 2]
    assert folders.train(data, run, epochs=4).refusal == "finished_run"
    longer = folders.train(data, run, epochs=5)
    assert longer.json["step"] == 10 and "resumed_on_earlier_data" not in longer.warnings
    assert "0 are new, and 1 are gone" in longer.err


@pytest.mark.slow
def test_a_probe_is_fitted_again(root):
    assert folders.probe(root / "data", root / "probe", root / "run").json
    correct(root / "data")
    assert not folders.probe(root / "data", root / "probe", root / "run").json["already_done"]


def test_additions_are_trained_on_unless_shards_were_replaced_too(root, warned):
    extend(root / "data", ["train/cross/newer.jpg"])
    assert resume_plan(root).source.train.class_counts == (5, 5, 4, 4)
    assert "resumed_on_earlier_data" not in warned
    correct(root / "data", ["train/star/0.jpg"])
    assert resume_plan(root).source.train.class_counts == (5, 4, 4, 4)
    assert "resumed_on_earlier_data" in warned


def test_a_run_whose_shards_were_deleted_goes_on_with_the_corrected_data(root, warned):
    correct(root / "data")
    listed = json.loads((root / "data/manifest.json").read_text())["splits"]["train"]["shards"]
    for path in (root / "data").glob("train-*"):
        if path.name not in [shard["name"] for shard in listed]:
            path.unlink()
    assert resume_plan(root).source.train.class_counts == (4, 3, 5, 4)
    assert "earlier_shards_gone" in warned


@pytest.mark.parametrize("release", ["a28edab", "format-2", "format-4", "format-5"])
def test_an_older_run_stays_on_its_shards(tmp_path, release, warned):
    for name in ("data", "run"):
        shutil.copytree(RELEASED / release / name, tmp_path / name)
    Run(tmp_path / "run").write(with_data_dir(tmp_path))
    own = resume_plan(tmp_path).source.train.shards
    extend(tmp_path / "data", ["train/circle/new.jpg"])
    assert resume_plan(tmp_path).num_images == 17
    correct(tmp_path / "data")
    assert resume_plan(tmp_path).source.train.shards == own
    assert "resumed_on_earlier_data" in warned


def with_data_dir(root):
    saved = Run(root / "run").read()
    config = overrides.apply(saved.config, {"data.data_dir": str(root / "data")})
    return dataclasses.replace(saved, config=config)


def test_a_run_from_before_a_new_class_is_scored_on_all_the_images_from_before(root):
    data = root / "data"
    extend(data, ["train/star/0.jpg", "validation/star/0.jpg"])
    correct(data)
    of_run = "data.class_names=circle|cross|square|triangle"
    source = shards.opened(data, of_run, train=False)
    assert (source.eval.num_examples, source.eval.class_counts) == (8, (2, 2, 2, 2))
    (data / "manifest-before-part3.json").unlink()
    with raises("data_extended"):
        shards.opened(data, of_run, train=False)


@pytest.mark.parametrize("even_shares", [False, True])
def test_hosts_read_each_record_once(root, even_shares):
    correct(root / "data", ["train/cross/newer.jpg"])
    listed = json.loads((root / "data/manifest.json").read_text())["splits"]["train"]["shards"]
    expected = [(f"{root}/data/{x['name']}", index) for x in listed for index in range(x["count"])]
    split = shards.opened(root / "data", f"data.even_shares={even_shares}").train
    assert len(expected) == 17
    for num_hosts in (1, 2, 3, 4, 8):
        by_host = [split.host_shards(host, num_hosts) for host in range(num_hosts)]
        read = [(x.path, index) for own in by_host for x in own for index in x.records]
        assert sorted(read) == sorted(expected) and all(by_host)
