"""Records what a release offers, for `test_released.py` to hold every later one to.

    RELEASE=tests/released/NAME .venv/estimator/bin/python -m pytest tests/released/record.py

Use the Estimator stack, whose exports load on both.
"""

# ruff: noqa: F811
import json
import os
import shutil
from pathlib import Path

from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import tputrain
from tests.tputrain.jobs.jobs import flags, job  # noqa: F401
from tests.tputrain.jobs.tpu_api import cloud  # noqa: F401
from tputrain.data.shapes import draw_folder

# A run that stops inside its warm-up, so that the resume follows the stored schedule.
TRAIN = "--model_name=toy --hparam_str=train.batch_size=8,train.epochs=20,train.max_steps=4"
# What these write is kept.
WRITERS = {
    "convert": "convert --input=images --data_dir=data",
    "train": f"train --data_dir=data --model_dir=run {TRAIN}",
    "export": "export --model_dir=run --export_dir=export",
    "convert-multi": "convert --input=images --labels=tags.csv --data_dir=data-multi",
    "train-multi": f"train --data_dir=data-multi --model_dir=run-multi {TRAIN}",
}
# Each of these starts from the kept files.
READERS = {
    "inspect": "inspect --data_dir=data --preview=preview.png",
    "eval": "eval --data_dir=data --model_dir=run",
    "eval-multi": "eval --data_dir=data-multi --model_dir=run-multi --checkpoint=best",
    "resume": "train --data_dir=data --model_dir=run --hparam_str=train.max_steps=40",
    "predict": "predict --export_dir=export --top_k=4 images/validation",
    "report": "report --data_dir=data --model_dir=run",
    "preflight": f"preflight --tpu_type=v4-8 --data_dir=data {TRAIN}",
    "benchmark": f"benchmark --data_dir=data --seconds=1 {TRAIN}",
}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def answer(line):
    outcome = tputrain(*line.split())
    return {"command": line, "code": outcome.code, "json": json.loads(outcome.out)}


def draw_images():
    draw_folder("images/train", per_class=4, side=16)
    draw_folder("images/validation", per_class=2, side=16, seed=1)
    rows = [
        f"{path.relative_to('images')},{path.parent.name}{'|odd' * (int(path.stem) % 2)}"
        for path in sorted(Path("images").rglob("*.png"))
    ]
    Path("tags.csv").write_text("\n".join(["file,label", *rows, ""]))


def test_record(tmp_path, monkeypatch, gcs, flags):
    release, kept = Path(os.environ["RELEASE"]).absolute(), tmp_path / "kept"
    assert not release.exists(), "A release is recorded once."
    kept.mkdir()
    monkeypatch.chdir(kept)
    draw_images()
    answers = {name: answer(line) for name, line in WRITERS.items()}
    for name, line in READERS.items():
        monkeypatch.chdir(shutil.copytree(kept, tmp_path / name))
        answers[name] = answer(line)
    write_json(kept / "answers.json", answers)

    jobs = {"dry_run": job("submit", **flags, dry_run=True).json | {"startup_script": "..."}}
    jobs["submit"] = job("submit", **flags).json
    jobs |= {action: job(action).json for action in ("status", "logs", "stop")}
    objects = {name: data.decode() for name, data in gcs.objects.items() if ".whl" not in name}
    write_json(kept / "job.json", {"bucket": gcs.bucket, "objects": objects, "answers": jobs})

    shutil.copytree(kept, release, ignore=shutil.ignore_patterns("events.out.*", "graph.pbtxt"))
