"""What `label` asks, what it stores, and how `convert` reads that. No backbone runs."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from tests.conftest import raises, tputrain
from tests.tputrain.data.converting import contents, image_table, make
from tests.tputrain.data.label.labelling import (
    CLASSES,
    FILE,
    Tab,
    embed,
    labels,
    open_session,
    rows,
    tab_of,
    truth,
    unlabelled,
)
from tputrain.data.label import classifier, embedding, selection
from tputrain.data.label.tabs import Tabs
from training.evaluation import intervals
from training.probe.linear import Classifier

pytestmark = pytest.mark.usefixtures("here")


def converted():
    """The split and the labels of each image that `convert` takes."""
    assert tputrain("convert", input="in", data_dir="data").json
    return {k: (x["split"], x["labels"]) for k, x in image_table("data").items() if x["split"]}


def files_of(cards, kind):
    return {card["images"][0]["file"] for card in cards if card["kind"] == kind}


def test_the_first_questions_are_typical_of_each_cluster_even_a_small_one():
    rng = np.random.default_rng(0)
    clusters = rng.permutation(np.repeat(range(4), [300, 200, 80, 20]))
    values = np.eye(8)[clusters] + rng.normal(0, 0.05, (600, 8))
    chosen = selection.choose(values, np.arange(600), np.arange(0), None, 4)
    assert clusters[chosen].tolist() == [0, 1, 2, 3]
    distances = np.linalg.norm(values - np.eye(8)[clusters], axis=1)
    assert distances[chosen[-1]] < np.quantile(distances[clusters == 3], 0.2)


def test_later_questions_are_hard_and_unlike_each_other_and_the_answered():
    clusters = np.repeat(range(4), 100)
    values = np.eye(8)[clusters] + np.random.default_rng(0).normal(0, 0.02, (400, 8))
    margins = np.where(clusters == 0, 0.99, np.linspace(0, 0.1, 400)[np.arange(400) % 100])
    chosen = selection.choose(values, np.arange(1, 399), np.array([399]), margins[1:399], 2)
    assert sorted(clusters[chosen]) == [1, 2]


def test_the_classifier_is_logistic_regression():
    rng = np.random.default_rng(0)
    classes = np.arange(60) % 3
    values = (3 * np.eye(6)[classes] + rng.normal(5, 2, (60, 6))).astype(np.float32)
    ours = classifier.OnlineClassifier(multi_label=False)
    for count in (40, 60):  # The second fit starts from the first.
        ours.fit(CLASSES, values[:count], np.eye(3, dtype=bool)[classes[:count]], values)
    scaled = values / np.sqrt(values.var(axis=0).mean())
    expected = LogisticRegression(C=0.1, tol=1e-8).fit(scaled, classes).predict_proba(scaled)
    np.testing.assert_allclose(ours.probabilities(values), expected, atol=0.01)


def test_starting_rows_give_guesses_before_any_answer_and_answers_correct_them():
    def with_two_swapped(names):
        return Classifier(2 * np.eye(16, 3, dtype=np.float32)[:, [0, 2, 1]], np.zeros(3))

    unlabelled(60)
    session = open_session()
    session.start_from(with_two_swapped)
    bee = session.photos.files.index("bee-1.jpg")
    assert session.guess(bee) == ("cow",)
    tab_of(session).answer(20)
    assert session.guess(bee) == ("bee",)


def test_a_class_named_by_a_number_is_not_every_images_guess():
    class TextTower:
        def classifier(self, names):
            """As SigLIP's, its logits are below 0 even for the right name."""
            return 5 * np.eye(16, 3, dtype=np.float32), np.full(3, -13, np.float32)

    unlabelled(9)
    session = open_session(["ant", "bee", "7"])
    session.start_from(functools.partial(embedding.rows_of_names, TextTower()))
    for file in ("ant-0.jpg", "bee-1.jpg"):
        assert list(session.guess(session.photos.files.index(file))) == truth(file)
    assert not embedding.rows_of_names(TextTower(), ["ant", "bee", "7"]).kernel[:, 2].any()


def test_next_lists_every_open_image_once():
    unlabelled(150)
    FILE.write_text("file,label,exclude\nant-0.jpg,ant,\nbee-1.jpg,bee,\ncow-2.jpg,,true")
    session = open_session()
    files = [session.photos.files[image] for image in session.next_images(1000)]
    assert sorted(files) == sorted(f"{CLASSES[i % 3]}-{i}.jpg" for i in range(3, 150))
    assert truth(files[0]) == ["cow"]  # No answer is near that class.


def test_next_lists_no_copy_of_a_scored_image():
    unlabelled(6)
    shutil.copy("in/ant-0.jpg", "in/ant-copy.jpg")
    FILE.write_text("file,label,split\nant-0.jpg,ant,validation\nbee-1.jpg,bee,train")
    session = open_session()
    files = {session.photos.files[image] for image in session.next_images(10)}
    assert files == {"cow-2.jpg", "ant-3.jpg", "bee-4.jpg", "cow-5.jpg"}


