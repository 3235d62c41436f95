"""`report OLD NEW`, on edited copies of one trained run, whose mistakes are therefore known."""

import csv
import dataclasses
import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score

from hparams import overrides
from input_pipeline.sources import digests
from tests.conftest import ROOT, tputrain
from tests.runs import checkpoint
from tpu_utils import checkpoints
from tputrain.api.results import Page
from tputrain.commands import report
from tputrain.data.shapes import CLASSES, draw_folder
from training.evaluation import intervals
from training.run import history, inference
from training.run.folder import Run

SWAPPED = [1, 0, 2, 3]


@pytest.fixture
def copy(trained, tmp_path, monkeypatch):
    """Copies the run. `outputs` reorders its classifier, and `settings` are config overrides."""
    monkeypatch.chdir(tmp_path)

    def copied(name, outputs=None, **settings):
        run = Run(shutil.copytree(trained, tmp_path / name))
        run.archive.clear()
        if outputs:
            values = checkpoint(run.folder)
            head = {key: x[..., outputs] for key, x in values.items() if "classifier" in key}
            checkpoints.save(f"{run.folder}/model.ckpt-400", values | head)
        saved = run.read()
        run.write(dataclasses.replace(saved, config=overrides.apply(saved.config, settings)))
        return run.folder

    return copied


def with_classes(names):
    count = len(names)
    return {"data.class_names": names, "data.num_classes": count, "model.num_classes": count}


def also_trained_on(folder, data_dir, split):
    """Records that the weights which the run started from were trained on this split."""
    config = Run(folder).read().config
    source = inference.open_for_scoring(
        overrides.apply(config, {"data.data_dir": str(data_dir), "eval.split": split})
    )
    earlier = history.History().with_training_on(0, digests.of_split(source, source.eval))
    history.write(folder, earlier.inherited().followed_by(history.read(folder)))


