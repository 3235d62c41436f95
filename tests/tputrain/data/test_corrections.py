"""tputrain-corrections.csv: what a person decided is applied unasked, and is never forgotten."""

import shutil
from pathlib import Path

import pytest

from tests.conftest import tputrain
from tests.tputrain.data.converting import (
    class_folders,
    contents,
    image_table,
    labels_of,
    make,
    records,
    splits_of,
)
from tests.tputrain.data.following import each_reading
from tests.tputrain.data.test_near_duplicates import exposure
from tputrain.data.convert import target, write

pytestmark = pytest.mark.usefixtures("here")
FILE = Path("in/tputrain-corrections.csv")
AGAIN = pytest.mark.parametrize("again", ["--extend", "--overwrite"])


def convert(*words, **flags):
    return tputrain("convert", *words, **{"input": "in", "data_dir": "d", **flags})


def decide(*rows, header="file,label,exclude,was,pixel_digest"):
    FILE.write_text("\n".join([header, *rows]))


@pytest.fixture
def before(here):
    """The records of three converted classes."""
    class_folders("in", a=5, b=5, c=5)
    convert(num_shards=4)
    return records("d")


def corrected(before):
    """The labels once a/0.jpg is a `b`, and a/1.jpg is left out."""
    return {k: x for k, x in labels_of(before).items() if k != "a/1.jpg"} | {"a/0.jpg": "b"}


def test_only_a_filled_label_or_exclude_is_a_decision(before):
    rows = ["a/0.jpg,a,c,b,", "a/1.jpg,a,c,,TRUE", "a/2.jpg,a,c,,", "a/3.jpg,a,c,,false"]
    decide(*rows, header="file,was,suggested,label,exclude")
    outcome = convert(data_dir="new")
    assert labels_of(records("new")) == corrected(before) and FILE.name in outcome.err
    table = image_table("new")
    assert [table[f"a/{i}.jpg"]["decision"] for i in range(4)] == ["label", "exclude", None, None]
    assert table["a/0.jpg"]["was"] == ["a"]


def test_an_extension_corrects_and_leaves_the_old_shards_as_they_were(before):
    files = contents("d")
    shards = {name: row["shard"] for name, row in image_table("d").items()}
    decide("a/0.jpg,b", "a/1.jpg,,true")
    assert convert("--extend", "--dry_run").json["relabelled"] == 1 and contents("d") == files
    done = convert("--extend").json
    assert (done["added"], done["relabelled"], done["removed"]) == ({}, 1, 1)
    after = records("d")
    assert labels_of(after) == corrected(before)
    assert all((x.split, x.image) == (before[k].split, before[k].image) for k, x in after.items())
    assert all(Path("d", name).read_bytes() == files[name] for name in shards.values())
    touched = {shards["a/0.jpg"], shards["a/1.jpg"]}
    in_use = {row["shard"] for row in image_table("d").values()}
    assert in_use & files.keys() == set(shards.values()) - touched
    assert convert("--extend").json["already_done"]


@AGAIN
def test_decisions_outlast_their_rows(before, again):
    decide("a/0.jpg,b", "a/1.jpg,,true")
    assert convert(again).json
    FILE.unlink()
    Path("in/a/1.jpg").rename("in/a/renamed.jpg")
    for number, flag in enumerate(["--extend", "--overwrite", "--extend"]):
        make("in", f"c/new{number}.jpg")
        assert convert(flag).json
        assert {k: x for k, x in labels_of(records("d")).items() if "new" not in k} == corrected(
            before
        )
    assert convert("--overwrite", "--resplit").json
    assert {k: x for k, x in labels_of(records("d")).items() if "new" not in k} == corrected(before)


@AGAIN
def test_an_image_that_is_brought_back_returns_to_its_split(before, again):
    held_out = [name for name, record in before.items() if record.split == "validation"]
    names = [held_out[0], *[name for name in before if name not in held_out][:3]]
    decide(*(f"{name},,true" for name in names))
    convert(again)
    assert records("d").keys() == before.keys() - names
    decide(*(f"{name},,false" for name in names))
    convert(again, seed=7)
    assert records("d") == before


