"""Whatever a user does, in whatever order, every score and export is that of the run's model, and
no command claims work that it did not do. No image changes its split, and no decision is lost."""

import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.conftest import tputrain
from tests.runs import assert_same, checkpoint
from tests.tputrain.second_run import folders
from tests.tputrain.second_run.folders import COLOURS, ENGINE
from tputrain.serving import runtimes

INDEXES = st.lists(st.integers(0, 1000), min_size=1, max_size=3)


class User(RuleBasedStateMachine):
    def __init__(self, parent, backbone):
        """With a `backbone` the run is its probe, and otherwise it trains from scratch."""
        super().__init__()
        self.root, self.backbone = Path(tempfile.mkdtemp(dir=parent)), backbone
        self.photos, self.run = folders.draw_folder(self.root / "photos"), self.root / "run"
        self.numbers = itertools.count(1000)
        self.epochs = 2
        self.trained_on = {}
        self.training_sets = []  # The step at which each began, and its images.
        self.last_step = 0
        self.is_edited = False  # Since the run last took the folder.
        self.exported = None  # The newest export's folder, and whether its run is still there.
        self.checked = None
        self.is_renamed = False  # Since the run last took the folder.
        self.splits = {}  # Images are keyed by their pixels, here and below.
        self.rows = {}  # Those of tputrain-corrections.csv.
        self.decided = {}  # The class, or None for an excluded image.

    def files(self, indexes):
        paths = sorted(self.photos.glob("*/*.png"))
        return sorted({paths[index % len(paths)] for index in indexes})

    def is_spare(self, path):
        undecided = [other for other in path.parent.iterdir() if not self.is_decided(other)]
        return len(undecided) > 7 and path in undecided

    def is_decided(self, path):
        return folders.pixels_of(path.read_bytes()) in self.decided

    def labels(self):
        """The class of each image in the folder that has not been excluded."""
        paths = self.photos.glob("*/*.png")
        labels = {folders.pixels_of(path.read_bytes()): path.parent.name for path in paths}
        return {image: label for image, label in (labels | self.decided).items() if label}

    @initialize()
    def first_run(self):
        self.train()

    @rule(indexes=INDEXES, step=st.integers(1, 2))
    def relabel(self, indexes, step):
        for path in filter(self.is_spare, self.files(indexes)):
            other = COLOURS[(COLOURS.index(path.parent.name) + step) % len(COLOURS)]
            path.rename(self.photos / other / path.name)
            self.is_edited = True

    @rule(colour=st.sampled_from(COLOURS), count=st.integers(1, 6))
    def add(self, colour, count):
        for number in itertools.islice(self.numbers, count):
            folders.draw(self.photos / colour / f"{number}.png", colour, number)
        self.is_edited = True

    @rule(indexes=INDEXES)
    def delete(self, indexes):
        for path in filter(self.is_spare, self.files(indexes)):
            path.unlink()
            self.is_edited = True

    @rule(indexes=INDEXES)
    def rename(self, indexes):
        for path in self.files(indexes):
            path.rename(path.with_name(f"{next(self.numbers)}.png"))
        self.is_renamed = True

    @rule(indexes=INDEXES)
    def retag(self, indexes):
        for path in self.files(indexes):
            folders.retag(path, next(self.numbers))

    @rule(indexes=INDEXES)
    def resave(self, indexes):
        for path in self.files(indexes):
            folders.resave(path)

    @rule(indexes=INDEXES)
    def exclude(self, indexes):
        for path in filter(self.is_spare, self.files(indexes)):
            self.decide(path, None, exclude="true")

    @rule(indexes=INDEXES, colour=st.sampled_from(COLOURS))
    def correct(self, indexes, colour):
        for path in filter(self.is_spare, self.files(indexes)):
            self.decide(path, colour, label=colour)

    def decide(self, path, outcome, **cells):
        image = folders.pixels_of(path.read_bytes())
        self.decided[image] = outcome
        self.rows[image] = folders.decision(path, **cells)
        folders.write_corrections(self.photos, self.rows.values())
        self.is_edited = True

    @precondition(lambda self: self.rows and not self.is_edited)
    @rule()
    def delete_the_corrections(self):
        """The run has taken them, so it must remember them."""
        self.convert_or_extend()
        (self.photos / "tputrain-corrections.csv").unlink()
        self.rows = {}

    @rule()
    def extend_another_folder_and_evaluate_on_it(self):
        data = self.convert_or_extend()
        records = [
            (split, folders.pixels_of(x), label) for split, x, label in folders.records(data)
        ]
        labels = {image: label for _, image, label in records}
        assert labels.items() >= self.labels().items()
        assert all(self.decided.get(image, label) == label for image, label in labels.items())
        training = {image for split, image, _ in records if split == "train"}
        scores = tputrain("eval", model_dir=self.run, data_dir=data, split="train", **ENGINE).json
        assert scores["num_seen"] == len(training & self.trained_on_before(scores["step"]))

    def convert_or_extend(self):
        data = self.root / "data"
        assert tputrain("convert", input=self.photos, data_dir=data, extend=data.exists()).json
        return data

    def trained_on_before(self, step):
        return set().union(*(images for start, images in self.training_sets if start < step))

    @rule()
    def move_the_run(self):
        self.run = self.run.rename(self.root / f"run-{next(self.numbers)}")

    @rule()
    def train(self):
        self.run_train()

    @precondition(lambda self: not self.backbone)
    @rule()
    def resume(self):
        self.epochs += 2
        self.run_train(must_train=True)

    def run_train(self, must_train=False):
        before = folders.contents(self.run)
        if self.backbone:
            outcome = folders.probe(self.photos, self.run, self.backbone)
        else:
            outcome = folders.train(self.photos, self.run, "eval.every_steps=3", epochs=self.epochs)
        if outcome.code == 2:
            assert outcome.refusal == "finished_run" and not self.backbone and not must_train
            # Renaming converts the folder again, and the run's id of its data goes by bytes.
            on_disk = {path.read_bytes() for path in self.photos.glob("*/*.png")}
            has_other_bytes = self.is_renamed and not on_disk >= set(self.trained_on)
            assert self.is_edited or has_other_bytes
            assert folders.contents(self.run) == before
            return
        result, after = outcome.json, folders.contents(self.run)
        training = folders.examples(self.run, "train")
        self.assert_has_the_folder_and_keeps_its_splits()
        last = Path(f"model.ckpt-{result['step']}.data-00000-of-00001")
        if result["already_done"]:
            assert not must_train and training == self.trained_on and after[last] == before[last]
        elif self.backbone:
            assert training != self.trained_on
            self.assert_is_a_new_probe()
            self.training_sets, self.last_step = [], 0
            self.exported = self.exported and (self.exported[0], False)
        else:
            assert last not in before
        self.trained_on, self.is_edited, self.is_renamed = training, False, False
        self.training_sets.append((self.last_step, set(map(folders.pixels_of, training))))
        self.last_step = result["step"]
        assert result["model_step"] == folders.named_step(self.run)
        self.assert_scores_of_the_model(result["eval"])

    def assert_has_the_folder_and_keeps_its_splits(self):
        labels = {}
        for split in ("train", "validation"):
            for content, label in folders.examples(self.run, split).items():
                image = folders.pixels_of(content)
                labels[image] = label
                assert self.splits.setdefault(image, split) == split
        assert labels == self.labels()

    def assert_is_a_new_probe(self):
        (shards,) = self.run.glob("shards/*/")
        fresh = self.root / "fresh"
        assert folders.probe(shards, fresh, self.backbone, hparam_str="eval.every_steps=0").json
        assert_same(checkpoint(self.run), checkpoint(fresh))
        shutil.rmtree(fresh)

    def assert_scores_of_the_model(self, scores):
        step, validation = folders.named_step(self.run), folders.examples(self.run, "validation")
        self.assert_scores(scores, step, folders.probabilities(self.run, step, validation))
        assert scores["num_seen"] == 0

    def assert_scores(self, scores, step, probabilities):
        names = [row["class_name"] for row in scores["per_class"]]
        labels = [names.index(x) for x in folders.examples(self.run, "validation").values()]
        loss = -np.log(probabilities[np.arange(len(labels)), labels]).mean()
        assert (scores["step"], scores["num_examples"]) == (step, len(labels))
        assert scores["acc_top1"] == pytest.approx(np.mean(probabilities.argmax(1) == labels))
        assert scores["loss"] == pytest.approx(loss, abs=1e-4, rel=1e-4)

    @rule()
    def export(self):
        flags = {"export_dir": self.root / "export", "export_format": "keras", **ENGINE}
        result = tputrain("export", model_dir=self.run, **flags).json
        step, files = folders.named_step(self.run), list(folders.examples(self.run, "validation"))
        found = runtimes.open_version(result["export_path"]).run(files)["probabilities"]
        assert result["step"] == step
        np.testing.assert_allclose(found, folders.probabilities(self.run, step, files), atol=1e-4)
        self.exported = result["export_path"], True

    @precondition(lambda self: self.exported)
    @rule()
    def evaluate_the_export(self):
        folder, is_of_this_run = self.exported
        outcome = tputrain("eval", export_dir=folder, model_dir=self.run)
        if not is_of_this_run:
            assert outcome.code == 2
            return
        export = runtimes.open_version(folder)
        found = export.run(list(folders.examples(self.run, "validation")))["probabilities"]
        self.assert_scores(outcome.json, export.description["step"], found)

    @invariant()
    def evaluation_gives_the_scores_of_the_model(self):
        state = self.run, folders.contents(self.run)
        if state != self.checked:  # Editing the images alone changes nothing that `eval` reads.
            self.assert_scores_of_the_model(tputrain("eval", model_dir=self.run, **ENGINE).json)
            self.checked = state