def answers(**flags):
    assert tputrain("eval", csv="answers.csv", engine="strategy", **flags).json
    with open("answers.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def pictured(page, section):
    figures = re.search(f'id="{section}">(.*?)</div>', page, re.DOTALL)[1]
    return set(re.findall(r'alt="(.*?)"', figures))


def test_a_worse_model_fails_the_gate_and_the_counts_are_those_of_eval(copy):
    old, new = copy("<old>"), copy("new", SWAPPED)
    rows = answers(model_dir=old)
    swap = dict(zip(CLASSES, np.take(CLASSES, SWAPPED), strict=True))
    gains = {
        row["file"]: (swap[row["answer"]] == row["label"]) - (row["answer"] == row["label"])
        for row in rows
    }
    outcome = tputrain("report", old, new, margin=0.02)
    result = json.loads(outcome.out)

    assert (outcome.code, result["not_worse"], result["num_examples"]) == (3, False, 103)
    assert result["verdict"].startswith("new is worse than <old>")
    assert result["difference"] == pytest.approx(np.mean(list(gains.values())))
    assert result["interval"] == pytest.approx(intervals.paired_difference(list(gains.values())))
    broken = {file for file, gain in gains.items() if gain < 0}
    assert result["num_broken"] == len(broken) > 12
    assert {row["class_name"] for row in result["classes"][:2]} == set(CLASSES[:2])
    assert [row["difference"] for row in result["classes"][2:]] == [0, 0]
    page = Path(result["path"]).read_text("utf-8")
    assert len(pictured(page, "broken") & broken) == 12
    assert result["verdict"] in html.unescape(page) and "<old>" not in page
    assert report.describe(Page.from_json(result)).startswith(result["verdict"])


def test_images_that_either_model_saw_or_whose_group_it_saw_are_left_out(copy, tmp_path):
    draw_folder("parts", per_class=4, side=24, seed=20)
    files = sorted(path.relative_to("parts") for path in Path("parts").glob("*/*.png"))

    def convert(name, splits, groups, labels=None):
        labels = labels or [file.parent.name for file in files]
        rows = ["file,label,split,group"]
        for row in zip(files, labels, splits, groups, strict=True):
            rows += [",".join(map(str, row))] if row[2] else []
        Path(f"{name}.csv").write_text("\n".join(rows))
        flags = {"labels": f"{name}.csv", "group_column": "group", "num_shards": 1}
        assert tputrain("convert", input="parts", data_dir=name, **flags).json
        return str(tmp_path / name)

    # The old run's parent saw each class's first image. The second shows the same part, and only
    # the scored data has the third, which does too.
    parts = [f"part-{index // 4}" if index % 4 < 3 else f"other-{index}" for index in range(16)]
    labels = [file.parent.name for file in files]
    labels[3] = labels[4]
    earlier = convert("earlier", ["train", "train", "", "validation"] * 4, parts, labels)
    first_only = convert("first", ["train", "", "", "validation"] * 4, parts)
    old, new = copy("old", **{"data.data_dir": earlier}), copy("new")
    also_trained_on(old, first_only, "train")

    # A folder has no groups, and its files have other names and bytes.
    for file in files:
        (tmp_path / "renamed" / file.parent).mkdir(parents=True, exist_ok=True)
        Image.open("parts" / file).save(("renamed" / file).with_suffix(".bmp"))
    result = tputrain("report", old, new, data_dir="renamed").json
    assert result["left_out"] == {"trained_on": 4, "in_trained_group": 4, "of_other_class": 0}
    assert (result["num_examples"], result["num_relabelled"]) == (8, 1)

    later = convert("later", ["", "", "validation", "train"] * 4, parts)
    assert tputrain("report", old, new, data_dir=later).refusal == "nothing_to_compare"


def test_a_new_class_is_listed_and_answering_it_wrongly_counts(copy, shapes):
    """The old model lacks the last class. The new one has its classes in another order."""
    old = copy("old", [0, 1, 2], **with_classes(CLASSES[:3]))
    new = copy("new", [3, 2, 1, 0], **with_classes(CLASSES[::-1]))
    images = shapes / "images/validation"
    shared = [row for row in answers(model_dir=new, data_dir=images) if row["label"] != CLASSES[3]]
    for data_dir in (None, images):
        flags = {"data_dir": data_dir} if data_dir else {}
        result = tputrain("report", old, new, margin=0.5, **flags).json
        assert (result["added_classes"], result["removed_classes"]) == ([CLASSES[3]], [])
        assert (result["num_examples"], result["left_out"]["of_other_class"]) == (77, 26)
        assert result["not_worse"] and result["num_fixed"] == 0
        top1 = np.mean([row["correct"] == "True" for row in shared])
        assert result["runs"][1]["scores"]["acc_top1"] == pytest.approx(top1)
        added = result["classes"][-1]
        assert added["old_recall"] is None and added["new_recall"] > 0.5


@pytest.mark.slow
def test_images_that_chose_a_checkpoint_are_named_or_avoided(copy, trained, shapes):
    old, new = copy("old"), shutil.copytree(trained, "new")
    result = tputrain("report", old, new, data_dir=shapes / "images", split="all").json
    assert result["left_out"]["trained_on"] == 160
    # Some of the drawings are near-duplicates of training images.
    assert result["num_examples"] + result["left_out"]["in_trained_group"] == 103
    assert [run["scores"].get("chose_model") for run in result["runs"]] == [None, True]
    assert "favours it" in result["verdict"]

    shutil.copytree(shapes / "images", "images")
    draw_folder("images/test", per_class=2, side=24, seed=21)
    assert tputrain("convert", input="images", data_dir="data", num_shards=1).json
    result = tputrain("report", old, new, data_dir="data").json
    assert result["runs"][1]["scores"]["split"] == "test" and "chosen" not in result["verdict"]


def test_near_duplicates_in_a_folder_are_one_group_and_a_class_without_images_is_named(copy):
    rng = np.random.default_rng(0)
    for scene in range(30):
        pixels = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize((48, 48))
        folder = Path("photos", CLASSES[scene % 2])
        folder.mkdir(parents=True, exist_ok=True)
        for quality in (80, 95):
            pixels.save(folder / f"{scene}-{quality}.jpg", quality=quality)
    result = tputrain("report", copy("old"), copy("new"), data_dir="photos").json
    assert (result["num_examples"], result["num_groups"]) == (60, 30)
    assert result["interval"] == pytest.approx(intervals.paired_difference([0] * 30), abs=0.01)
    assert [row["difference"] for row in result["classes"]] == [0, 0, None, None]
    assert "for 2 of the classes" in result["verdict"]


@pytest.mark.slow
def test_each_model_gets_deep_images_in_its_own_pixel_range(copy, shapes):
    for file in (shapes / "images/validation").glob("*/*.png"):
        Path("deep", file.parent.name).mkdir(parents=True, exist_ok=True)
        pixels = np.asarray(Image.open(file).convert("L"), np.uint16) * 16
        Image.fromarray(pixels).save(Path("deep", file.parent.name, file.name))
    ranges = {"old": (0, 4080), "new": (0, 40800)}
    runs = [copy(name, **{"data.pixel_range": values}) for name, values in ranges.items()]
    compared = tputrain("report", *runs, data_dir="deep").json["runs"]
    alone = [tputrain("eval", model_dir=run, data_dir="deep", engine="strategy") for run in runs]
    losses = [run["scores"]["loss"] for run in compared]
    assert losses == pytest.approx([outcome.json["loss"] for outcome in alone], abs=1e-4)
    assert losses[0] != pytest.approx(losses[1], abs=0.01)


def test_what_cannot_be_compared_is_refused_and_nothing_is_written(copy, tmp_path):
    old, new = copy("old"), copy("new")
    gone = copy("gone", **{"data.data_dir": str(tmp_path / "nowhere")})
    other = copy("other", **with_classes(("a", "b", "c", "d")))
    draw_folder("typo", per_class=2, side=24)
    Path("typo/cross").rename("typo/cros")
    assert tputrain("report", old, gone).refusal == "no_data"
    assert tputrain("report", other, new).refusal == "no_shared_classes"
    assert tputrain("report", old, new, data_dir="typo").refusal == "unknown_class"
    assert tputrain("report", old, new, split="train").refusal == "nothing_to_compare"
    assert tputrain("report", old, new, margin=2).refusal == "bad_flag_value"
    assert tputrain("report", old, old, margin=0.02).refusal == "conflicting_flags"
    assert tputrain("report", old, new, margin=0.1, max_images=9).refusal == "conflicting_flags"
    assert not list(tmp_path.glob("*/comparison.html"))


@pytest.mark.both_stacks
def test_exports_are_compared_and_what_they_saw_is_unknown(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/format-4", tmp_path / "copy"))
    shutil.copytree("export/1", "export/2")
    assert tputrain("report", "export/1", "export/2").refusal == "missing_flag"
    result = tputrain("report", "export/1", "export/2", data_dir="data").json
    assert "not known whether export/1 or export/2" in result["verdict"]
    assert (result["difference"], result["path"]) == (0, str(Path("comparison.html").absolute()))
    recorded = json.loads(Path("answers.json").read_text())["eval"]["json"]
    for run in result["runs"]:
        assert run["scores"]["num_seen"] is None
        assert run["scores"]["acc_top1"] == recorded["acc_top1"]


@pytest.mark.slow
def test_multi_label_models_are_compared_by_each_images_f1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/format-4", tmp_path / "copy"))
    shutil.copytree("run-multi", "everything")
    Run("everything").archive.clear()
    values = checkpoint("everything", 4)
    biases = {key: x + 50 for key, x in values.items() if re.search("classifier.*bias", key)}
    checkpoints.save("everything/model.ckpt-4", values | biases)

    result = tputrain("report", "run-multi", "everything", data_dir="data-multi").json
    rows = answers(model_dir="run-multi", data_dir="data-multi")
    names = Run("run-multi").read().config.data.class_names
    targets = np.array([[name in row["label"].split("|") for name in names] for row in rows])
    before = [[float(row[f"probability_{name}"]) > 0.5 for name in names] for row in rows]
    old, new = (
        f1_score(targets, predicted, average="samples", zero_division=1)
        for predicted in (before, np.ones_like(targets))
    )
    assert old != new
    assert (result["metric"], result["difference"]) == ("sample_f1", pytest.approx(new - old))
    assert [run["sample_f1"] for run in result["runs"]] == pytest.approx([old, new])
    printed = report.describe(Page.from_json(result))
    assert f"everything: mean F1 {new:.1%} on" in printed and "top-1" not in printed