def test_only_random_questions_are_scored_and_train_holds_them_out():
    unlabelled(200)
    images_before = contents("in")
    session = open_session(noise=0.6)
    tab = tab_of(session)
    cards = tab.answer(80)
    assert tab.view["can_score"]
    assert tab.view["score"]["accuracy"] is None and not files_of(cards[:30], "random")
    cards += tab.answer(20)

    at_random, chosen = files_of(cards, "random"), files_of(cards, "question")
    assert 20 <= len(at_random) <= 24
    assert all(card["guess"] is None for card in cards if card["kind"] == "random")
    expected = {
        x: ("validation" if x in at_random else "train", truth(x)) for x in at_random | chosen
    }
    assert converted() == expected
    assert contents("in").items() > images_before.items()

    images = [session.photos.files.index(file) for file in sorted(at_random)]
    is_right = [list(session.guess(x)) == truth(session.photos.files[x]) for x in images]
    score = tab.view["score"]
    assert 0.5 < score["accuracy"] == np.mean(is_right) < 1
    assert score["interval"] == pytest.approx(intervals.wilson(np.mean(is_right), len(images)))
    assert open_session(noise=0.6).score().num_images == len(images)


@pytest.mark.slow
def test_the_random_questions_do_not_depend_on_the_model_and_do_not_teach_it():
    unlabelled(200)
    at_random = files_of(tab_of(open_session()).answer(60), "random")
    FILE.unlink()
    assert files_of(tab_of(open_session(noise=2)).answer(60), "random") == at_random

    session = open_session()
    guesses = [session.guess(image) for image in range(200)]
    session.answer(dict.fromkeys(session.random_questions(200, passed=()), ("ant",)))
    assert [session.guess(image) for image in range(200)] == guesses


def test_copies_of_an_image_are_never_in_both_splits():
    unlabelled(120)
    for path in list(Path("in").iterdir()):
        shutil.copy(path, path.with_stem(f"{path.stem}-copy"))
    photos = open_session().photos
    splits = dict(zip(photos.files, photos.splits, strict=True))
    assert set(splits.values()) == {"train", "validation"}
    assert all(split == splits[file.replace("-copy", "")] for file, split in splits.items())


def test_a_folder_too_small_to_score_is_all_for_training():
    unlabelled(30)
    tab = tab_of(open_session())
    assert not tab.view["can_score"]
    tab.answer(30)
    assert not tab.view["cards"]
    assert [split for split, _ in converted().values()] == ["train"] * 30


def test_questions_begin_while_images_are_being_embedded():
    unlabelled(200)
    session = open_session(embeds=False)
    tab = tab_of(session)
    assert not tab.view["cards"]
    embed(session, np.arange(80))
    tab.send("look")
    assert files_of(tab.answer(10), "question") <= set(session.photos.files[:80])


def test_a_grid_stores_only_what_is_confirmed_and_asks_about_the_rest():
    unlabelled(90)
    tab = tab_of(open_session())
    tab.answer(21)
    tab.send("mode", mode="grid")
    unticked, *ticked = [image["file"] for image in tab.card["images"]]
    guess = tab.card["guess"]
    assert len(ticked) == 11 and len(labels()) == 21
    assert all(truth(file) == list(guess) for file in ticked)
    tab.send("answer", labels=dict.fromkeys(ticked, list(guess)), skip=[unticked])
    assert len(labels()) == 32 and unticked not in rows() and tab.card["guess"] != guess
    tab.send("mode", mode="label")
    assert tab.file == unticked


def test_after_grids_the_random_questions_catch_up_until_there_is_a_score():
    unlabelled(200)
    tab = tab_of(open_session())
    tab.answer(6)
    tab.send("mode", mode="grid")
    for _ in range(8):
        files = [image["file"] for image in tab.card["images"]]
        assert len(files) >= 8  # Even from two answers for each class.
        tab.send("answer", labels={file: truth(file) for file in files})
    tab.send("mode", mode="label")
    kinds = [card["kind"] for card in tab.answer(23)]
    assert kinds == ["random"] * 20 + ["question", "question", "random"]
    assert tab.view["score"]["accuracy"] == 1


def test_tabs_get_different_images_and_each_undoes_its_own():
    unlabelled(60)
    handle = Tabs(open_session(), str(FILE), []).handle
    first, second = Tab(handle), Tab(handle, "second")
    answered = [tab.answer()[0]["images"][0]["file"] for tab in [first, second] * 3]
    assert len(labels()) == 6
    first.send("undo")
    assert first.file == answered[4] and set(labels()) == set(answered) - {answered[4]}

    # An undo does not take back what another tab has said since.
    second.send("answer", labels={answered[2]: ["other"]})
    first.send("undo")
    assert labels()[answered[2]] == "other"


