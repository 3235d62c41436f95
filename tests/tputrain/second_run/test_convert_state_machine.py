"""Whatever a user does to a folder of images, and however often it is converted, no image changes
its split and no decision is lost. Nothing is trained, so this can take many steps."""

import itertools
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.conftest import tputrain
from tests.tputrain.second_run import folders
from tests.tputrain.second_run.folders import COLOURS

INDEX = st.integers(0, 1000)
COLOUR = st.sampled_from(COLOURS)
# What follows an edit. A rule of its own for converting would often not be drawn for many steps.
THEN = st.sampled_from([None, "extend", "overwrite"])


class Curator(RuleBasedStateMachine):
    """Images are keyed by their pixels."""

    def __init__(self, parent):
        super().__init__()
        root = Path(tempfile.mkdtemp(dir=parent))
        self.photos = folders.draw_folder(root / "photos", per_class=10)
        self.data = root / "data"
        self.numbers = itertools.count(1000)
        self.deleted = []  # The path and the content of each file.
        # A decision is about one file, so that one of two copies can be excluded. To keep the
        # expected result simple, no image here is both copied and decided on.
        self.copied = set()
        self.rows = {}  # Those of tputrain-corrections.csv.
        self.decided_labels = {}  # What the converted folder has been told.
        self.excluded = set()
        self.moved_since_decision = set()
        self.splits = {}
        self.stored_labels = {}

    def paths(self):
        return sorted(self.photos.glob("*/*.png"))

    def file(self, index):
        """Returns a path and its image. Low indexes come up most, so edits meet on a few images."""
        paths = sorted(self.paths(), key=image_of)
        path = paths[index % len(paths)]
        return path, image_of(path)

    def new_path(self, folder):
        return folder / f"{next(self.numbers)}.png"

    def is_decided(self, image):
        return image in self.rows or image in self.decided_labels or image in self.excluded

    def is_spare(self, path):
        """Whether its class keeps enough images for both splits without it."""
        others = {image_of(other) for other in path.parent.iterdir()} - {image_of(path)}
        return sum(not self.is_decided(image) for image in others) >= 5

    @initialize()
    def first_conversion(self):
        self.convert("overwrite")

    @rule(colour=COLOUR, count=st.integers(1, 4), then=THEN)
    def add(self, colour, count, then):
        for number in itertools.islice(self.numbers, count):
            folders.draw(self.photos / colour / f"{number}.png", colour, number)
        self.convert(then)

    @rule(index=INDEX, then=THEN)
    def delete(self, index, then):
        path, _ = self.file(index)
        if self.is_spare(path):
            self.deleted.append((path, path.read_bytes()))
            path.unlink()
        self.convert(then)

    @precondition(lambda self: self.deleted)
    @rule(index=INDEX, keeps_name=st.booleans(), then=THEN)
    def add_again(self, index, keeps_name, then):
        path, content = self.deleted.pop(index % len(self.deleted))
        if not keeps_name:
            path = self.new_path(path.parent)
        path.write_bytes(content)
        self.convert(then)

    @rule(index=INDEX, then=THEN)
    def rename(self, index, then):
        path, _ = self.file(index)
        path.rename(self.new_path(path.parent))
        self.convert(then)

    @rule(index=INDEX, colour=COLOUR, then=THEN)
    def move(self, index, colour, then):
        path, image = self.file(index)
        if self.is_spare(path) and image not in self.copied:
            path.rename(self.photos / colour / path.name)
            if self.is_decided(image):
                self.moved_since_decision.add(image)
        self.convert(then)

    @rule(index=INDEX, then=THEN)
    def retag(self, index, then):
        folders.retag(self.file(index)[0], next(self.numbers))
        self.convert(then)

    @rule(index=INDEX, then=THEN)
    def resave(self, index, then):
        folders.resave(self.file(index)[0])
        self.convert(then)

    @rule(index=INDEX, then=THEN)
    def copy(self, index, then):
        path, image = self.file(index)
        if not self.is_decided(image):
            self.new_path(path.parent).write_bytes(path.read_bytes())
            self.copied.add(image)
        self.convert(then)

    @rule(index=INDEX, label=COLOUR, then=THEN)
    def decide_label(self, index, label, then):
        self.decide(index, label=label)
        self.convert(then)

    @rule(index=INDEX, exclude=st.sampled_from(["true", "false"]), then=THEN)
    def decide_exclusion(self, index, exclude, then):
        self.decide(index, exclude=exclude)
        self.convert(then)

    def decide(self, index, **cells):
        path, image = self.file(index)
        if self.is_spare(path) and image in self.splits and image not in self.copied:
            self.rows[image] = self.rows.get(image, {}) | folders.decision(path, **cells)
            folders.write_corrections(self.photos, self.rows.values())

    @precondition(lambda self: self.rows)
    @rule(then=THEN)
    def delete_the_corrections(self, then):
        (self.photos / "tputrain-corrections.csv").unlink()
        self.rows = {}
        self.convert(then)

    def convert(self, flag):
        if flag is None:
            return
        labels, excluded = self.decisions_with_rows()
        before = folders.contents(self.data)
        outcome = tputrain("convert", f"--{flag}", input=self.photos, data_dir=self.data)
        if outcome.code != 0:
            assert folders.contents(self.data) == before
            self.answer_refusal(outcome, labels, excluded)
            return
        self.decided_labels, self.excluded = labels, excluded

        expected = dict(self.stored_labels) if flag == "extend" else {}
        expected |= {image_of(path): path.parent.name for path in self.paths()}
        expected = {
            image: labels.get(image, label)
            for image, label in expected.items()
            if image not in excluded
        }
        self.stored_labels = {}
        for split, content, label in folders.records(self.data):
            image = folders.pixels_of(content)
            assert self.splits.setdefault(image, split) == split
            assert label == expected.get(image)
            self.stored_labels[image] = label
        assert self.stored_labels == expected

    def decisions_with_rows(self):
        labels = dict(self.decided_labels)
        excluded = set(self.excluded)
        for image, row in self.rows.items():
            if "label" in row:
                labels[image] = row["label"]
            if row.get("exclude") == "true":
                excluded.add(image)
            elif row.get("exclude") == "false":
                excluded.discard(image)
        return labels, excluded

    def answer_refusal(self, outcome, labels, excluded):
        """Checks that the refusal has a reason, and removes that if it would last."""
        images = {image_of(path): path for path in self.paths()}
        if outcome.refusal == "empty_split":
            assert "validation" not in [
                self.splits.get(image) for image in images.keys() - excluded
            ]
            return
        assert outcome.refusal == "conflicting_decision", outcome.err
        doubtful = self.moved_since_decision & labels.keys() & images.keys()
        doubtful = [image for image in doubtful if images[image].parent.name != labels[image]]
        assert doubtful, outcome.err
        for image in doubtful:
            images[image].rename(self.photos / labels[image] / images[image].name)


def image_of(path):
    return folders.pixels_of(path.read_bytes())


@pytest.mark.parametrize(
    "curators, steps",
    [(6, 50), pytest.param(40, 100, marks=pytest.mark.slow)],
    ids=["short", "long"],
)
def test_any_order_of_edits_and_conversions(tmp_path, curators, steps):
    @seed(0)
    def curator():
        return Curator(tmp_path)

    limits = settings(
        max_examples=curators,
        stateful_step_count=steps,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(curator, settings=limits)
