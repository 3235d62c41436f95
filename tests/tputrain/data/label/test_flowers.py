"""The figures of docs/labelling.md. The flowers' true labels stand in for a person's answers."""

from pathlib import Path

import numpy as np
import pytest

from hparams.resolve import Choices
from tests.tputrain.data.label.labelling import FILE, open_session
from tests.tputrain.data.label.test_command import (
    add_rows,
    plant_wrong_labels,
    review_and_audit_again,
)
from tputrain.api.requests import OnDevice
from tputrain.commands.common import settings
from tputrain.data.label import embedding
from training.probe import linear
from training.probe.cross_validation import CrossValidation

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("here")]
DINO = "hf://facebook/dinov2-small"
NUM_TEST_PHOTOS = 300


def link(photos):
    """Makes a folder without labels, in place of the last one."""
    Path("in").mkdir(exist_ok=True)
    for path in Path("in").iterdir():
        path.unlink()
    for photo in photos:
        Path("in", photo.name).symlink_to(photo)


def test_chosen_answers_teach_more_than_random_ones(real_data):
    photos = sorted(real_data("flowers").rglob("*.jpg"))
    truth = {photo.name: photo.parent.name for photo in photos}
    classes = np.array(sorted(set(truth.values())))
    link(photos)
    whole = open_session(classes=[], embeds=False)
    device = settings.connect(settings.place(OnDevice()))
    embedding.fill(whole, Choices(user={"train.ft_init_ckpt": DINO}), device, lambda: None)
    embeddings = dict(zip(whole.photos.files, whole.embeddings, strict=True))

    def values_of(files):
        return np.array([embeddings[file] for file in files])

    def answer_next(count):
        """As `--next` does. Returns the files."""
        session = open_session(classes=[], embeds=False)
        session.add_embeddings(np.arange(len(session.photos)), values_of(session.photos.files))
        files = [session.photos.files[image] for image in session.next_images(count)]
        add_rows({file: truth[file] for file in files}, split="train")
        return files

    def accuracy(answered, tested):
        """That of the linear head that `train` fits."""
        targets = np.array([classes == truth[file] for file in answered])
        fit = linear.fit(values_of(answered), CrossValidation(targets))
        guesses = classes[(values_of(tested) @ fit.kernel + fit.bias).argmax(axis=1)]
        return np.mean(guesses == [truth[file] for file in tested])

    scores = []
    for seed in range(5):
        shuffled = np.random.default_rng(seed).permutation(photos)
        link(shuffled[NUM_TEST_PHOTOS:])
        assert not FILE.exists()
        first = answer_next(10)
        all_fifty = first + answer_next(40)
        tested, pool = np.split([photo.name for photo in shuffled], [NUM_TEST_PHOTOS])
        scores.append([accuracy(x, tested) for x in (first, pool[:10], all_fifty, pool[:50])])
        print("Chosen and random, from 10 and from 50:", np.round(scores[-1], 3))
    chosen_10, random_10, chosen_50, random_50 = np.mean(scores, axis=0)
    print("Means:", np.mean(scores, axis=0).round(3))
    assert chosen_10 >= 0.85 and chosen_10 > random_10
    assert chosen_50 >= 0.93 and chosen_50 > random_50


def test_a_review_finds_planted_wrong_labels(real_data):
    truth, wrong = plant_wrong_labels(sorted(real_data("flowers").rglob("*.jpg")), 50)
    files, raised = review_and_audit_again(DINO, truth, 60)
    print(f"{len(wrong.intersection(files))} of 50 wrong labels are in the first {len(files)}")
    assert len(wrong.intersection(files)) >= 44 and raised.isdisjoint(files)
