"""What all commands share: repeated flags, help, JSON, --verbose, pipes and odd paths."""

import configparser
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from tests.conftest import ROOT, tputrain
from tputrain import cli
from tputrain.api.base import main_type

ODD = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    ("line", "dropped"),
    [
        ("convert --split=a --split b", ["--split=a"]),
        ("convert --input=a --input b", []),
        ("train --hparam_str=a=1 -hparam_str=b=2", []),
        ("predict --top_k=2 x.png --top_k=3 --csv=a --csv=b", ["--top_k=2", "--csv=a"]),
        ("job --spot --nospot", ["--spot=True"]),
        ("--mode=eval --mode train", ["--mode"]),
        ("--mode=train --dataset_cfg=a --dataset_cfg=b", ["--dataset_cfg=a"]),
        ("--mode=traineval --dataset_cfg=auto --nouse_tpu --engine=auto", []),
        ("convert --input=a --input a --resplit --resplit=true --seed=1 --seed=01", []),
    ],
)
def test_a_repeated_flag_names_the_value_that_is_dropped(line, dropped, logged, warned):
    cli.parse(line.split())
    assert warned == ["repeated_flag"] * len(dropped)
    assert all(flag in message for flag, message in zip(dropped, logged, strict=True))


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_begins_with_an_example_that_parses_and_lists_every_flag_once(name, capsys):
    assert cli.main([name, "--help"]) == 0
    text, request_type = capsys.readouterr().out, cli.COMMANDS[name]
    assert text.startswith(f"Example:\n  tputrain {name}")
    example = shlex.split(request_type.example.replace("\\\n", ""))
    assert type(cli.parse(example[1:]).request) is request_type
    listed = re.findall(r"^  --(\w+)", text, re.MULTILINE)
    flags = [flag for flag, field in request_type.fields().items() if field.kw_only]
    assert sorted(listed) == sorted([*flags, "json"])
    assert listed[: len(request_type.main_flags)] == request_type.main_flags


def test_json_has_the_error_and_the_warnings_with_their_codes(tmp_path):
    outcome = tputrain("eval", model_dir=tmp_path, lr=1)
    printed = json.loads(outcome.out)
    assert printed["error"]["code"] == "no_run" and printed["error"]["message"] in outcome.err
    assert printed["warnings"] == [{"code": "unused_flag", "message": "--lr has no effect here."}]
    assert tputrain("models").json["warnings"] == []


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
    assert done.returncode == code
    assert set(done.stderr.decode().splitlines()) <= {"A log line.", "A library's line."}
    assert (tmp_path / "FILE").exists() == ("FILE" in words)


@pytest.mark.parametrize("command", [name for name in cli.COMMANDS if name != "models"])
def test_a_flag_that_is_not_utf8_is_refused_before_any_work(command):
    fields = cli.COMMANDS[command].fields()
    staged = {"data_dir", "init_from", "model_name"} if command == "job" else set()
    names = {
        name for name, field in fields.items() if field.kw_only and main_type(field.type) is str
    }
    names -= {"input", "exclude", *staged}
    assert names
    for name in names:
        outcome = tputrain(command, f"--{name}={ODD}/x")
        assert outcome.refusal == "not_utf8" and f"--{name}=caf\\xe9/x" in outcome.error


def test_a_name_that_no_flag_spells_out_is_explained(shapes, tmp_path, monkeypatch):
    (tmp_path / ODD).mkdir()
    outcome = tputrain("inspect", data_dir=tmp_path)
    assert outcome.refusal == "not_utf8" and "caf\\xe9" in outcome.error
    monkeypatch.chdir(tmp_path / ODD)
    assert tputrain("train", model_dir="run").refusal == "not_utf8"
    assert not os.listdir()


@pytest.mark.slow
def test_images_may_have_such_names_and_a_link_reaches_such_a_folder(shapes, trained, tmp_path):
    folder = shutil.copytree(shapes / "images/train", tmp_path / ODD)
    (folder / "cross/0000.png").rename(folder / f"cross/{ODD}.png")
    link = tmp_path / "link"
    link.symlink_to(folder)
    done = tputrain("convert", input=link, data_dir=link / ".data", split=100).json
    assert done["splits"] == {"train": 160}
    assert tputrain("export", model_dir=trained, export_dir=link / ".export").json
    rows = tputrain("predict", link / "cross", export_dir=link / ".export").json["predictions"]
    assert (rows[-1]["file"], rows[-1]["class_name"]) == (f"{link}/cross/caf\\xe9.png", "cross")