def test_other_rows_and_columns_survive_answers_and_undoing():
    unlabelled(12)
    FILE.write_bytes("File;Label;Note\r\nant-0.jpg;ant;café\r\nbee-1.jpg;;ask\r\n".encode("cp1252"))
    tab, other_process = tab_of(open_session()), tab_of(open_session())
    tab.send("answer", labels={"bee-1.jpg": ["=bee"]}, exclude=["cow-2.jpg"])
    other_process.send("answer", labels={"ant-3.jpg": ["ant"]})
    assert {file: row["Note"] for file, row in rows().items() if row["Note"]} == {
        "ant-0.jpg": "café",
        "bee-1.jpg": "ask",
    }
    assert converted() == {
        "ant-0.jpg": ("train", ["ant"]),
        "ant-3.jpg": ("train", ["ant"]),
        "bee-1.jpg": ("train", ["=bee"]),
    }
    tab.send("undo")
    assert labels() == {"ant-0.jpg": "ant", "ant-3.jpg": "ant"}
    assert rows()["bee-1.jpg"]["Note"] == "ask" and "cow-2.jpg" not in rows()


def test_an_answer_that_cannot_be_written_is_not_taken(monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    unlabelled(12)
    tab = tab_of(open_session())
    tab.answer()
    before, file = contents("in"), tab.file
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError):
        tab.answer()
    tab.send("look")
    assert (contents("in"), tab.file, tab.view["num_labelled"]) == (before, file, 1)


def test_a_moved_image_keeps_its_answer_and_its_one_row():
    unlabelled(12)
    tab_of(open_session()).send("answer", labels={"ant-0.jpg": ["ant"], "bee-1.jpg": ["bee"]})
    Path("in/ant-0.jpg").rename("in/moved.jpg")
    session = open_session()
    assert session.labels[session.photos.files.index("moved.jpg")] == ("ant",)
    tab_of(session).send("answer", labels={"moved.jpg": ["cow"]})
    assert labels() == {"moved.jpg": "cow", "bee-1.jpg": "bee"}


def test_several_labels_or_none():
    kinds = ["ant", "bee", "ant+bee", "none"]
    make("in", *(f"{kinds[number % 4]}-{number}.jpg" for number in range(60)))
    tab = tab_of(open_session(CLASSES[:2], multi_label=True))
    for _ in range(16):
        tab.send("answer", labels={tab.file: [x for x in truth(tab.file) if x != "none"]})
    assert set(labels().values()) == {"ant", "bee", "ant|bee", "[]"}

    session = open_session(classes=[])  # The answers show that there may be several.
    for image, file in enumerate(session.photos.files):
        assert list(session.guess(image) or ["none"]) == truth(file)
    assert {tuple(names) for _, names in converted().values()} == {
        ("ant",),
        ("bee",),
        ("ant", "bee"),
        (),
    }


def test_albums_are_not_classes_if_other_classes_are_named():
    make("in", *(f"{2020 + i % 2}/{CLASSES[i % 3]}-{i}.jpg" for i in range(12)), "ant-top.jpg")
    tab = tab_of(open_session())
    tab.send("answer", labels={"ant-top.jpg": ["ant"], "2021/bee-1.jpg": ["bee"]})
    assert converted() == {"ant-top.jpg": ("train", ["ant"]), "2021/bee-1.jpg": ("train", ["bee"])}
    assert open_session(classes=[]).counts() == {"ant": 1, "bee": 1}


def test_beside_class_folders_images_are_answered_and_classes_added():
    make(
        "in", *(f"{name}/{name}-{i}.jpg" for name in ("ant", "bee") for i in range(5)), "cow-0.jpg"
    )
    tab = tab_of(open_session(classes=[]))
    answers = {"cow-0.jpg": ["cow"], "ant/ant-0.jpg": ["BEE"], "ant/ant-1.jpg": ["fly"]}
    tab.send("answer", labels=answers)
    stored = converted()
    assert [stored[file][1] for file in answers] == [["cow"], ["bee"], ["fly"]]
    assert len(stored) == 11
    assert (rows()["ant/ant-0.jpg"]["was"], rows()["ant/ant-0.jpg"]["split"]) == ("ant", "")


@pytest.mark.parametrize(
    "names, classes, code",
    [
        (["ant/1.jpg", "bee/1.jpg", "todo/1.jpg"], ["ant", "bee"], "unknown_class"),
        (["ant/1.jpg", "bee/1.jpg"], ["cow"], "unknown_class"),
        (["1.jpg"], ["a|b"], "bad_class_name"),
        (["1.jpg"], ["[]"], "bad_class_name"),
    ],
)
def test_classes_that_do_not_fit(names, classes, code):
    make("in", *names)
    with raises(code):
        open_session(classes)


def test_names_that_differ_only_in_case_are_one_class_or_refused():
    unlabelled(3)
    FILE.write_text("file,label\nant-0.jpg,ant")
    assert open_session(["Bee", "ANT", "bee"]).class_names == ["Bee", "ant"]
    FILE.write_text("file,label\nant-0.jpg,ant\nbee-1.jpg,ANT")
    with raises("similar_class_names"):
        open_session()


def test_a_label_file_that_would_be_ignored_is_refused():
    unlabelled(3)
    Path("in/labels.csv").write_text("file,label\nant-0.jpg,a\nbee-1.jpg,b\ncow-2.jpg,b")
    with raises("unused_label_file"):
        open_session()
    named = {"input": "in", "data_dir": "data", "corrections": "in/labels.csv"}
    assert tputrain("convert", **named).json["splits"] == {"train": 3}
