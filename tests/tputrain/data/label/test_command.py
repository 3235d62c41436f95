"""`tputrain label` with a real backbone, and the commands that follow it."""

import csv
import errno
import json
import re
import shlex
import shutil
import signal
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import finish, start, tputrain
from tests.models.weights.test_siglip import siglip  # noqa: F401
from tests.runs import wait_for
from tests.tputrain.data.label.labelling import FILE, Tab, labels
from tputrain.data.shapes import CLASSES, draw_folder

pytestmark = pytest.mark.usefixtures("here")


def draw_unlabelled(per_class):
    draw_folder("drawn", per_class, side=24, seed=20)
    Path("in").mkdir()
    for path in Path("drawn").glob("*/*"):
        path.rename(f"in/{path.parent.name}-{path.name}")


def add_rows(labels_by_file, split=""):
    is_new = not FILE.exists()
    with FILE.open("a", newline="") as file:
        rows = [(name, label, split) for name, label in labels_by_file.items()]
        csv.writer(file).writerows([("file", "label", "split")] * is_new + rows)


def follow(result):
    return [tputrain(*shlex.split(step["command"])[1:]).json for step in result["next_steps"]]


def start_page(*words, **flags):
    """Returns the process, and a tab that has pictures to show."""
    process = start("label", *words, port=0, **flags)
    [url] = next(filter(None, (re.findall(r"http://[\d.]+:\d+", x) for x in process.stderr)))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(message):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/api", json.dumps(message).encode(), headers)
        with opener.open(request) as response:
            return json.load(response)

    tab = Tab(post)
    enough = min(200, tab.view["num_images"])  # A test answers faster than images are embedded.
    wait_for(lambda: tab.send("look") or tab.view["num_embedded"] >= enough, process)
    return process, tab


def test_ten_answers_train_a_model_with_no_score_and_no_second_pass(trained, logged):
    draw_unlabelled(per_class=15)
    before = sorted(Path("in").iterdir())
    result = tputrain("label", data_dir="in", init_from=trained, next=10).json
    assert sorted(Path("in").iterdir()) == before and result["accuracy"] is None
    answers = {file: file.split("-")[0] for file in result["files"]}
    assert len(answers) == 10 and set(answers.values()) == set(CLASSES)

    add_rows(answers)
    [run] = follow(result)
    assert run["eval"] is None and [x["code"] for x in run["warnings"]] == ["no_eval_split"]
    assert "The features of 10 of the 10 images are in the cache." in logged


@pytest.mark.slow
def test_cross_validation_gives_a_score_on_class_folders_but_not_on_answers(siglip, logged):  # noqa: F811
    draw_unlabelled(per_class=30)
    answered = sorted(path.name for path in Path("in").iterdir())[:110]
    add_rows({name: name.split("-")[0] for name in answered}, split="train")
    draw_folder("sorted", per_class=3, side=24)
    assert tputrain("convert", input="sorted", data_dir="data", split="100").json
    for folder in ("in", "data"):
        flags = {"init_from": siglip, "dataset_cfg": "probe", "model_dir": f"{folder}-run"}
        assert tputrain("train", data_dir=folder, **flags).json["eval"] is None
    assert ["%" in message for message in logged if message.startswith("Fitted")] == [False, True]


@pytest.mark.parametrize(
    "flags, code",
    [
        ({"init_from": ""}, "missing_flag"),
        ({"data_dir": "absent"}, "no_such_file"),
        ({"data_dir": "empty"}, "no_images"),
        ({"corrections": "empty"}, "not_writable"),
        ({"corrections": "notes.csv"}, "missing_column"),
        ({"port": 70000}, "cannot_listen"),
    ],
)
def test_mistakes_are_refused_before_the_backbone_is_loaded(flags, code):
    draw_unlabelled(per_class=1)
    Path("empty").mkdir()
    Path("notes.csv").write_text("name,age\nAda,36")
    usual = {"data_dir": "in", "init_from": "hf://never/loaded", "port": 0}
    assert tputrain("label", **usual | flags).refusal == code