def test_an_extension_corrects_images_that_its_input_lacks(before):
    Path("c.csv").write_text("file,label,exclude\na/0.jpg,b,\na/1.jpg,,yes")
    assert convert("--extend", input=make("more", "c/new.jpg"), corrections="c.csv").json
    assert labels_of(records("d")) == corrected(before) | {"c/new.jpg": "c"}


def test_a_correction_is_taken_back_with_the_manifest(before):
    decide("a/0.jpg,b", "a/1.jpg,,true")
    convert("--extend")
    shutil.copy("d/manifest-before-part2.json", "d/manifest.json")
    assert records("d") == before
    decide("b/0.jpg,c")
    convert("--extend")
    assert labels_of(records("d")) == labels_of(before) | {"b/0.jpg": "c"}


@pytest.mark.parametrize(
    "owner, step", [(write, "_with_table"), (target.ShardFolder, "write_json")], ids=[0, 1]
)
def test_an_interrupted_correction_changes_nothing(before, monkeypatch, owner, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    shutil.copytree("d", "clean")
    decide("a/0.jpg,b", "a/1.jpg,,true")
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, interrupt)
        assert convert("--extend").code == 75
    assert records("d") == before
    assert convert("--extend").json and convert("--extend", data_dir="clean").json
    assert contents("d") == contents("clean")


@pytest.mark.parametrize(
    "folder, words", [("new", []), ("d", ["--extend"]), ("d", ["--overwrite"])]
)
def test_a_moved_file_is_found_by_its_pixels(before, folder, words):
    digests = {name: row["pixel_digest"] for name, row in image_table("d").items()}
    decide(f"a/0.jpg,b,,a,{digests['a/0.jpg']}", f"a/1.jpg,,true,a,{digests['a/1.jpg']}")
    Path("in/a/0.jpg").rename("in/a/first.jpg")
    Path("in/a/1.jpg").rename("in/c/second.jpg")
    assert convert(*words, data_dir=folder).json
    expected = {before[name].image: [label] for name, label in corrected(before).items()}
    assert {record.image: record.classes for record in records(folder).values()} == expected


def test_a_row_is_not_applied_to_another_image_of_that_name(before):
    decide(f"a/0.jpg,b,,a,{image_table('d')['a/0.jpg']['pixel_digest']}")
    Path("in/a/4.jpg").replace("in/a/0.jpg")
    assert convert(data_dir="new").refusal == "conflicting_decision"


@AGAIN
@pytest.mark.parametrize("keeps_row", [False, True])
def test_an_image_in_a_third_class_s_folder_is_refused(before, again, keeps_row):
    decide(f"a/0.jpg,b,,a,{image_table('d')['a/0.jpg']['pixel_digest']}")
    convert(again)
    files = contents("d")
    if not keeps_row:
        FILE.unlink()
    Path("in/a/0.jpg").rename("in/c/moved.jpg")
    outcome = convert(again)
    assert outcome.refusal == "conflicting_decision" and contents("d") == files
    assert "'b'" in outcome.error and "'c'" in outcome.error

    Path("in/c/moved.jpg").rename("in/b/moved.jpg")  # Where the decision puts it, all is well.
    assert convert(again).json
    Path("in/b/moved.jpg").rename("in/c/moved.jpg")
    decide("c/moved.jpg,a,,c")  # As the refusal advises.
    assert convert(again).json
    [record] = [x for x in records("d").values() if x.image == before["a/0.jpg"].image]
    assert record == before["a/0.jpg"]


@AGAIN
def test_in_a_flat_folder_it_is_the_label_file(again):
    make("in", *(f"{i}.jpg" for i in range(16)))
    expected = {f"{i}.jpg": ["cat", "dog"][i % 2] for i in range(10)}
    decide(*map(",".join, expected.items()), "10.jpg,,true", "11.jpg,,")
    skipped = {entry["path"] for entry in convert().json["skipped"]}
    assert labels_of(records("d")) == expected and skipped == {f"{i}.jpg" for i in range(10, 16)}

    splits = splits_of(records("d"))
    expected |= {"0.jpg": "dog", "12.jpg": "ant", "13.jpg": "cat"}
    decide(*map(",".join, expected.items()))
    assert convert(again).json
    assert labels_of(records("d")) == expected and splits_of(records("d")).items() > splits.items()


