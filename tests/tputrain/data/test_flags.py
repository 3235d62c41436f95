"""The flags that say how an input is read, the commands that are offered, and --dry_run."""

import collections
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import tputrain
from tests.tputrain.data.converting import class_folders, crossing, labels_of, make, records
from tests.tputrain.data.following import each_reading, follow, offered
from tputrain import cli


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def taken(*arguments, **flags):
    """Each sample of a dry run, by its file."""
    result = tputrain("convert", "--dry_run", *arguments, **flags).json
    return {sample.pop("file"): sample for sample in result["samples"]}


def labels(*arguments, **flags):
    return {file: sample["labels"] for file, sample in taken(*arguments, **flags).items()}


@pytest.mark.parametrize("by_number", [False, True])
def test_every_column_can_be_named(by_number):
    make("in", "1.jpg", "2.jpg", "3.jpg")
    rows = ["file,label,Bild,Art,Teil,Tier,Wert", "2.jpg,p,1.jpg,x+y,A,k,0.5"]
    rows += ["3.jpg,p,2.jpg,y,B,l,2", "1.jpg,q,3.jpg,x,C,m,1"]
    Path("t.csv").write_text("\n".join(rows))
    titles = range(3, 8) if by_number else ["bild", "Art", "Teil", "Tier", "Wert"]
    roles = [f"{role}_column" for role in ("file", "label", "split", "group", "weight")]
    flags = dict(zip(roles, titles, strict=True), label_separator="+", input="in", labels="t.csv")
    assert taken(**flags, split_values="a=train,c=skip,*=test") == {
        "1.jpg": {"labels": ["x", "y"], "split": "train", "group": "k", "weight": 0.5},
        "2.jpg": {"labels": ["y"], "split": "test", "group": "l", "weight": 2},
    }
    outcome = tputrain("convert", "--dry_run", **flags | {"label_column": "Arte"})
    assert outcome.refusal == "unknown_column" and "Art?" in outcome.error


@pytest.mark.parametrize(
    "rule, expected",
    [("1", "ab"), ("2", "cd"), ("parent", "ef"), ("name", "gh"), (r"_(\d)\.", "12")],
)
def test_the_class_or_the_group_may_be_anywhere_in_a_path(rule, expected):
    make("in", "a/c/e/g_1.jpg", "b/d/f/h_2.jpg")
    assert list(labels(input="in", class_from=rule).values()) == [[x] for x in expected]
    samples = taken(input="in", class_from=1, group_from=rule).values()
    assert [sample["group"] for sample in samples] == list(expected)


@pytest.mark.parametrize(
    "pattern, left",
    [
        ("old", ["a/1.jpg", "b/1.jpg", "b/older.jpg"]),
        ("/old", ["a/1.jpg", "a/old/2.jpg", "b/1.jpg", "b/older.jpg"]),
        ("old*", ["a/1.jpg", "b/1.jpg"]),
    ],
)
def test_exclude(pattern, left):
    make("in", "a/1.jpg", "a/old/2.jpg", "b/1.jpg", "b/older.jpg", "old/3.jpg")
    assert list(labels(input="in", exclude=pattern)) == left


def test_several_inputs_are_one_set_and_may_be_given_a_split():
    make("one", "a/1.jpg", "b/1.jpg")
    shutil.make_archive("two", "zip", make("unpacked", "a/1.jpg", "c/1.jpg"))
    found = taken("--input=train=one", "--input=test=two.zip")
    assert {file: (x["labels"], x["split"]) for file, x in found.items()} == {
        "one/a/1.jpg": (["a"], "train"),
        "one/b/1.jpg": (["b"], "train"),
        "two.zip/a/1.jpg": (["a"], "test"),
        "two.zip/c/1.jpg": (["c"], "test"),
    }


@pytest.mark.parametrize(
    "text",
    [
        "1 red deer\n2 elk\n",
        "2\telk\n1\tred deer\n",
        "1: red deer\n2: elk",
        "red deer,1\nelk,2",
        "ID;Name\n2;elk\n1;red deer",
        "Species list\n\nid,name\n1,red deer\n2,elk\n",
        "sep=,\nid,name\n1,red deer\n2,elk\n",
        "Survey, June\n,\nid,name\n1,red deer\n2,elk\n",
        "# From the survey\n1 red deer\n2 elk",
        ",class_id,class_name\n0,1,red deer\n1,2,elk",
        '{"2": "elk", "1": "red deer"}',
        '[{"id": 2, "name": "elk"}, {"id": 1, "name": "red deer"}]',
    ],
)
def test_class_names_are_matched_by_their_keys(text):
    make("in", "1/a.jpg", "2/b.jpg")
    Path("names").write_text(text)
    Path("t.csv").write_text("a.jpg,1\nb.jpg,2")
    for flags in ({}, {"labels": "t.csv"}):
        found = labels(input="in", class_names="names", **flags)
        assert found == {"1/a.jpg": ["red deer"], "2/b.jpg": ["elk"]}