@pytest.mark.slow
def test_a_killed_server_loses_no_answer_and_a_score_comes_with_more(trained):
    draw_unlabelled(per_class=100)  # More than the first part.
    process, tab = start_page(data_dir="in", init_from=trained, classes=",".join(CLASSES))
    tab.answer(40)
    process.kill()
    finish(process)
    assert len(labels()) == 40
    [run] = follow(tputrain("label", data_dir="in", init_from=trained, next=1).json)
    assert run["eval"] is None

    process, tab = start_page(data_dir="in", init_from=trained)
    wait_for(lambda: tab.send("look") or tab.view["num_embedded"] == 400, process)
    cards = tab.answer(60)
    tab.send("stop")
    result = finish(process).json
    assert (result["num_decided"], result["num_labelled"]) == (len(cards), 100)
    [run] = follow(result)
    assert run["eval"]["num_examples"] == result["num_scored"] >= 20
    assert run["eval"]["num_seen"] == 0
    low, high = result["accuracy_interval"]
    assert 0.5 < low <= run["eval"]["acc_top1"] <= high


def test_a_read_only_folder_needs_a_file_elsewhere(monkeypatch):
    def refuse(*, dir, prefix):
        raise PermissionError(errno.EROFS, "Read-only file system")

    draw_unlabelled(per_class=1)
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)  # No mode would stop root.
    outcome = tputrain("label", data_dir="in", init_from="hf://never/loaded", port=0)
    assert outcome.refusal == "not_writable" and "--corrections=FILE" in outcome.error


@pytest.mark.slow
def test_with_a_file_elsewhere_nothing_is_written_in_the_folder(trained):
    draw_unlabelled(per_class=5)
    modified = Path("in").stat().st_mtime_ns  # Even a file that is deleted again changes it.
    process, tab = start_page(data_dir="in", init_from=trained, corrections="out/answers.csv")
    tab.answer(12)
    process.send_signal(signal.SIGINT)
    conversion, run = follow(finish(process).json)
    assert conversion["splits"] == {"train": 12} and run["export_path"]
    assert Path("in").stat().st_mtime_ns == modified


@pytest.mark.slow
def test_with_a_text_tower_the_first_guess_is_the_zero_shot_exports(siglip):  # noqa: F811
    draw_unlabelled(per_class=3)
    Path("names.txt").write_text("\n".join(CLASSES))
    flags = {"class_names": "names.txt", "export_format": "keras", "export_dir": "export"}
    assert tputrain("export", init_from=siglip, **flags).json
    predictions = tputrain("predict", "in", export_dir="export").json["predictions"]

    process, tab = start_page(data_dir="in", init_from=siglip, classes=",".join(CLASSES))
    guesses = {}
    while tab.view["cards"]:
        guesses[tab.file] = tab.card["guess"]
        tab.send("answer", skip=[tab.file])
    tab.send("stop")
    assert finish(process).json["num_decided"] == 0
    assert guesses == {Path(x["file"]).name: [x["class_name"]] for x in predictions}


def review_and_audit_again(init_from, truth, count):
    """Corrects the first images of the review. Returns them, and all that `audit` then raises."""
    files = tputrain("label", data_dir="in", init_from=init_from, next=count).json["files"]
    add_rows({file: truth[file] for file in files})
    audited = tputrain("audit", data_dir="in", init_from=init_from).json
    kinds = ("suspect_labels", "outliers", "blank", "dark", "blurred")
    return files, {image["file"] for kind in kinds for image in audited[kind]}


def plant_wrong_labels(photos, count):
    """Copies the photos into class folders. Returns their true classes, and the misplaced ones."""
    random = np.random.default_rng(0)
    classes = sorted({photo.parent.name for photo in photos})
    changed = set(random.permutation(len(photos))[:count])
    truth = {}
    for number, photo in enumerate(photos):
        shift = random.integers(1, len(classes)) if number in changed else 0
        label = classes[(classes.index(photo.parent.name) + shift) % len(classes)]
        name = f"{label}/{number}{photo.suffix}"
        Path("in", label).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, Path("in", name))
        truth[name] = photo.parent.name
    return truth, {name for name, label in truth.items() if not name.startswith(f"{label}/")}


@pytest.mark.slow
def test_a_review_leads_with_wrong_labels_and_is_remembered(trained):
    draw_folder("drawn", per_class=40, side=24)
    truth, wrong = plant_wrong_labels(sorted(Path("drawn").glob("*/*")), 8)
    files, raised = review_and_audit_again(trained, truth, 12)
    assert len(wrong.intersection(files[:8])) >= 6 and raised.isdisjoint(files)