def test_a_flat_folder_with_several_labels_or_none():
    make("in", "1.jpg", "2.jpg", "3.jpg")
    decide("1.jpg,cat|dog", "2.jpg,[]", "3.jpg,dog")
    convert(split=100)
    assert labels_of(records("d")) == {"1.jpg": "cat|dog", "2.jpg": "", "3.jpg": "dog"}


def test_a_flat_folder_that_has_a_label_file_too():
    make("in", "1.jpg", "2.jpg", "3.jpg")
    Path("in/labels.csv").write_text("file,label\n1.jpg,cat\n2.jpg,cat\n3.jpg,dog")
    decide("1.jpg,dog", "2.jpg,cat")
    both, alone = each_reading("unused_label_file", "--input=in", "--data_dir=d", "--split=100")
    assert labels_of(both) == {"1.jpg": "dog", "2.jpg": "cat", "3.jpg": "dog"}
    assert labels_of(alone) == {"1.jpg": "dog", "2.jpg": "cat"}


def test_it_is_found_inside_an_archive(before):
    decide("a/0.jpg,b", "a/1.jpg,,true")
    convert(input=shutil.make_archive("set", "zip", ".", "in"), data_dir="new")
    assert labels_of(records("new")) == {f"in/{k}": x for k, x in corrected(before).items()}


def test_an_extension_with_corrections_needs_no_input(before):
    Path("fix.csv").write_text("file,label,exclude\na/0.jpg,b,\na/1.jpg,,true")
    shutil.rmtree("in")
    done = tputrain("convert", "--extend", data_dir="d", corrections="fix.csv").json
    assert (done["added"], done["relabelled"], done["removed"]) == ({}, 1, 1)
    assert labels_of(records("d")) == corrected(before)


def test_two_files_that_disagree_are_refused(before):
    decide("a/0.jpg,b")
    Path("fix.csv").write_text("file,label\na/0.jpg,c")
    assert convert("--extend", corrections="fix.csv").refusal == "conflicting_rows"
    assert records("d") == before


def test_an_extension_is_offered_only_where_it_would_do_what_was_asked(before):
    assert "--extend" not in convert(num_shards=2).error
    decide("a/0.jpg,b")
    assert "--extend" in convert(num_shards=4).error


@AGAIN
def test_a_settled_conflict_stays_settled_without_its_row(before, again):
    decide("a/0.jpg,b")
    convert(again)
    Path("in/a/0.jpg").rename("in/c/moved.jpg")
    decide("c/moved.jpg,b,,c")
    assert convert(again).json
    FILE.unlink()
    assert convert(again).json
    [record] = [x for x in records("d").values() if x.image == before["a/0.jpg"].image]
    assert labels_of({"moved": record}) == {"moved": "b"}


def test_a_flat_folder_whose_decided_class_has_no_row_left():
    make("in", *(f"{i}.jpg" for i in range(5)))
    rows = ["0.jpg,cat", "1.jpg,cat", "2.jpg,dog", "3.jpg,dog"]
    decide(*rows, "4.jpg,ant")
    convert()
    decide(*rows)
    assert convert("--overwrite").refusal == "conflicting_decision"
    decide(*rows, "4.jpg,,true")  # As the refusal advises.
    assert convert("--overwrite").json["classes"] == ["cat", "dog"]


def answer(count, held_out=0, folder="", header="file,label,split"):
    """Labels the first `count` of 130 images. The first `held_out` of those are for validation."""
    names = [f"{folder.format(i % 3)}{i}.jpg" for i in range(130)]
    make("in", *names)
    splits = {name: "validation" if i < held_out else "train" for i, name in enumerate(names)}
    rows = [f"{name},{['cat', 'dog'][i % 2]},{splits[name]}" for i, name in enumerate(names)]
    decide(*rows[:count], header=header)
    return dict(list(splits.items())[:count])


@pytest.mark.parametrize("folder", ["", "album {}/"])
def test_answers_go_to_the_splits_that_they_name(folder):
    expected = answer(60, held_out=20, folder=folder, header="file,label,split,ignore_folders")
    if folder:
        FILE.write_text(FILE.read_text() + ",true")
    assert convert().json["classes"] == ["cat", "dog"]
    assert splits_of(records("d")) == expected