def test_a_table_of_names_that_would_be_read_as_lines_is_refused():
    make("in", "1/a.jpg", "2/b.jpg")
    Path("names").write_text("1 deer\n2 elk\nEnd\n")
    flags = ["--input=in", "--class_names=names", "--data_dir=d", "--split=100"]
    [as_lines] = each_reading("ambiguous_class_names", *flags)
    assert labels_of(as_lines) == {"1/a.jpg": "2 elk", "2/b.jpg": "End"}


def test_a_dry_run_shows_what_is_taken_and_writes_nothing(capsys):
    make("in", *(f"{i}.jpg" for i in range(11)))
    rows = [f"{i}.jpg,{'xy'[i % 2]},p{i // 2},-" for i in range(10)]
    Path("t.csv").write_text("\n".join(["file,label,group,note", *rows]))
    assert cli.main(["convert", "--input=in", "--labels=t.csv", "--data_dir=d", "--dry_run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Would convert 10 images of 2 classes" and not Path("d").exists()
    assert {
        "Labels: column label of t.csv",
        "Groups: column group of t.csv",
        "Not used: column note of t.csv",
        "  9.jpg: y (group p4)",
        "  10.jpg: not in the label file",
    } <= set(lines)


@pytest.mark.parametrize("name", ["it's $HOME `x`; é", "two\nlines\x1b[0m"])
def test_a_shell_reads_the_offered_command_back(name):
    make(name, *(f"{kind}_{i}.jpg" for kind in ("cat", "dog") for i in range(3)))
    [line] = offered(tputrain("convert", input=name, data_dir="d", seed=3))
    script = f"tputrain() {{ printf '%s\\0' \"$@\"; }}; {line}"
    words = subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout
    expected = ["convert", f"--input={name}", "--data_dir=d", "--class_from=name", "--seed=3", ""]
    assert words.split("\0") == expected and line.isprintable()


def test_only_a_drawn_split_points_to_audit(capsys):
    class_folders("drawn", a=5, b=5)
    make("own", "train/a/1.jpg", "train/b/1.jpg", "test/a/2.jpg")
    for name, count in (("drawn", 1), ("own", 0)):
        assert cli.main(["convert", f"--input={name}", f"--data_dir={name}-data"]) == 0
        assert capsys.readouterr().out.count(f"`tputrain audit --data_dir={Path.cwd()}") == count


def test_few_groups_still_fill_the_validation_split():
    make("in", *(f"{kind}/{group}-{i}.jpg" for kind in "abc" for group in "pq" for i in range(3)))
    tputrain("convert", input="in", data_dir="d", group_from=r"(.*)-")
    sides = collections.defaultdict(set)
    for file, record in records("d").items():
        sides[record.split].add(file[:3])
    assert len(sides["validation"]) == 1 and len(sides["train"] - sides["validation"]) == 5


def test_an_empty_split_is_traced_to_its_cause():
    make("in", *(f"{i}.jpg" for i in range(8)))
    Path("t.csv").write_text("\n".join(f"{i}.jpg,a photo of no. {i}" for i in range(8)))
    outcome = tputrain("convert", input="in", labels="t.csv", data_dir="d")
    assert outcome.refusal == "one_image_per_class"


def test_rows_without_labels_are_kept_on_request():
    make("in", "1.jpg", "2.jpg", "3.jpg", "4.jpg")
    Path("t.csv").write_text("file,label\n1.jpg,x\n2.jpg,y\n3.jpg,")
    for choice, without in (("skip", []), ("keep", ["3.jpg"]), ("keep_all", ["3.jpg", "4.jpg"])):
        found = labels(input="in", labels="t.csv", unlabelled=choice)
        assert found == {"1.jpg": ["x"], "2.jpg": ["y"]} | dict.fromkeys(without, [])


def test_a_doubt_that_an_earlier_correction_settles_adds_no_flag():
    make("in", *(f"{i}.jpg" for i in range(10)))
    Path("in/t.csv").write_text("\n".join(f"{i}.jpg,{2 + i % 2}" for i in range(10)))
    Path("in/classes.json").write_text(json.dumps({1: "x", 2: "y", 3: "z"}))
    _, [command] = follow("--input=in", "--labels=in/t.csv", "--data_dir=d")
    assert "--first_id" not in command and records("d")["0.jpg"].classes == ["y"]


def test_doubts_come_one_at_a_time_and_the_last_command_settles_them_all():
    make("in", *(f"{i}.jpg" for i in range(20)))
    rows = [f"{i}.jpg,{1 + i % 2},s{i // 2}" for i in range(20)]
    Path("t.csv").write_text("\n".join(["file,label,site_id", *rows]))
    (*refused, done), _ = follow("--input=in", "--labels=t.csv", "--data_dir=d")
    assert [outcome.refusal for outcome in refused] == ["unused_groups", "ambiguous_first_id"]
    assert done.json["classes"] == ["1", "2"] and done.warnings == []
    assert not crossing(records("d"), lambda name: int(name[:-4]) // 2)
