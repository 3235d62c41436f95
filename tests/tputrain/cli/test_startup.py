"""What can be answered without TensorFlow is, since its import takes seconds."""

import json
import re
import subprocess
import sys

from tests.conftest import ROOT
from tests.tputrain.data.converting import class_folders

SCRIPT = """
import contextlib, io, json, sys
from tputrain import cli

for line in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        code = cli.main([*line.split(), "--json"])
    error = json.loads(out.getvalue()).get("error", {})
    print(json.dumps([code, error.get("code"), "tensorflow" in sys.modules]))
"""
MISTAKES = {
    "train --data_dir=data --model_dir=new --model_name=resnet81": "unknown_name",
    "train --data_dir=missing --model_dir=new": "no_data",
    "train --model_dir=new": "no_data",
    "train --data_dir=data --model_dir=new --model_name=missing.py": "no_model_file",
    "train --data_dir=data --model_dir=new --init_from=missing": "no_weights",
    "train --data_dir=data --model_dir=new --hparam_str=train.epoch=1": "unknown_name",
    "train --data_dir=data --model_dir=file": "not_a_folder",
    "train --data_dir=data --model_dir=new --export_dir=file": "not_a_folder",
    "train --model_dir=run --model_name=resnet18": "conflicts_with_run",
    "eval --model_dir=missing": "no_run",
    "eval --model_dir=run --data_dir=missing": "no_data",
    "eval --model_dir=run --checkpoint=7": "no_such_checkpoint",
    "eval --export_dir=missing --data_dir=data": "no_export",
    "export --model_dir=missing --export_dir=new": "no_run",
    "export --init_from=missing --export_dir=new": "no_weights",
    "report --model_dir=missing": "no_run",
    "report --model_dir=run --output=notes.html": "would_overwrite",
    "predict --export_dir=missing file": "no_export",
    "predict --export_dir=export file --csv=notes.html": "would_overwrite",
    "predict --export_dir=export file --csv=new --embeddings=new": "conflicting_flags",
    "inspect --data_dir=missing": "no_data",
    "audit --data_dir=missing --output=audit": "no_data",
}


def outcomes(lines, folder):
    """By command line: the exit code, the error's code, and whether TensorFlow is loaded."""
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}){SCRIPT}"],
        input=json.dumps(list(lines)),
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = [json.loads(row) for row in done.stdout.splitlines() if re.match(r"\[\d+, ", row)]
    return dict(zip(lines, rows, strict=True))


def test_mistakes_are_refused_without_tensorflow(shapes, trained, tmp_path):
    (tmp_path / "data").symlink_to(shapes / "data")
    (tmp_path / "run").symlink_to(trained)
    (tmp_path / "export").symlink_to(ROOT / "tests/released/format-4/export")
    (tmp_path / "file").touch()
    (tmp_path / "notes.html").write_text("My notes.")
    expected = {line: [2, code, False] for line, code in MISTAKES.items()}
    assert outcomes(MISTAKES, tmp_path) == expected


def test_preflight_fails_for_a_missing_folder_without_tensorflow(tmp_path):
    ((code, _, is_loaded),) = outcomes(
        ["preflight --data_dir=missing --tpu_type=v4-8"], tmp_path
    ).values()
    assert code and not is_loaded


def test_a_local_conversion_needs_no_tensorflow(tmp_path):
    class_folders(tmp_path / "photos", a=5, b=5)
    (tmp_path / "labels.csv").write_text("".join(f"a/{i}.jpg,{i % 2}\n" for i in range(5)))
    lines = [
        "convert --input=photos --data_dir=data",
        "convert --input=photos --data_dir=data --extend",
        "convert --input=photos --data_dir=labelled --labels=labels.csv",
    ]
    for line, (code, message, is_loaded) in outcomes(lines, tmp_path).items():
        assert (code, is_loaded) == (0, False), (line, message)
