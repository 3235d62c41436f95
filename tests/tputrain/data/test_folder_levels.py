"""Classes that are not simply the first level of folders."""

import itertools
import shutil

import pytest

from tests.tputrain.data.converting import crossing, labels_of, make, records, splits_of
from tests.tputrain.data.following import each_reading, follow

pytestmark = pytest.mark.usefixtures("here")


def tree(*levels, count=3):
    names = [
        f"{'/'.join(path)}/{i}.jpg" for path in itertools.product(*levels) for i in range(count)
    ]
    make("in", *names)
    return names


def by_levels(names, *levels):
    return {name: "/".join(name.split("/")[level] for level in levels) for name in names}


def readings(source="in"):
    return each_reading("ambiguous_class_level", f"--input={source}", "--data_dir=d")


def test_a_class_of_two_levels_in_an_archive():
    names = tree(["scripts"], ["Greek", "Latin"], ["letter_1", "letter_2"], count=5)
    found = readings(shutil.make_archive("set", "gztar", "in"))
    assert list(map(labels_of, found)) == [by_levels(names, 1, 2), by_levels(names, 1)]


def test_a_class_of_two_levels_below_the_splits():
    names = tree(["train", "val"], ["apple", "pear"], ["healthy", "rust"])
    outcomes, _ = follow("--input=in", "--data_dir=d", "--class_from=1/2")
    assert len(outcomes) == 1 and labels_of(records("d")) == by_levels(names, 1, 2)
    assert splits_of(records("d")) == {x: "train" if x[0] == "t" else "validation" for x in names}


def test_levels_that_may_be_anything_offer_every_reading():
    names = tree(["Ann", "Bo", "Cy", "Di", "Ed"], ["fist", "palm"])
    grouped, alone, joined, top = readings()
    assert labels_of(grouped) == labels_of(alone) == by_levels(names, 1)
    assert not crossing(grouped, lambda name: name.split("/")[0])
    assert labels_of(joined) == by_levels(names, 0, 1) and labels_of(top) == by_levels(names, 0)


@pytest.mark.parametrize(
    "subject",
    [
        "Subject {}",
        "S{}",
        pytest.param("patient_{:03}", marks=pytest.mark.slow),
        pytest.param("{}", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "classes", [["awake", "drowsy"], pytest.param(["0", "1"], marks=pytest.mark.slow), ["c0", "c1"]]
)
def test_a_subject_above_the_class(subject, classes):
    names = tree(["study"], [subject.format(number) for number in range(1, 6)], classes)
    likeliest = readings()[0]
    assert labels_of(likeliest) == by_levels(names, 2)
    assert not crossing(likeliest, lambda name: name.split("/")[1])
    assert list(splits_of(likeliest).values()).count("validation") == 6


@pytest.mark.parametrize("flags", [[], [r"--group_from=(patient_\d)"]])
def test_images_outside_the_subjects_folders(flags):
    names = tree(["cat", "dog"], [f"patient_{number}" for number in range(1, 6)])
    make("in", "cat/loose.jpg")
    skipped, kept = each_reading("missing_groups", "--input=in", "--data_dir=d", *flags)
    assert set(skipped) == set(names) and set(kept) == {*names, "cat/loose.jpg"}
    assert not crossing(kept, lambda name: name.split("/")[1])


def test_a_subject_and_a_session_above_the_class():
    names = tree(
        [f"subject{x}" for x in range(5)], ["session1", "session2"], ["sit", "walk"], count=2
    )
    likeliest = readings()[0]
    assert labels_of(likeliest) == by_levels(names, 2)
    assert not crossing(likeliest, lambda name: name.split("/")[0])


def test_a_subject_below_the_class_is_kept_together_unasked():
    names = tree(["benign", "malignant"], [f"case {x}" for x in range(5)])
    outcomes, _ = follow("--input=in", "--data_dir=d")
    assert len(outcomes) == 1 and labels_of(records("d")) == by_levels(names, 0)
    assert not crossing(records("d"), lambda name: name.split("/")[1])
