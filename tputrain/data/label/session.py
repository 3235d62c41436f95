"""What is known about a folder while a person labels it: the answers, and the model they teach.

It decides nothing about pages. A caller that has several threads holds `lock`.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from tputrain.data.convert.corrections import NO_CLASS
from tputrain.data.convert.split import MIN_ANSWERS_TO_SCORE
from tputrain.data.label import classifier, selection
from tputrain.data.label.answers import AnswersFile, Row
from tputrain.data.label.photos import Labels, Photos, class_name
from training.evaluation import intervals

_MIN_CANDIDATES = 48  # No question is chosen from fewer, while more are being embedded.
_MIN_LABELS_FOR_MARGINS = 10
_SCALE_SAMPLE = 512
_GRID_SIZE = 12
_MIN_MARGIN_FOR_GRID = 0.3


class Card(NamedTuple):
    """Images to show together. `kind` says why."""

    # question, random or grid. From a review: suspect, duplicates, blank, dark, blurred or outlier.
    kind: str
    images: list[int]
    suggested: Labels | None = None


class Score(NamedTuple):
    num_images: int
    accuracy: float | None  # The share of images whose every label is right. None if too few.
    interval: list[float] | None


class _ImageState(NamedTuple):
    labels: Labels | None
    is_decided: bool
    is_excluded: bool
    is_scored: bool


class Change(NamedTuple):
    """All that it takes to undo some answers."""

    rows: dict[int, Row | None]
    states: dict[int, _ImageState]
    number: int


class Session:
    def __init__(self, photos: Photos, answers_file: AnswersFile, multi_label: bool) -> None:
        self.lock = threading.Lock()
        self.photos = photos
        self.class_names = list(photos.class_names)
        self.labels = list(photos.labels)
        self.multi_label = multi_label or any(x is not None and len(x) != 1 for x in self.labels)
        self.embeddings = np.zeros((len(photos), 0), np.float32)
        self.is_embedded = np.zeros(len(photos), bool)
        self.awaits_review = bool((photos.has_label & ~photos.is_decided).any())

        self._answers_file = answers_file
        self._has_label = photos.has_label.copy()
        self._is_decided = photos.is_decided.copy()
        self._is_scored = photos.is_scored.copy()
        self._is_excluded = np.zeros(len(photos), bool)
        self._is_train = photos.splits == "train"
        self._review: list[Card] = []
        self._num_changes = 0
        self._last_change = np.zeros(len(photos), int)  # Its number, or 0 for none.
        self._classifier = classifier.OnlineClassifier(self.multi_label)
        self._probabilities: np.ndarray | None = None
        self._is_fitted = False

    # What the backbone's thread gives. These take the lock themselves.

    def start_from(self, starting_rows: classifier.StartingRows) -> None:
        if self.class_names:
            # The first call is slow, so it is made before the lock is taken.
            starting_rows(list(self.class_names))
        with self.lock:
            self._classifier = classifier.OnlineClassifier(self.multi_label, starting_rows)
            self._is_fitted = False

    def add_embeddings(self, images: np.ndarray, values: np.ndarray) -> None:
        with self.lock:
            if not self.is_embedded.any():
                self.embeddings = np.zeros((len(self.photos), values.shape[1]), np.float32)
            self.embeddings[images] = values
            self.is_embedded[images] = True
            self._is_fitted = False

    def add_review(self, cards: list[Card]) -> None:
        with self.lock:
            self._review = cards
            self.awaits_review = False

    # What a person gives.

    def add_class(self, typed: str) -> str:
        """Returns the class's name. It is stored with the first answer that has it."""
        name = class_name(typed, self.class_names)
        if name not in self.class_names:
            self.class_names.append(name)
            self._is_fitted = False
        return name

    def answer(self, labels_by_image: Mapping[int, Labels | None]) -> Change:
        """Stores each image's labels. None excludes it. If that fails, nothing has changed."""
        cells = {image: self._cells(image, labels) for image, labels in labels_by_image.items()}
        rows = self._answers_file.update(cells) if cells else {}
        self._num_changes += 1
        change = Change(rows, {image: self._state(image) for image in cells}, self._num_changes)
        for image, labels in labels_by_image.items():
            state = self._state(image)._replace(is_excluded=labels is None)
            if labels is not None:
                is_scored = state.is_scored or (state.labels is None and not self._is_train[image])
                state = state._replace(labels=labels, is_decided=True, is_scored=is_scored)
            self._set_state(image, state)
            self._last_change[image] = change.number
        return change

    def undo(self, change: Change) -> None:
        """Takes the answers back, except where an image has been answered again since."""
        images = [image for image in change.rows if self._last_change[image] <= change.number]
        if images:
            self._answers_file.restore({image: change.rows[image] for image in images})
        for image in images:
            self._set_state(image, change.states[image])
            self._last_change[image] = 0

    def _cells(self, image: int, labels: Labels | None) -> Row:
        if labels is None:
            return {"exclude": "true"}
        cells = {"label": _cell(labels), "exclude": ""}
        was = self.photos.labels[image]
        if was is not None:
            cells["was"] = _cell(was)
        # A reviewed image needs no split, unless it brings a new class.
        if was is None or not set(labels) <= self.photos.folder_classes:
            cells["split"] = self.photos.splits[image]
        if self.photos.ignores_folders:
            cells["ignore_folders"] = "true"
        return cells

    def _state(self, image: int) -> _ImageState:
        flags = (self._is_decided[image], self._is_excluded[image], self._is_scored[image])
        return _ImageState(self.labels[image], *flags)

    def _set_state(self, image: int, state: _ImageState) -> None:
        self.labels[image] = state.labels
        self._has_label[image] = state.labels is not None
        self._is_decided[image] = state.is_decided
        self._is_excluded[image] = state.is_excluded
        self._is_scored[image] = state.is_scored
        self._is_fitted = False

    # What to ask. Images in `passed` are not offered.

    def is_open(self, image: int) -> bool:
        """Whether no person has decided about the image."""
        return not (self._is_decided[image] or self._is_excluded[image])

    def questions(
        self, count: int, passed: Collection[int], asked: Collection[int] = ()
    ) -> list[int]:
        """Returns the images that would teach most, given that those `asked` will be answered."""
        candidates = self._unlabelled(self._is_train & self.is_embedded, passed)
        if len(candidates) < _MIN_CANDIDATES and not self.is_embedded.all():
            return []
        taught = np.append(self._training_images(), list(asked)).astype(int)
        probabilities = self._fitted_probabilities()
        margins = None
        needed = max(_MIN_LABELS_FOR_MARGINS, 2 * len(self.class_names))
        if probabilities is not None and self.num_for_training >= needed:
            margins = classifier.margins(probabilities[candidates], self.multi_label)
        return selection.choose(self.embeddings, candidates, taught, margins, count)

    def random_questions(self, count: int, passed: Collection[int]) -> list[int]:
        """Returns held-out images. Their order was drawn before any was seen."""
        return self._unlabelled(~self._is_train, passed)[:count].tolist()

    def grid(self, passed: Collection[int]) -> Card | None:
        """Returns confident guesses that are all the same, of the class with the fewest labels."""
        probabilities = self._fitted_probabilities()
        if probabilities is None:
            return None
        candidates = self._unlabelled(self._is_train & self.is_embedded, passed)
        margins = classifier.margins(probabilities[candidates], self.multi_label)
        confident = candidates[np.argsort(-margins)[: (margins >= _MIN_MARGIN_FOR_GRID).sum()]]
        guesses = classifier.guesses(probabilities[confident], self.multi_label)
        for class_id in np.argsort(list(self.counts().values()), kind="stable"):
            if guesses[:, class_id].any():
                best = guesses[guesses[:, class_id].argmax()]
                images = confident[(guesses == best).all(axis=1)][:_GRID_SIZE]
                return Card("grid", images.tolist(), self._names(best))
        return None

    def review(self, passed: Collection[int] = ()) -> list[Card]:
        """Returns the findings that still need a decision."""
        cards = []
        for card in self._review:
            images = [image for image in card.images if not self._is_excluded[image]]
            is_open = any(self.is_open(image) and image not in passed for image in images)
            if is_open and (card.kind != "duplicates" or len(images) > 1):
                cards.append(card._replace(images=images))
        return cards

    def next_images(self, count: int) -> list[int]:
        """Returns what to look at first: the review's images, and then the questions."""
        reviewed = [image for card in self.review() for image in card.images if self.is_open(image)]
        images = list(dict.fromkeys(reviewed))[:count]
        images += self.questions(count - len(images), passed=())
        # The list is for training, so it has no near-duplicate of an image that is scored.
        groups = self.photos.groups
        near_scored = np.flatnonzero(np.isin(groups, groups[self._is_scored])).tolist()
        return images + self.random_questions(count - len(images), passed=near_scored)

    def _unlabelled(self, is_wanted: np.ndarray, passed: Collection[int] = ()) -> np.ndarray:
        is_wanted = is_wanted & ~self._has_label & ~self._is_excluded
        is_wanted[list(passed)] = False
        return np.flatnonzero(is_wanted)

    # How it is going.

    @property
    def num_decided_now(self) -> int:
        return int(np.count_nonzero(self._last_change))

    @property
    def num_for_training(self) -> int:
        return int((self._has_label & ~self._is_excluded & self._is_train).sum())

    @property
    def num_training_answers(self) -> int:
        return int((self._is_decided & ~self._is_excluded & self._is_train).sum())

    @property
    def num_random_answers(self) -> int:
        return int((self._is_scored & ~self._is_excluded).sum())

    @property
    def num_labelled(self) -> int:
        return int((self._has_label & ~self._is_excluded).sum())

    @property
    def num_unlabelled(self) -> int:
        return int((~self._has_label & ~self._is_excluded).sum())

    def counts(self) -> dict[str, int]:
        """Returns each class's number of labelled images."""
        targets = self._targets(np.flatnonzero(self._has_label & ~self._is_excluded))
        return dict(zip(self.class_names, targets.sum(axis=0).tolist(), strict=True))

    def guess(self, image: int) -> Labels | None:
        probabilities = self._fitted_probabilities()
        if probabilities is None or not self.is_embedded[image]:
            return None
        return self._names(classifier.guesses(probabilities[[image]], self.multi_label)[0])

    def score(self) -> Score:
        """Scores the classifier on the answers to random questions, which it is never fitted to."""
        images = np.flatnonzero(self._is_scored & ~self._is_excluded & self.is_embedded)
        probabilities = self._fitted_probabilities()
        if probabilities is None or len(images) < MIN_ANSWERS_TO_SCORE:
            return Score(len(images), None, None)
        guesses = classifier.guesses(probabilities[images], self.multi_label)
        is_right = (guesses == self._targets(images)).all(axis=1)
        interval = intervals.share(is_right, self.photos.groups[images])
        return Score(len(images), float(is_right.mean()), interval)

    def _training_images(self) -> np.ndarray:
        is_usable = self._has_label & ~self._is_excluded & self.is_embedded
        return np.flatnonzero(is_usable & self._is_train)

    def _fitted_probabilities(self) -> np.ndarray | None:
        """Returns every image's, after fitting the classifier again if anything has changed."""
        if not self._is_fitted and self.is_embedded.any() and self.class_names:
            images = self._training_images()
            sample = self.embeddings[np.flatnonzero(self.is_embedded)[:_SCALE_SAMPLE]]
            self._classifier.fit(
                self.class_names, self.embeddings[images], self._targets(images), sample
            )
            self._probabilities = self._classifier.probabilities(self.embeddings)
            self._is_fitted = True
        return self._probabilities

    def _targets(self, images: np.ndarray) -> np.ndarray:
        class_ids = {name: class_id for class_id, name in enumerate(self.class_names)}
        targets = np.zeros((len(images), len(class_ids)), bool)
        for row, image in enumerate(images.tolist()):
            for name in self.labels[image] or ():
                targets[row, class_ids[name]] = True
        return targets

    def _names(self, multi_hot: np.ndarray) -> Labels:
        return tuple(sorted(self.class_names[class_id] for class_id in np.flatnonzero(multi_hot)))


def _cell(labels: Labels) -> str:
    return "|".join(labels) or NO_CLASS