@AGAIN
def test_too_few_held_out_answers_are_neither_scored_nor_trained_on(again):
    answer(19 + 10, held_out=19)
    assert convert("--dry_run").json["splits"] == {"train": 10}
    assert convert().json["splits"] == {"train": 10}
    assert set(records("d")) == {f"{i}.jpg" for i in range(19, 29)}

    FILE.write_text(FILE.read_text() + "\n100.jpg,cat,validation\n101.jpg,dog,")
    assert convert(again).json["splits"] == {"train": 11, "validation": 20}


def test_answers_without_splits_are_drawn_once_they_are_enough_to_score():
    answer(10, header="file,label,note")
    assert convert().json["splits"] == {"train": 10}
    assert convert(data_dir="asked", split="80/20").json["splits"] == {"train": 8, "validation": 2}
    answer(120, header="file,label,note")
    assert convert("--overwrite").json["splits"] == {"train": 96, "validation": 24}


def test_only_resplit_overrides_the_answers_splits():
    answer(60, held_out=20)
    kept, pooled = each_reading("input_has_splits", "--input=in", "--data_dir=d", "--split=100")
    assert list(splits_of(kept).values()).count("validation") == 20
    assert set(splits_of(pooled).values()) == {"train"} and len(pooled) == 60


def test_beside_class_folders_a_split_is_kept_and_the_rest_are_drawn(before):
    drawn = [name for name, split in splits_of(before).items() if split == "validation"]
    make("in", "loose.jpg")
    rows = [f"{name},,train" for name in drawn]
    decide(*rows, "loose.jpg,new,validation", header="file,label,split")

    assert convert(data_dir="new").json["classes"] == ["a", "b", "c", "new"]
    splits = splits_of(records("new"))
    assert {splits[name] for name in drawn} == {"train"} and splits["loose.jpg"] == "validation"
    assert list(splits.values()).count("validation") == len(drawn) + 1
    # The first folder's validation images have been scored on, and stay where they are.
    assert "splits_kept" in convert("--overwrite").warnings
    assert splits_of(records("d")).items() > splits_of(before).items()


@pytest.mark.parametrize(
    "rows, code",
    [
        (["a/0.jpg,a,later"], "bad_cell"),
        (["a/0.jpg,a,train", "a/0.jpg,,validation"], "conflicting_rows"),
        (["a/0.jpg,cats,", "b/0.jpg,dogs,"], "unknown_class"),
    ],
)
def test_mistakes_beside_the_split_column(before, rows, code):
    decide(*rows, header="file,label,split")
    assert convert(data_dir="new").refusal == code


@pytest.mark.parametrize("held_out, split", [(20, "validation"), (10, None)])
def test_a_near_duplicate_of_a_held_out_answer_is_grouped_with_it(held_out, split):
    answer(60, held_out)
    exposure(0, 0).save("in/0.jpg")
    exposure(0, 1).save("in/again.jpg")
    FILE.write_text(FILE.read_text() + "\nagain.jpg,cat,")
    assert convert().json
    stored = image_table("d")
    assert stored["again.jpg"]["split"] == stored["0.jpg"]["split"] == split
    assert stored["again.jpg"]["group"] == stored["0.jpg"]["group"] is not None


@pytest.mark.parametrize("is_second", [False, True])
def test_answers_whose_splits_divide_a_group_are_refused(is_second):
    answer(60, held_out=20)
    Path("groups.csv").write_text("file,group\n100.jpg,ada\n59.jpg,ada")
    if is_second:
        assert convert(groups="groups.csv").json
    FILE.write_text(FILE.read_text() + "\n100.jpg,cat,validation")
    assert convert("--overwrite", groups="groups.csv").refusal == "groups_cross_splits"
    assert convert("--overwrite", "--resplit", groups="groups.csv").json
    stored = image_table("d")
    assert stored["100.jpg"]["split"] == stored["59.jpg"]["split"]


def test_a_later_answer_for_validation_does_not_follow_its_look_alike_into_training():
    answer(60, held_out=20)
    exposure(0, 0).save("in/59.jpg")
    exposure(0, 1).save("in/100.jpg")
    assert convert().json
    FILE.write_text(FILE.read_text() + "\n100.jpg,cat,validation")
    assert convert("--overwrite").json
    assert image_table("d")["100.jpg"]["split"] == "validation"
