import os
import zipfile

import numpy as np
import pytest

from input_pipeline.text import read_text
from tests.conftest import raises, tputrain
from tests.tputrain.data.converting import make, picture
from tputrain import cli
from tputrain.commands.common import settings

NAMES = {"shift_jis": ["犬", "猫"], "windows-1251": ["кошка", "собака"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("stated", [None, "ascii", "windows-1251"])
def test_unicode_is_read_without_a_warning(tmp_path, warned, encoding, stated):
    text = "猫\ncafé"
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(str(tmp_path / "a"), stated) == text
    assert not warned


@pytest.mark.parametrize("text", ["café", "5 €", "“Zoë”\nÅs"])
def test_other_bytes_are_read_as_windows_1252(tmp_path, text):
    (tmp_path / "a").write_bytes(text.replace("\n", "\r\n").encode("cp1252"))
    assert read_text(str(tmp_path / "a")) == text


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "a").write_bytes(b"cat")
    with raises("unknown_encoding"):
        read_text(str(tmp_path / "a"), encoding)


def in_names(folder, names):
    (folder / "names.txt").write_bytes(b"\n".join(names))
    return {"input": make(folder / "in", "0/a.jpg", "1/b.jpg"), "class_names": folder / "names.txt"}


def in_labels(folder, names):
    (folder / "labels.csv").write_bytes(b"a.jpg,%s\nb.jpg,%s" % tuple(names))
    return {"input": make(folder / "in", "a.jpg", "b.jpg"), "labels": folder / "labels.csv"}


def in_array(folder, names):
    np.savez(folder / "a.npz", x=np.zeros((2, 5, 5), np.uint8), y=names)
    return {"input": folder / "a.npz"}


def in_zip(folder, names):
    stand_ins = {letter * len(name): name for letter, name in zip("XY", names, strict=True)}
    path = folder / "a.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for stand_in in stand_ins:
            archive.writestr(f"{stand_in}/a.jpg", picture(stand_in))
    for stand_in, name in stand_ins.items():
        path.write_bytes(path.read_bytes().replace(f"{stand_in}/a".encode(), name + b"/a"))
    return {"input": path}


def in_folders(folder, names):
    return {
        "input": make(folder / "in", *(f"{os.fsdecode(n)}/{i}.jpg" for i, n in enumerate(names)))
    }


@pytest.mark.parametrize("encoding", NAMES)
@pytest.mark.parametrize("place", [in_names, in_labels, in_array, in_zip, in_folders])
def test_convert_takes_an_encoding(tmp_path, encoding, place):
    names = [name.encode(encoding) for name in NAMES[encoding]]
    flags = place(tmp_path, names) | {"split": 100}
    guessed = tputrain("convert", data_dir=tmp_path / "guessed", **flags)
    assert len(guessed.json["classes"]) == 2  # Though their names may be garbled.
    stated = tputrain("convert", data_dir=tmp_path / "stated", encoding=encoding, **flags)
    assert stated.json["classes"] == NAMES[encoding]


@pytest.mark.parametrize(
    "command", ["inspect", "train", "eval", "export", "preflight", "benchmark", "job"]
)
@pytest.mark.parametrize(
    "flag, text", [("class_names", "犬\n猫"), ("hparam_str", "data:\n  class_names: [犬, 猫]")]
)
def test_other_commands_take_an_encoding(tmp_path, command, flag, text):
    (tmp_path / "a.yaml").write_bytes(text.encode("shift_jis"))
    flags = cli.parse([command, f"--{flag}={tmp_path}/a.yaml", "--encoding=Shift-JIS"]).request
    assert list(settings.user_overrides(flags)["data.class_names"]) == ["犬", "猫"]
