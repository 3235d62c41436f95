"""What all commands share: repeated flags, --mode, --verbose, --version, pipes and odd paths."""

import configparser
import importlib.metadata
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from tests.conftest import ROOT, tputrain
from tputrain import cli

pytestmark = pytest.mark.any_stack

ODD = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    ("line", "warnings"),
    [
        ("convert --split=a --split b", ["--split=a: only the last, --split=b,"]),
        ("convert --input=a --input b", []),
        ("train --sweeps=a=1 -sweeps=b=2 --sweeps=c=3", ["--sweeps=a=1 and --sweeps=b=2: "]),
        ("predict --top_k=2 x.png --top_k=3 --csv=a --csv=b", ["--top_k=2: ", "--csv=a: "]),
        ("job --spot --nospot", ["--spot=True: "]),
        ("--mode=eval --mode train", ["--mode=eval: "]),
        ("--mode=train --dataset_cfg=a --dataset_cfg=b", ["--dataset_cfg=a: "]),
        ("--mode=traineval --dataset_cfg=auto --nouse_tpu --engine=auto", []),
        ("convert --input=a --input a --resplit --resplit=true --seed=1 --seed=01", []),
    ],
)
def test_a_repeated_flag_names_the_value_that_is_dropped(line, warnings, monkeypatch):
    monkeypatch.setattr("tputrain.commands.run", mock.Mock(side_effect=KeyboardInterrupt))
    *lines, _ = tputrain(*line.split()).err.splitlines()
    for printed, expected in zip(lines, warnings, strict=True):
        assert printed.startswith(f"Warning: Ignoring {expected}")


def test_traineval_trains_and_evaluates_under_a_strategy(shapes, tmp_path):
    flags = cli.parse(["--mode=traineval"]).flags
    assert flags.use_tpu and flags.dataset_cfg == "imagenet"
    given = {"data_dir": shapes / "data", "model_dir": tmp_path, "model_name": "toy"}
    given |= {"dataset_cfg": "auto", "use_tpu": False, "hparam_str": "train.max_steps=2"}
    done = tputrain("--mode=traineval", **given).json
    assert (done["engine"], done["step"], done["eval"]["num_examples"]) == ("strategy", 2, 103)


@pytest.mark.parametrize(("word", "place"), [("--top_k=1", "required"), ("--nojson=1", "parse")])
def test_verbose_shows_where_a_handled_error_was_raised(word, place):
    message = tputrain("predict", word).error
    outcome = tputrain("predict", word, "--verbose")
    assert outcome.code == 2 and outcome.err.endswith(message)
    assert outcome.err.startswith("Traceback") and f", in {place}\n" in outcome.err


def test_version(capsys, monkeypatch):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    version = setup["metadata"]["version"]
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"tputrain {version}\n"
    not_installed = mock.Mock(side_effect=importlib.metadata.PackageNotFoundError)
    monkeypatch.setattr(importlib.metadata, "version", not_installed)
    assert tputrain("train", "--version").json == {"version": version}


CHATTY = """
import logging, pathlib, sys, main
from tputrain.commands import predict
from tputrain.api.results import Prediction, Predictions
def run(request):
    logging.getLogger("training").info("A log line.")
    print("A library's line.")
    pathlib.Path(request.images[0]).touch()
    return Predictions(predictions=[Prediction(file="a", class_name="b", probability=1)] * 10_000)
predict.run = run
main.run()
"""


@pytest.mark.parametrize(
    ("words", "redirection", "code"),
    [
        ("--help", "", 0),
        ("predict FILE", "", 0),
        ("predict FILE", "2>&1", 0),
        ("predict FILE --verbose", "2>&1", 0),
        ("predict FILE", "<&- >&- 2>&-", 0),
        ("predict --top_k=0", "2>&1", 2),
    ],
)
def test_a_closed_pipe_neither_stops_the_work_nor_changes_the_exit_code(
    words, redirection, code, tmp_path
):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [tmp_path / word if word == "FILE" else word for word in words.split()]
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-u", "-c", CHATTY]
    done = subprocess.run([*command, *arguments], cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.returncode == code and b"Error" not in done.stderr
    assert (tmp_path / "FILE").exists() == ("FILE" in words)


@pytest.mark.parametrize("command", [name for name in cli.COMMANDS if name != "models"])
def test_a_flag_that_is_not_utf8_is_refused_before_any_work(command):
    flags = cli.parse([command]).flags
    staged = {"data_dir", "init_from", "model_name"} if command == "job" else set()
    names = {name for name in flags if flags[name].flag_type() == "string"}
    names -= {"input", "exclude", *staged}
    assert names
    for name in names:
        assert f"--{name}=caf\\xe9/x is not UTF-8" in tputrain(command, f"--{name}={ODD}/x").error


def test_a_name_that_no_flag_spells_out_is_explained(shapes, tmp_path, monkeypatch):
    (tmp_path / ODD).mkdir()
    assert "The name caf\\xe9 is not UTF-8" in tputrain("inspect", data_dir=tmp_path).error
    monkeypatch.chdir(tmp_path / ODD)
    assert "caf\\xe9/run is not UTF-8" in tputrain("train", model_dir="run").error
    assert not os.listdir()


def test_images_may_have_such_names_and_a_link_reaches_such_a_folder(shapes, trained, tmp_path):
    folder = shutil.copytree(shapes / "images/train", tmp_path / ODD)
    (folder / "cross/0000.png").rename(folder / f"cross/{ODD}.png")
    (link := tmp_path / "link").symlink_to(folder)
    done = tputrain("convert", input=link, data_dir=link / ".data", split=100).json
    assert done["splits"] == {"train": 160}
    assert tputrain("export", model_dir=trained, export_dir=link / ".export").json
    rows = tputrain("predict", link / "cross", export_dir=link / ".export").json["predictions"]
    assert (rows[-1]["file"], rows[-1]["class_name"]) == (f"{link}/cross/caf\\xe9.png", "cross")