@pytest.mark.parametrize(
    "users, steps", [(2, 6), pytest.param(12, 25, marks=pytest.mark.slow)], ids=["short", "long"]
)
@pytest.mark.parametrize("kind", ["probe", "scratch"])
def test_any_order_of_edits_and_commands(trained, tmp_path, kind, users, steps):
    @seed(0)
    def user():
        return User(tmp_path, trained if kind == "probe" else None)

    limits = settings(
        max_examples=users,
        stateful_step_count=steps,
        phases=[Phase.generate],  # Shrinking would train hundreds of times.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(user, settings=limits)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["probe", "scratch"])
def test_each_edit_of_tags_and_decisions_once(trained, tmp_path, kind):
    """The short test above draws too few steps to reach them all."""
    user = User(tmp_path, trained if kind == "probe" else None)
    train_on_the_edits = user.train if kind == "probe" else user.resume
    user.train()
    user.extend_another_folder_and_evaluate_on_it()
    user.retag([0, 11, 22])
    user.resave([1, 12, 22])
    user.train()
    user.exclude([0, 13])
    user.correct([1, 23], "green")
    user.rename([0, 1, 11])
    train_on_the_edits()
    user.delete_the_corrections()
    user.add("red", 3)
    train_on_the_edits()
    user.extend_another_folder_and_evaluate_on_it()
    assert len(user.decided) == 4
