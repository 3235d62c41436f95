"""Runs the commands of each guide in docs/guides, on small drawn images.

A trained toy model takes the place of downloaded weights. Loopback servers take the place of Cloud
Storage and the Cloud TPU API.
"""

# ruff: noqa: F811
import csv
import json
import re
import shlex
import shutil
import signal
import socket
import subprocess

import pyarrow.parquet as pq
import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import ROOT, finish, start, tputrain
from tests.models.weights.test_siglip import siglip  # noqa: F401
from tests.runs import wait_for
from tests.tputrain.data.label.test_command import start_page
from tests.tputrain.jobs.tpu_api import ACCOUNT, cloud  # noqa: F401
from tputrain import cli
from tputrain.data.shapes import CLASSES, draw_folder

GUIDES = ROOT / "docs/guides"
PHOTOS_PER_CLASS = 30
NUM_ANSWERS = 25  # On the page of `label`.


class Reader:
    """Follows a guide in the current folder, as a reader would."""

    def __init__(self, backbone):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        # Regular expressions, and what replaces them in each command.
        self.replacements = {
            r"hf://\S+": str(backbone),
            r"--model_name=\S+": "--model_name=toy",
            r"--epochs=\d+": "--epochs=1",
            "8501": str(self.port),
        }
        self.server = None

    def commands(self, guide):
        """The lines of the guide's shell blocks, by the heading of their section."""
        text = (GUIDES / guide).read_text(encoding="utf-8").replace("\\\n", "")
        for pattern, replacement in self.replacements.items():
            text = re.sub(pattern, replacement, text)
        sections = {}
        for section in text.split("\n## ")[1:]:
            blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
            sections[section.splitlines()[0]] = "".join(blocks).splitlines()
        return sections

    def follow(self, guide, sections=slice(None)):
        """Runs the commands of these sections, and returns their results by command."""
        results = {}
        for lines in list(self.commands(guide).values())[sections]:
            for line in lines:
                words = shlex.split(line, comments=True)
                name = words[1] if words[0] == "tputrain" else words[0]
                results.setdefault(name, []).append(self._run(line, words))
        return results

    def _run(self, line, words):
        if words[:2] == ["tputrain", "serve"]:
            self.server = start(*words[1:])
            wait_for(self._is_listening, self.server)
            return None
        if words[:2] == ["tputrain", "label"] and "--next" not in line:
            process, tab = start_page(*words[2:])
            tab.answer(NUM_ANSWERS)
            tab.send("stop")
            return finish(process).json
        if words[0] == "tputrain":
            return tputrain(*words[1:]).json
        return subprocess.check_output(["bash", "-c", line], text=True)

    def _is_listening(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

    def stop_server(self):
        self.server.send_signal(signal.SIGTERM)
        return finish(self.server).json


@pytest.fixture
def reader(trained, tmp_path, monkeypatch):
    """A `Reader` in a folder with the images that the guides name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    draw_folder("photos", per_class=PHOTOS_PER_CLASS, side=24, seed=10)
    draw_folder("fresh-photos", per_class=5, side=24, seed=11)
    shutil.copy("fresh-photos/cross/0000.png", "cat.jpg")
    reader = Reader(trained)
    yield reader
    if reader.server:
        reader.server.kill()


def draw_more(folder, seed):
    """Five more images of each class, under names that `photos` does not have."""
    draw_folder(str(folder), per_class=5, side=24, seed=seed)
    for path in list(folder.glob("*/*.png")):
        path.rename(path.with_stem(f"{seed}-{path.stem}"))


def stored_images():
    """The split and labels of each image in `data`, by its name."""
    rows = pq.read_table("data/images.parquet").to_pylist()
    return {row["file"]: (row["split"], row["labels"]) for row in rows if row["split"]}


def test_every_guide_has_a_test():
    tested = re.findall(r'follow\("(\S+\.md)"', (ROOT / "tests/test_guides.py").read_text())
    assert set(tested) == {guide.name for guide in GUIDES.iterdir()}


@pytest.mark.slow
def test_a_classifier_from_photos(reader, tmp_path):
    results = reader.follow("photos.md", slice(-1))

    (run,) = results["train"]
    assert run["probe_only"]
    assert run["eval"]["num_examples"] == 0.2 * 4 * PHOTOS_PER_CLASS
    assert "<svg" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    (scores,) = results["eval"]
    assert (scores["num_examples"], scores["num_seen"]) == (20, 0)
    assert scores["acc_top1"] > 0.5  # Chance is a quarter.
    with open("answers.csv", encoding="utf-8-sig", newline="") as file:
        answers = [row["answer"] for row in csv.DictReader(file)]
    _, *predictions = results["predict"][0]["predictions"]
    assert [prediction["class_name"] for prediction in predictions] == answers


@pytest.mark.slow
def test_a_probe_and_a_fine_tuned_run_are_compared(reader):
    results = reader.follow("photos.md")

    assert not results["train"][1]["probe_only"]
    assert [run["scores"]["num_examples"] for run in results["report"][1]["runs"]] == [20, 20]


@pytest.mark.slow
def test_a_model_is_updated_and_compared(reader, tmp_path):
    reader.replacements[r"--margin=\S+"] = "--margin=0.9"  # There are only twenty fresh photos.
    draw_more(tmp_path / "new-photos", seed=12)
    draw_more(tmp_path / "unused", seed=14)
    shutil.copytree("unused/cross", "new-class/plus")

    results = reader.follow("updating.md", slice(3))

    first, refitted, tuned, continued = results["train"]
    assert not refitted["already_done"]
    assert refitted["export_path"].endswith("export/2")
    assert refitted["eval"]["num_examples"] > first["eval"]["num_examples"]
    old_classes = [row["class_name"] for row in tuned["eval"]["per_class"]]
    assert [row["class_name"] for row in continued["eval"]["per_class"]] == [*old_classes, "plus"]
    assert continued["eval"]["num_seen"] == 0
    exports, on_validation, gated = results["report"]
    assert [run["scores"]["num_seen"] for run in exports["runs"]] == [None, None]
    assert on_validation["added_classes"] == ["plus"]
    assert on_validation["num_examples"] == tuned["eval"]["num_examples"]
    assert (gated["num_examples"], gated["not_worse"]) == (20, True)


@pytest.mark.slow
def test_converted_data_is_extended_and_corrected(reader, tmp_path):
    draw_more(tmp_path / "more-photos", seed=13)
    _, extended = reader.follow("updating.md", slice(3, 4))["convert"]
    assert sum(extended["added"].values()) == 20
    before = stored_images()

    guide = (GUIDES / "updating.md").read_text(encoding="utf-8")
    rows = re.search(r"```csv\n(.*?)```", guide, re.DOTALL)[1]
    rows = rows.replace("cat", "cross").replace("dog", "circle").replace(".jpg", ".png")
    (tmp_path / "photos/tputrain-corrections.csv").write_text(rows, encoding="utf-8")
    results = reader.follow("updating.md", slice(4, None))["convert"]

    assert [(result["relabelled"], result["removed"]) for result in results] == [(1, 1), (1, 1)]
    split, _ = before["cross/0001.png"]
    expected = before | {"cross/0001.png": (split, ["circle"])}
    del expected["cross/0002.png"]
    assert stored_images() == expected


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_serving(reader):
    reader.follow("photos.md", slice(1))

    results = reader.follow("serving.md")

    form_reply, rest_reply = [json.loads(text) for text in results["curl"]]
    (from_form,) = form_reply["predictions"]
    (from_rest,) = rest_reply["predictions"]
    assert from_form["class_name"] == from_rest["class_names"]
    assert len(from_form["top_k"]) == 3 and "unknown" in from_form
    assert reader.stop_server()["requests"] == 2
    assert results["export"][1]["quantization"]["type"] == "int8"
    assert results["eval"][0]["num_examples"] == 20


@pytest.mark.slow
def test_a_model_for_a_phone(reader, tmp_path):
    draw_more(tmp_path / "unlabelled", seed=15)

    results = reader.follow("phone.md")

    teacher, student = results["train"]
    distilled = student["distillation"]
    assert distilled["teacher"]["eval"]["acc_top1"] == teacher["eval"]["acc_top1"]
    assert distilled["num_unlabelled"] + distilled["num_held_out"] == 20
    assert (tmp_path / "phone/1/model.tflite").exists()
    assert (tmp_path / "phone/1/assets.extra/tputrain.json").exists()
    for scores in results["eval"]:
        assert scores["num_examples"] == 20
        assert scores["acc_top1"] > 0.5  # Chance is a quarter.
    assert results["convert"][0]["splits"] == {"unlabelled": 20}


def draw_parts(folder, parts_per_class, seed):
    """Two photos of each part, which is good or has one of two defects."""
    draw_folder("drawn", per_class=2 * parts_per_class, side=24, seed=seed)
    for number, (shape, name) in enumerate(
        [("square", "good"), ("cross", "crack"), ("circle", "break")]
    ):
        (folder / name).mkdir(parents=True)
        for index, path in enumerate(sorted(folder.parent.glob(f"drawn/{shape}/*.png"))):
            path.rename(folder / name / f"part{number}{index // 2:03}_{index % 2}.png")
    shutil.rmtree("drawn")


@pytest.mark.slow
def test_finding_rare_defects(reader, tmp_path):
    draw_parts(tmp_path / "parts", 60, seed=16)
    draw_parts(tmp_path / "new-parts", 20, seed=17)

    results = reader.follow("rare-defects.md")

    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "<bdi>break</bdi> + <bdi>crack</bdi>" in page
    assert results["export"][0]["flagging"]["recall"] >= 0.95
    assert results["convert"][1]["splits"] == {"validation": 120}
    flagged = results["eval"][0]["flagged"]
    assert flagged["recall"] > 0.85 and flagged["false_alarm_rate"] < flagged["recall"]
    predictions = results["predict"][0]["predictions"]
    num_flagged = sum(prediction["flagged"] for prediction in predictions)
    assert num_flagged == flagged["num_caught"] + flagged["num_false_alarms"]


@pytest.mark.slow
def test_starting_with_few_labels(reader, tmp_path):
    for path in list(tmp_path.glob("photos/*/*")):
        path.rename(tmp_path / f"photos/{path.parent.name}-{path.name}")
    reader.replacements["cat,dog"] = "circle,cross,square,triangle"

    results = reader.follow("few-labels.md", slice(3))

    on_page, listed = results["label"]
    assert on_page["num_labelled"] == NUM_ANSWERS
    answered = (tmp_path / "photos/tputrain-corrections.csv").read_text(encoding="utf-8")
    assert len(listed["files"]) == 20 and not any(file in answered for file in listed["files"])
    assert results["train"][0]["eval"] is None
    assert results["eval"][0]["acc_top1"] > 0.5  # Chance is a quarter.


@pytest.mark.slow
def test_starting_with_no_labels(reader, siglip, tmp_path):
    reader.replacements = {r"hf://google/siglip\S+": str(siglip), **reader.replacements}
    reader.replacements[r"cat\\ndog"] = r"circle\\ncross\\nsquare\\ntriangle"

    results = reader.follow("few-labels.md", slice(3, None))

    [prediction] = results["predict"][0]["predictions"]
    assert prediction["class_name"] in CLASSES
    [student] = results["train"]
    assert student["eval"] is None
    assert student["distillation"]["num_unlabelled"] == 4 * PHOTOS_PER_CLASS
    assert results["eval"][0]["num_examples"] == 20


@pytest.fixture
def tpu_reader(reader, gcs, cloud):
    reader.replacements["gs://BUCKET/"] = gcs.url("guide") + "/"
    reader.replacements["=ACCOUNT"] = f"={ACCOUNT} --poll_seconds=0.3"
    return reader


def test_a_tpu_job_is_submitted_and_followed(tpu_reader, cloud):
    """The steps that need no TensorFlow. The slow test below has the others too."""
    tpu_reader.replacements["job submit"] = "job submit --nopreflight"
    (conversion,) = tpu_reader.follow("tpu.md", slice(1))["convert"]

    submitted, status, watched, log, stopped = tpu_reader.follow("tpu.md", slice(2, 4))["job"]

    assert {job["state"] for job in [submitted, status, watched, stopped]} == {"finished"}
    assert "Run 0 is training." in log["log"]
    assert cloud.is_empty and len(cloud.created) == 1
    (command_line,) = cloud.calls("tputrain")
    assert cli.parse(command_line).request.data_dir == conversion["data_dir"]


@pytest.mark.slow
def test_large_data_on_a_tpu(tpu_reader, cloud):
    results = tpu_reader.follow("tpu.md", slice(-1))
    assert results["preflight"][0]["ok"]
    assert results["job"][0]["state"] == "finished" and cloud.is_empty

    # The VM's trainer is a stand-in that only records its command line. Run that on the CPU.
    (command_line,) = cloud.calls("tputrain")
    request = cli.parse(command_line).request
    on_cpu = request.copy_as(type(request), tpu=None, use_tpu=False, engine="strategy")
    run = tputrain(*on_cpu.command_line()).json

    results = tpu_reader.follow("tpu.md", slice(-1, None))
    assert results["export"][0]["step"] == run["model_step"]
    (prediction,) = results["predict"][0]["predictions"]
    assert prediction["class_name"] in [row["class_name"] for row in run["eval"]["per_class"]]
    assert tpu_reader.stop_server()["requests"] == 0
