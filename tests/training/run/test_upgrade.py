"""A stored run keeps its settings' meaning, its data order and its scores."""

import copy
import json
import shutil

import numpy as np
import pytest
import yaml

from hparams import overrides
from input_pipeline.sources.digests import DTYPE, Digests
from tests.conftest import ROOT, tputrain
from tests.runs import assert_same, checkpoint, quick_on_strategy
from tputrain.serving import versions
from training import initial
from training.run import history, upgrade
from training.run.folder import Run

RELEASED = ROOT / "tests/released"
CROPS = RELEASED / "format-3-crops"
CONFIGS = sorted(RELEASED.glob("*/run/config.yaml"))
# They never had an effect.
DROPPED_KEYS = [
    "data.resize",
    "data.tfds_split",
    "model.local_pooling",
    "runtime.use_async_checkpointing",
    "runtime.strategy",
]


@pytest.fixture
def stored(tmp_path):
    """The flags that name a copy of the run with random crops."""
    shutil.copytree(CROPS, tmp_path, dirs_exist_ok=True)
    return {"data_dir": tmp_path / "data", "model_dir": tmp_path / "run"}


def settings(content):
    sections = ("model", "train", "eval", "data", "runtime")
    values = copy.deepcopy({name: content[name] for name in sections})
    for key in DROPPED_KEYS:
        section, name = key.split(".")
        values[section].pop(name, None)
    return overrides.convert_types(values)


@pytest.mark.both_stacks
@quick_on_strategy
def test_a_run_with_random_crops_ends_with_the_weights_that_its_release_gave(stored, engine):
    # In two parts, so that the second reads the config as the first has rewritten it.
    assert tputrain("train", **stored, engine=engine, hparam_str="train.max_steps=6").json
    assert tputrain("train", **stored, engine=engine).json["step"] == 10
    assert_same(checkpoint(stored["model_dir"], 10), checkpoint(CROPS / "finished", 10), 1e-4)


@pytest.mark.both_stacks
@quick_on_strategy
def test_a_run_that_shrinks_its_images_gives_the_loss_that_it_gave(stored, engine):
    recorded = json.loads((CROPS / "scores.json").read_text())
    scores = tputrain("eval", **stored, engine=engine).json
    assert scores["loss"] == pytest.approx(recorded["loss"], abs=1e-5)


@pytest.mark.slow
def test_a_stored_run_exports_its_own_preprocessing_and_a_new_run_from_it_antialiases(
    stored, tmp_path
):
    def exported(model_dir):
        result = tputrain("export", model_dir=model_dir, export_dir=f"{model_dir}-export").json
        return versions.description(result["export_path"])

    new = {"data_dir": stored["data_dir"], "model_dir": tmp_path / "new"}
    assert tputrain("train", **new, init_from=stored["model_dir"], dataset_cfg="probe").json
    assert exported(stored["model_dir"])["antialias"] is False
    assert exported(new["model_dir"])["antialias"] is True
    assert initial.load(str(new["model_dir"])).overrides["data.antialias"] is True


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.parent.parent.name)
def test_an_upgrade_keeps_every_stored_value_and_states_the_keys_of_later_formats(path):
    content = yaml.safe_load(path.read_text())
    upgraded = upgrade.upgrade(content)
    assert content == yaml.safe_load(path.read_text())
    assert upgraded["format_version"] == upgrade.FORMAT_VERSION
    assert settings(upgraded).items() >= settings(content).items()
    for key in DROPPED_KEYS:
        section, name = key.split(".")
        assert name not in upgraded[section]
    newest = yaml.safe_load((RELEASED / "format-5/run/config.yaml").read_text())
    assert settings(upgraded).keys() == settings(upgrade.upgrade(newest)).keys()
    assert settings(upgraded).keys() <= overrides.KEYS.keys()
    assert upgrade.upgrade(upgraded) == upgraded


def test_an_older_run_that_release_4_went_on_with_keeps_the_image_cache(stored):
    """That release stored its own defaults for the new keys, and trained from cached images."""
    path = stored["model_dir"] / "config.yaml"
    assert not Run(stored["model_dir"]).read().config.data.cache_images
    content = yaml.safe_load(path.read_text())
    content["format_version"] = 4
    content["eval"]["tta"] = False
    content["data"] |= {"flip_order": "random", "cache_records_mb": None}
    path.write_text(yaml.safe_dump(content))
    data = Run(stored["model_dir"]).read().config.data
    assert (data.cache_images, data.cache_records_mb, data.antialias) == (True, None, False)


def test_an_older_run_keeps_its_hosts_shares_and_its_reading_of_labels(stored):
    data = Run(stored["model_dir"]).read().config.data
    assert (data.even_shares, data.guess_labels) == (False, True)


def test_what_an_older_run_did_not_record_is_read_as_unknown(tmp_path):
    run = Run(tmp_path)
    scores = {"step": 4, "split": "validation", "acc_top1": 0.5}
    (tmp_path / "archive").mkdir()
    (tmp_path / "archive/best.json").write_text(json.dumps(scores))
    (tmp_path / "metrics.json").write_text(json.dumps({"evaluations": [scores]}))

    unknown = dict.fromkeys(["basis", "images_id", "num_seen", "without_seen"])
    assert run.archive.chosen() == scores | unknown
    assert run.read_metrics() == {"training": [], "evaluations": [scores | {"basis": None}]}
    assert history.read(run.folder).has_seen(Digests("file", np.ones(1, DTYPE))) is None


def test_a_run_from_before_format_6_names_no_shards_and_no_pixels():
    run = Run(RELEASED / "format-5/run")
    assert run.read().shards_id is None and run.read().run_id
    (change,) = history.read(run.folder).changes
    assert (change.kind, len(change.values.added), change.pixels) == ("file", 16, None)


def test_an_older_runs_evaluations_get_the_setup_that_its_archive_recorded():
    folder = RELEASED / "format-4/run"
    recorded = json.loads((folder / "archive/best.json").read_text())["basis"]
    assert {row["basis"] for row in Run(folder).read_metrics()["evaluations"]} == {recorded}


def test_an_older_run_that_has_moved_finds_its_own_shards(stored):
    folder = stored["model_dir"]
    content = yaml.safe_load((folder / "config.yaml").read_text())
    content["data"]["data_dir"] = "/old/run/shards/0123456789ab"
    (folder / "config.yaml").write_text(yaml.safe_dump(content))
    assert Run(folder).read().config.data.data_dir == "/old/run/shards/0123456789ab"
    (folder / "shards/0123456789ab").mkdir(parents=True)
    assert Run(folder).read().config.data.data_dir == str(folder / "shards/0123456789ab")
